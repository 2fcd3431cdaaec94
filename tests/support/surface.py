"""Describes the public API and the command line as JSON, so that a release's can be stored and compared."""

import dataclasses
import importlib
import inspect
import typing

import typer.main

# The table of public names in docs/reference.md.
PUBLIC_NAMES = {
    "czsl_core": "CzslError ImageError CheckFailed",
    "czsl_core.metrics": "evaluate_scores Metrics",
    "czsl_runtime": "Predictor Answer Prediction Frame build EngineOptions",
    "czsl_train": "train distill TrainConfig Epoch",
    "czsl_train.methods": "Features Fusion Labels Method PromptedMethod Setup learned lookup unit",
    "czsl_benchmarks": "check split evaluate report reproduce verify bench compare pick describe doctor open_predictor",
    "czsl_export": "export optimize relabel export_standalone",
}


def describe_library():
    """For each public name and each of its methods: the arguments, and the fields of what it holds or returns."""
    described = {}
    for module, names in PUBLIC_NAMES.items():
        for name in names.split():
            value = getattr(importlib.import_module(module), name)
            described[f"{module}.{name}"] = _describe(value)
            for member_name, member in _own_members(value):
                described[f"{module}.{name}.{member_name}"] = _describe(member)
    return described


def describe_commands():
    """For each command: its arguments in order, and its flags with their defaults."""
    from czsl_cli.main import app

    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        described[name] = {
            "arguments": [argument.nargs for argument in arguments],
            "flags": {flag: _default(option) for option in options for flag in option.opts + option.secondary_opts},
        }
    return described


def _default(option):
    return "required" if option.required else str(getattr(option.default, "value", option.default))


def _own_members(value):
    """Without those that it inherits from torch or the standard library."""
    bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("czsl")]
    members = {name: member for base in reversed(bases) for name, member in vars(base).items()}
    for name, member in members.items():
        is_method = inspect.isfunction(member) or isinstance(member, (classmethod, property))
        if is_method and not name.startswith("_"):
            yield name, getattr(value, name)


def _describe(value):
    if isinstance(value, property):
        return {"positional": [], "keyword": [], "required": [], "fields": []}
    is_class = inspect.isclass(value)
    constructor = value.__new__ if is_class and issubclass(value, tuple) else value.__init__ if is_class else value
    parameters = inspect.signature(constructor).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind.name in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")]
    return {
        "positional": [parameter.name for parameter in named if parameter.kind != parameter.KEYWORD_ONLY],
        "keyword": [parameter.name for parameter in named if parameter.kind == parameter.KEYWORD_ONLY],
        "required": [parameter.name for parameter in named if parameter.default is parameter.empty],
        "fields": sorted(set(_fields(value if is_class else typing.get_type_hints(value).get("return")))),
    }


def _fields(annotation, prefix=""):
    """The dotted path of each field, through nested dataclasses and containers."""
    if dataclasses.is_dataclass(annotation):
        for field in dataclasses.fields(annotation):
            if not field.name.startswith("_"):
                yield prefix + field.name
                yield from _fields(field.type, f"{prefix}{field.name}.")
    for argument in typing.get_args(annotation):
        yield from _fields(argument, prefix)
