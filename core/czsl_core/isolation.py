"""Runs a function in a process of its own.

TensorRT and TensorRT-RTX are not meant to share a process, and a broken GPU library can crash its host.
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

_CHILD = f"import sys; from {__name__} import _serve; _serve(sys.argv[1])"


def isolated(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "call"
        file.write_bytes(pickle.dumps((function, args, kwargs)))
        child = subprocess.run([sys.executable, "-c", _CHILD, file], capture_output=True, text=True, errors="replace")
        if child.returncode:
            last_words = child.stderr.strip().rpartition("\n")[2]
            raise CzslError(f"Its process crashed with status {child.returncode}. {last_words}".strip())
        result = pickle.loads(file.read_bytes())
    if isinstance(result, CzslError):
        raise result
    return result


def _serve(path: str) -> None:
    file = Path(path)
    function, args, kwargs = pickle.loads(file.read_bytes())
    try:
        result = function(*args, **kwargs)
    except CzslError as error:
        result = error
    file.write_bytes(pickle.dumps(result))
