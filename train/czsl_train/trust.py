"""Decides whether the code of a custom method, which a run stores, may be executed.

The user's consent is remembered by the code's SHA-256, so it covers that code in any run, and no edited version of it.
"""

import hashlib
import os
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.io.files import cache_folder
from czsl_core.log import log
from czsl_core.types import StrPath
from czsl_train.run import Run

# Consent holds for this process even where it cannot be stored.
_trusted_here: set[Path] = set()


def trust(run: StrPath) -> None:
    """Consent, from now on, to executing the code of the custom method that a run stores.

    Args:
        run: The run's folder. If it holds no code, nothing changes.

    Raises:
        CzslError: If the folder is not a run, or is damaged.
    """
    code = Run.read(Path(run)).record.method_code
    if code is not None:
        trust_code(code)


def trust_code(code: str) -> None:
    """Remember that the user consents to a method's source code."""
    marker = _marker(code)
    _trusted_here.add(marker)
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        log.warning(
            "%s cannot be written (%s), so later commands need CZSL_TRUST_CODE=1.", marker.parent, error.strerror
        )


def require_trust(name: str, code: str) -> None:
    """Refuse a method's code unless the user has trained with it or accepted it."""
    marker = _marker(code)
    if marker in _trusted_here or marker.exists() or os.environ.get("CZSL_TRUST_CODE") == "1":
        return
    raise CzslError(
        f"This run holds the Python code of the custom method {name!r}, and loading it would execute that code. "
        "Read it with czsl-export inspect. If you trust it, run inspect --trust-code once, or czsl.trust."
    )


def _marker(code: str) -> Path:
    """Locate the empty file whose existence records consent."""
    return cache_folder() / "trusted-code" / hashlib.sha256(code.encode()).hexdigest()
