"""Text files that users write."""

import codecs
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.limits import MAX_TEXT_BYTES
from czsl_core.log import log


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 with its byte-order mark, or else Windows-1252. Line ends become `\\n`."""
    try:
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise CzslError(f"{path} has {size / 1e6:.0f} MB, and the limit for text is {MAX_TEXT_BYTES / 1e6:.0f} MB.")
        data = path.read_bytes()
    except OSError as error:
        raise CzslError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        text = _decode(path, data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CzslError(f"{path}, line {line} is not in the encoding of the rest. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(path: Path, data: bytes) -> str:
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return data.decode("utf-16")
    if b"\0" in data:
        raise CzslError(f"{path} is not plain text. Save it as UTF-8, and a spreadsheet as CSV.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if not data.decode("utf-8", "ignore").isascii():  # part of it is UTF-8, which Windows-1252 would garble
            raise
    text = data.decode("cp1252")
    log.warning("%s is not UTF-8, so it is read as Windows-1252. If names look wrong, save it as UTF-8.", path)
    return text
