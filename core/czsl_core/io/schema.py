"""Turns parsed JSON or TOML into frozen dataclasses, checking every key and type."""

import dataclasses
import difflib
import json
import math
import os
import types
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from czsl_core.errors import CzslError

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def read_record(cls: type[T], data: Any, where: str) -> T:
    """Build `cls` from a dict. `where` names the source in messages."""
    if not isinstance(data, dict):
        raise CzslError(f"{where} must be a table of keys and values.")
    hints = get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for key in sorted(data.keys() - fields.keys()):
        close = difflib.get_close_matches(key, fields, n=1)
        advice = f"Did you mean '{close[0]}'?" if close else f"The keys are: {', '.join(fields)}."
        raise CzslError(f"{where}: unknown key '{key}'. {advice}")
    for name, field in fields.items():
        if name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise CzslError(f"{where}: the key '{name}' is missing.")
    return cls(**{key: _read(hints[key], value, f"{where}: {key}") for key, value in data.items()})


def _read(hint: Any, value: Any, where: str) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return None if value is None else _read(args[0], value, where)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return read_record(hint, value, where)
    if origin is Literal:
        if value not in args:
            raise CzslError(f"{where} must be one of {', '.join(map(str, args))}, not {value!r}.")
        return value
    if origin is tuple:
        if not isinstance(value, (list, tuple)):
            raise CzslError(f"{where} must be a list, not {value!r}.")
        return tuple(_read(args[0], item, where) for item in value)
    if origin is dict:
        if not isinstance(value, dict):
            raise CzslError(f"{where} must be a table, not {value!r}.")
        return {key: _read(args[1], item, f"{where}.{key}") for key, item in value.items()}
    if hint is float and type(value) is int:
        return float(value)
    if type(value) is not hint or (hint is float and not math.isfinite(value)):
        raise CzslError(f"{where} must be {_KINDS[hint]}, not {value!r}.")
    return value


def to_json(result: Any, indent: int | None = None) -> str:
    return json.dumps(result, default=_plain, allow_nan=False, indent=indent)


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else dataclasses.asdict(value)
