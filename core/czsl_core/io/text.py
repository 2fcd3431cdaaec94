"""Reads the text files that users write, such as CSV files and settings."""

from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.limits import MAX_TEXT_BYTES
from czsl_core.log import log

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    r"""Read a file in UTF-8, in UTF-16 with a byte-order mark or, with a warning, in Windows-1252.

    The text has no byte-order mark, and every line ending is `\n`.
    """
    from charset_normalizer import from_bytes  # imported here, so that --help starts sooner

    data = _read_bytes(path)
    # Labels are not prose, and the library's letter statistics misjudge them. With an empty sample,
    # it goes only by the byte-order mark and by which encoding decodes the whole file, trying UTF-8 first.
    match = from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        raise CzslError(f"{path} is not plain text in a known encoding. Save it as UTF-8, and a spreadsheet as CSV.")
    if match.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If names look wrong, save it as UTF-8.", path)
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if size > MAX_TEXT_BYTES:
            raise CzslError(f"{path} has {size / 1e6:.0f} MB, and the limit for text is {MAX_TEXT_BYTES / 1e6:.0f} MB.")
        return path.read_bytes()
    except OSError as error:
        raise CzslError(f"{path} cannot be read: {error.strerror}.") from error
