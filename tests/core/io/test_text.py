import codecs

import pytest

from czsl_core import CzslError
from czsl_core.io.text import read_text

WESTERN = [
    "",
    "é",
    "state,object\nred,hat\n",
    "state,object\ncrème brûlée,größe\nÆrø,“œuf” à 50 €\n",
    "# Café settings\nepochs = 3\n",  # the library takes a leading symbol for a sign of the wrong encoding
    "# coding: latin-1\ncafé\n",
    "red,hat\n" * 2000 + "red,café\n",
]
OTHER_SCRIPTS = ["красный,шляпа\n", "赤い,帽子\n", "أحمر,🍎\n", "żółty,łódź\n"]


def read(folder, content):
    path = folder / "file.txt"
    path.write_bytes(content)
    return read_text(path)


@pytest.mark.parametrize("text", WESTERN + OTHER_SCRIPTS, ids=lambda text: text[:12])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_unicode_reads_back_with_no_warning(tmp_path, caplog, text, bom, encoding):
    assert read(tmp_path, bom + text.encode(encoding)) == text
    assert caplog.messages == []


@pytest.mark.parametrize("text", WESTERN, ids=lambda text: text[:12])
def test_windows_1252_reads_back_with_a_warning_unless_it_is_ascii(tmp_path, caplog, text):
    assert read(tmp_path, text.encode("cp1252")) == text
    has_warned = "read as Windows-1252" in caplog.text
    assert has_warned == (not text.isascii())


def test_a_file_in_two_encodings_gets_a_warning(tmp_path, caplog):
    read(tmp_path, "café\n".encode() + "crème\n".encode("cp1252"))
    assert "file.txt is not UTF-8" in caplog.text


def test_line_endings_are_normalized(tmp_path):
    assert read(tmp_path, b"a\r\nb\rc\n") == "a\nb\nc\n"


@pytest.mark.parametrize(
    "content",
    [b"PK\x03\x04\x00\x00", "red,hat".encode("utf-16-le"), b"red,\x81\x8d"],
    ids=["zip", "UTF-16 with no byte-order mark", "undefined in Windows-1252"],
)
def test_other_bytes_are_refused(tmp_path, content):
    with pytest.raises(CzslError, match=r"file\.txt is not plain text"):
        read(tmp_path, content)
