"""From a `--method` name to its class."""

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

_METHODS: dict[str, type[Method]] = {
    "hgrl": HGRL,
    "hpl": HPL,
    "csp": CSP,
    "coop": CoOp,
    "probe": Probe,
    "zero-shot": ZeroShot,
}


def read_code(name: str) -> str | None:
    """The source of `FILE.py:Class`, or None for a built-in method."""
    file = name.rpartition(":")[0]
    if file.endswith(".py"):
        return read_text(Path(file))
    if name not in _METHODS:
        raise CzslError(f"There is no method '{name}'. Use one of {', '.join(_METHODS)}, or FILE.py:Class.")
    return None


def find_method(name: str, code: str | None) -> type[Method]:
    if code is None:
        read_code(name)
        return _METHODS[name]
    file, _, class_name = name.rpartition(":")
    found = getattr(_run(code, file), class_name, None)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise CzslError(f"{file} has no class {class_name} that derives from czsl_train.methods.Method.")
    if inspect.isabstract(found):
        raise CzslError(f"{class_name} in {file} must define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _run(code: str, file: str) -> types.ModuleType:
    name = f"czsl_method_{hashlib.sha256(code.encode()).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)  # dataclasses and torch's exporter look it up there
        try:
            exec(compile(code, file, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            where = f"{file}, line {lines[-1]}" if lines else file
            raise CzslError(f"{where}: {type(error).__name__}: {first_line(error)}.") from error
    return sys.modules[name]
