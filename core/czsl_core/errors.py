"""The errors that a user can cause. Each message gives the cause and the fix."""

import importlib
import importlib.util
import shlex
import sys
from types import ModuleType

_TRAIN_MODULES = ("torch", "open_clip", "timm", "transformers", "gensim", "onnx", "onnxscript")


class CzslError(Exception):
    """Unusable input or set-up."""


class ImageError(CzslError):
    """One image cannot be read."""


class CheckFailed(CzslError):
    """A result is not what it should be."""


class CorruptFileError(CzslError):
    """A file of a run or a bundle is missing or changed."""


def install_hint(extra: str) -> str:
    """This Python's pip finds the project installed, from wherever, and fetches only what the extra adds."""
    return f"Run: {shlex.quote(sys.executable)} -m pip install 'czsl-export[{extra}]'"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        problem = f"cannot be imported ({first_line(error)})"
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            problem = "is not installed"
        raise CzslError(f"{module} {problem}. {install_hint(extra)}") from error


def require_training() -> None:
    """Fail before any slow import if the `train` extra is incomplete."""
    missing = [name for name in _TRAIN_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        raise CzslError(f"Training, exporting and opening runs need {', '.join(missing)}. {install_hint('train,cpu')}")


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
