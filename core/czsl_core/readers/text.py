"""Text files that users write."""

import codecs
from pathlib import Path

from czsl_core.errors import CzslError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Line ends become `\\n`."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise CzslError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise CzslError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
