"""Finds the class that a `--method` name stands for: a built-in method, or a class in the user's own file."""

import hashlib
import inspect
import sys
import traceback
import types
from pathlib import Path

from czsl_core.errors import CzslError, first_line
from czsl_core.io.text import read_text
from czsl_train.methods.base import Method
from czsl_train.methods.coop import CoOp
from czsl_train.methods.csp import CSP
from czsl_train.methods.hgrl import HGRL
from czsl_train.methods.hpl import HPL
from czsl_train.methods.probe import Probe
from czsl_train.methods.zero_shot import ZeroShot
from czsl_train.trust import require_trust

_METHODS: dict[str, type[Method]] = {
    "hgrl": HGRL,
    "hpl": HPL,
    "csp": CSP,
    "coop": CoOp,
    "probe": Probe,
    "zero-shot": ZeroShot,
}


def read_code(name: str) -> str | None:
    """Read the source of the custom method `FILE.py:Class` for the run to store, or return None for a built-in one."""
    file, _, _ = name.rpartition(":")
    if file.endswith(".py"):
        return read_text(Path(file))
    _built_in(name)  # raises for an unknown name
    return None


def find_method(name: str, code: str | None) -> type[Method]:
    """Find the class of a built-in method, or of `FILE.py:Class`.

    `code` is what `read_code` returned for `name`. It is executed in place of the file, if the user trusts it.
    """
    file, _, class_name = name.rpartition(":")
    is_custom = file.endswith(".py")
    if is_custom != (code is not None):
        raise CzslError(f"This run's method, {name!r}, does not match the code that it holds. Get the run again.")
    if code is None:
        return _built_in(name)

    require_trust(name, code)
    method_class = getattr(_execute(code, file), class_name, None)
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise CzslError(f"{file} has no class {class_name} that derives from czsl_train.methods.Method.")
    if inspect.isabstract(method_class):
        missing = ", ".join(sorted(method_class.__abstractmethods__))
        raise CzslError(f"{class_name} in {file} must define {missing}.")
    return method_class


def _built_in(name: str) -> type[Method]:
    if name not in _METHODS:
        raise CzslError(f"There is no method '{name}'. Use one of {', '.join(_METHODS)}, or FILE.py:Class.")
    return _METHODS[name]


def _execute(code: str, file: str) -> types.ModuleType:
    """Run a method's source as a module, once for each distinct source."""
    digest = hashlib.sha256(code.encode()).hexdigest()
    name = f"czsl_method_{digest[:12]}"
    if name in sys.modules:
        return sys.modules[name]

    module = types.ModuleType(name)
    sys.modules[name] = module  # dataclasses and torch's exporter look it up there
    try:
        exec(compile(code, file, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == file]
        where = f"{file}, line {line_numbers[-1]}" if line_numbers else file
        raise CzslError(f"{where}: {type(error).__name__}: {first_line(error)}.") from error
    return module
