"""Converts parsed JSON or TOML to dataclasses, validating every key and type, and converts results to JSON."""

import dataclasses
import difflib
import json
import math
import os
import types
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from czsl_core.errors import CzslError

T = TypeVar("T")

_INT64_LIMIT = 2**63
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def read_record(cls: type[T], data: Any, where: str) -> T:
    """Build the dataclass `cls` from a parsed dict, by its type annotations. Error messages start with `where`.

    Its fields may be scalars, literals, dataclasses, `X | None`, `tuple[X, ...]` or `dict[str, X]`.
    """
    if not isinstance(data, dict):
        raise CzslError(f"{where} must be a table of keys and values.")
    hints = get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    unknown = sorted(data.keys() - fields.keys())
    if unknown:
        similar = difflib.get_close_matches(unknown[0], fields, n=1)
        advice = f"Did you mean '{similar[0]}'?" if similar else f"The keys are: {', '.join(fields)}."
        raise CzslError(f"{where}: unknown key '{unknown[0]}'. {advice}")
    for name, field in fields.items():
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_required and name not in data:
            raise CzslError(f"{where}: the key '{name}' is missing.")

    values = {key: _read_value(hints[key], value, f"{where}: {key}") for key, value in data.items()}
    return cls(**values)


def to_json(result: Any, indent: int | None = None) -> str:
    """Serialize plain data, dataclasses and paths as strict JSON, in which NaN or infinity raises `ValueError`."""
    return json.dumps(result, default=_to_serializable, allow_nan=False, indent=indent)


def _read_value(hint: Any, value: Any, where: str) -> Any:
    """Validate a value against the annotation `hint`, and convert it to that type."""
    origin = get_origin(hint)
    args = get_args(hint)
    if origin in (Union, types.UnionType):  # only `X | None` is supported
        return None if value is None else _read_value(args[0], value, where)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return read_record(hint, value, where)
    if origin is Literal:
        if value not in args:
            raise CzslError(f"{where} must be one of {', '.join(map(str, args))}, not {value!r}.")
        return value
    if origin is tuple:
        if not isinstance(value, (list, tuple)):
            raise CzslError(f"{where} must be a list, not {value!r}.")
        return tuple(_read_value(args[0], item, where) for item in value)
    if origin is dict:
        if not isinstance(value, dict):
            raise CzslError(f"{where} must be a table, not {value!r}.")
        return {key: _read_value(args[1], item, f"{where}.{key}") for key, item in value.items()}
    return _read_scalar(hint, value, where)


def _read_scalar(hint: type, value: Any, where: str) -> Any:
    # Types are compared exactly, because isinstance would accept True as an int.
    if type(value) is int and abs(value) >= _INT64_LIMIT:
        raise CzslError(f"{where} is too large, at {value}.")
    if hint is float and type(value) is int:
        return float(value)
    if type(value) is not hint or (isinstance(value, float) and not math.isfinite(value)):
        raise CzslError(f"{where} must be {_TYPE_NAMES[hint]}, not {value!r}.")
    return value


def _to_serializable(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else dataclasses.asdict(value)
