"""Marks the fields of a dataclass that users may set, and sorts keyword arguments into such classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints


@dataclass(frozen=True)
class Flag:
    """Describes an option to users.

    Attributes:
        metavar: What stands for its value in `--help`.
        spelling: Its name on the command line, if that is not the field's.
    """

    help: str
    metavar: str | None = None
    spelling: str | None = None


def flags_of(group: type) -> dict[str, tuple[Any, Flag]]:
    """Find the type and the `Flag` of each field that has one, by name."""
    flags = {}
    for name, hint in get_type_hints(group, include_extras=True).items():
        match get_args(hint):
            case [kind, Flag() as flag]:
                flags[name] = (kind, flag)
    return flags


def split_options(options: Mapping[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Sort a function's `**options` by the group that declares them. None counts as not given."""
    names = [flags_of(group) for group in groups]
    for name in set(options).difference(*names):
        known = ", ".join(known for group in names for known in group)
        raise TypeError(f"There is no option '{name}'. The options are: {known}.")
    return [{name: options[name] for name in group if options.get(name) is not None} for group in names]
