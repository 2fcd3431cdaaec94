import struct
import zlib

import numpy as np
import pytest

from czsl_core import CzslError, ImageError, limits
from czsl_core.data import load_dataset
from czsl_core.images.decoding import decode
from czsl_core.vocabulary import Vocabulary


def png_header(width, height):
    """It promises the pixels and holds none, so only a refusal before decoding can name the limit."""
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in chunks:
        length = struct.pack(">I", len(chunk) - 4)
        crc = struct.pack(">I", zlib.crc32(chunk))
        content += length + chunk + crc
    return content


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels(side):
    for source in (png_header(side, side), np.broadcast_to(np.uint8(0), (side, side, 3))):
        with pytest.raises(ImageError, match="limit of 120 megapixels"):
            decode(source)


@pytest.mark.parametrize(("read", "limit"), [(decode, limits.MAX_IMAGE_BYTES), (load_dataset, limits.MAX_TEXT_BYTES)])
def test_too_large_a_file(tmp_path, read, limit):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(CzslError, match=f"limit.* is {limit // 10**6} MB"):
        read(tmp_path / "huge")


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([(str(n), "hat") for n in range(10_001)], "10,001 states"),
        ([(str(n), str(n)) for n in range(1500)], "2,000,000 combinations"),
        ([("red", "x" * 201)], "over 200 characters"),
    ],
    ids=range(3),
)
def test_too_large_a_vocabulary(pairs, message):
    with pytest.raises(CzslError, match=message):
        Vocabulary.of(pairs)
