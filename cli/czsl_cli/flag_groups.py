"""Turns the library's groups of options into flags, and sorts each command's flags into panels for `--help`."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args, get_origin

import typer

from czsl_core.errors import CzslError
from czsl_core.options import flags_of
from czsl_core.options.flags import Flag

_RARE = "Less often needed"


@dataclass(frozen=True)
class Group:
    """Annotates a command's parameter, which then receives those options of a dataclass that the user gave, by name.

    Attributes:
        panel: Their heading in `--help`.
        only: The options to offer, if not all.
        shows_defaults: Whether the dataclass's defaults are the command's.
    """

    options: type
    panel: str
    only: tuple[str, ...] = ()
    shows_defaults: bool = True

    def flags(self) -> dict[str, tuple[Any, Flag]]:
        """Find the type and the description of each option that is offered, by name."""
        return {name: flag for name, flag in flags_of(self.options).items() if name in self.only or not self.only}


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each option of its groups. Its other keyword-only parameters are listed as rare."""
    groups = {}
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        match get_args(parameter.annotation):
            case [_, Group() as group]:
                groups[parameter.name] = group
                parameters += [_parameter(group, name, *flag) for name, flag in group.flags().items()]
            case [kind, option] if parameter.kind is Parameter.KEYWORD_ONLY:
                option = copy.copy(option)  # other commands share it
                option.rich_help_panel = _RARE
                parameters.append(parameter.replace(annotation=Annotated[kind, option]))
            case _:
                parameters.append(parameter)

    @functools.wraps(command)
    def call(**arguments: Any) -> None:
        for group_name, group in groups.items():
            values = {name: _value(name, *flag, arguments.pop(name)) for name, flag in group.flags().items()}
            arguments[group_name] = {name: value for name, value in values.items() if value is not None}
        command(**arguments)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def spelling(name: str) -> str:
    """Write an option's name as a flag."""
    return "--" + name.replace("_", "-")


def _parameter(group: Group, name: str, kind: Any, flag: Flag) -> Parameter:
    """Declare one flag. Its default is None, so that the library can tell what was given."""
    if literal := next((each for each in (kind, *get_args(kind)) if get_origin(each) is Literal), None):
        kind = cast(Any, Enum)(name, {choice: choice for choice in get_args(literal)})
    elif get_origin(kind) is dict:
        kind = list[str]
    elif flag.metavar in ("FILE", "DIR"):
        kind = Path
    elif flag.metavar == "WxH":
        kind = str
    default = getattr(group.options, name, None)
    option = typer.Option(
        flag.spelling or spelling(name),
        metavar=flag.metavar,
        help=f"{flag.help} Default: {default}." if default and group.shows_defaults else flag.help,
        rich_help_panel=group.panel,
    )
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


def _value(name: str, kind: Any, flag: Flag, given: Any) -> Any:
    """Convert what the command line parsed to the type of the option."""
    if isinstance(given, Enum):
        return given.value
    if given and get_origin(kind) is dict:
        return dict(_state_and_number(text, f"{spelling(name)} is written {flag.metavar}") for text in given)
    if given is not None and flag.metavar == "WxH":
        from czsl_runtime.frame_size import FrameSize

        size = FrameSize.parse(given)
        return size.width, size.height
    return given


def _state_and_number(text: str, usage: str) -> tuple[str, float]:
    state, _, number = text.rpartition("=")
    try:
        if state:
            return state, float(number)
    except ValueError:
        pass
    raise CzslError(f"{usage}, with a state and a number, not '{text}'.")
