"""Runs a function in a subprocess.

TensorRT and TensorRT-RTX are not meant to share a process, and a broken GPU library can crash the one that loads it.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from czsl_core.errors import CzslError

P = ParamSpec("P")
R = TypeVar("R")

_CHILD_CODE = f"import sys; from {__name__} import _run_pickled_call; _run_pickled_call(sys.argv[1])"
# `python -c` imports from the current folder first, and its flag -P needs Python 3.11.
_IGNORE_CURRENT_FOLDER = "import sys; sys.path = [entry for entry in sys.path if entry]\n"


def python_command(code: str, *arguments: str) -> list[str]:
    """Build the command that runs code in a new Python, which imports nothing from the current folder."""
    return [sys.executable, "-c", _IGNORE_CURRENT_FOLDER + code, *arguments]


def isolated(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a module-level function in a new Python process. Its arguments and its result must be picklable.

    Its `CzslError` is raised again here. Any other exception, or a crash, also becomes a `CzslError`.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "call"
        file.write_bytes(pickle.dumps((function, args, kwargs)))
        command = python_command(_CHILD_CODE, str(file))
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if child.returncode:
            last_line = child.stderr.strip().rpartition("\n")[2]
            raise CzslError(f"Its process crashed with status {child.returncode}. {last_line}".strip())
        result = pickle.loads(file.read_bytes())
    if isinstance(result, CzslError):
        raise result
    return result


def _run_pickled_call(path: str) -> None:
    """Run the call in a file, and overwrite the file with its result. This runs in the subprocess."""
    file = Path(path)
    function, args, kwargs = pickle.loads(file.read_bytes())
    try:
        result = function(*args, **kwargs)
    except CzslError as error:
        result = error
    file.write_bytes(pickle.dumps(result))
