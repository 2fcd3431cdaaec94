"""The errors that a user can cause, and checks for optional dependencies. Each message gives the cause and the fix."""

import importlib
import importlib.util
import shlex
import sys
from types import ModuleType

_TRAIN_MODULES = ("torch", "open_clip", "timm", "transformers", "gensim", "onnx", "onnxscript")
_MAX_QUOTED_CHARACTERS = 300
_OUT_OF_MEMORY = ("can't allocate memory", "Failed to allocate memory", "out of memory", "bad_alloc")


class CzslError(Exception):
    """Unusable input or set-up. This is the base class of the project's errors."""


class ImageError(CzslError):
    """One image cannot be read."""


class CheckFailed(CzslError):
    """A verification failed, such as an exported model's parity with its run."""


class CorruptFileError(CzslError):
    """A file of a run or a bundle is missing or was changed."""


def install_hint(extra: str) -> str:
    """Write a sentence that says how to install one or more extras, such as `train,cpu`, to end an error message with.

    The command uses this interpreter's pip. That finds the project already installed, whatever its source was, and
    fetches only what the extra adds.
    """
    return f"Run: {shlex.quote(sys.executable)} -m pip install 'czsl-export[{extra}]'"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise a `CzslError` that says how to install the project's `extra`."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        # What is not found may be one of the module's own dependencies, and then the module is installed.
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        problem = "is not installed" if is_absent else f"cannot be imported ({first_line(error)})"
        raise CzslError(f"{module} {problem}. {install_hint(extra)}") from error


def require_training() -> None:
    """Check that the `train` extra is installed, without the slow import of its packages."""
    missing = [name for name in _TRAIN_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        raise CzslError(f"Training, exporting and opening runs need {', '.join(missing)}. {install_hint('train,cpu')}")


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize a failed allocation. torch and ONNX Runtime say so only in their messages."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def first_line(error: BaseException) -> str:
    """Shorten another library's error to its first line with no full stop, to quote it inside one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:_MAX_QUOTED_CHARACTERS].rstrip(".")
