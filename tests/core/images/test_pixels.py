"""Pixels mean what their file says: its bit depth, its colour profile and its rotation."""

import io
import struct
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from czsl_core import ImageError
from czsl_core.images.decoding import decode
from czsl_core.images.preprocess import Preprocessing
from tests.support.images import display_p3_png, encoded

PICTURE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
GREY = PICTURE[..., 0]


def deep_file(picture, bits, suffix):
    """As a camera's driver saves it: unscaled, in 16 bits, with noise below the top eight."""
    samples = picture.astype(np.uint16) << (bits - 8) | 3
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples)[1].tobytes()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("picture", [GREY, PICTURE], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_a_given_bit_depth_restores_the_picture(picture, bits, suffix, caplog):
    loaded = Preprocessing(8, "squash", bit_depth=bits).load(deep_file(picture, bits, suffix))
    assert np.array_equal(loaded, np.asarray(decode(picture)))
    assert not caplog.text


@pytest.mark.parametrize("picture", [GREY, PICTURE], ids=["grey", "colour"])
def test_without_a_depth_a_file_that_may_have_fewer_bits_is_refused(picture):
    preprocessing = Preprocessing(8, "squash")
    assert np.array_equal(preprocessing.load(deep_file(picture, 16, ".png")), np.asarray(decode(picture)))
    for _ in range(2):
        with pytest.raises(ImageError, match=r"only 12 of its 16 bits.*--bit-depth"):
            preprocessing.load(deep_file(picture, 12, ".png"))
    dark = Preprocessing(8, "squash", bit_depth=16).load(deep_file(picture, 12, ".png"))
    assert np.array_equal(dark, np.asarray(decode(picture >> 4)))


@pytest.mark.parametrize("opaque", [4095, 65535])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_given_depth_applies_beside_an_alpha_channel(opaque, suffix):
    samples = np.dstack([PICTURE[..., ::-1].astype(np.uint16) << 4, np.full((8, 8), opaque, np.uint16)])
    assert np.array_equal(decode(cv2.imencode(suffix, samples)[1].tobytes(), bit_depth=12), PICTURE)


def test_a_given_depth_applies_to_grey_with_alpha():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    samples = np.dstack([GREY.astype(np.uint16) << 4, np.full((8, 8), 65535)]).astype(">u2")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 4, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples)))
    file = b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b"")
    assert np.array_equal(decode(file, bit_depth=12), decode(GREY))


def with_tag(tiff, tag, old, new):
    """Change a TIFF's tag of one short."""
    before, after = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old, new))
    assert before in tiff
    return tiff.replace(before, after)


def test_a_16_bit_tiff_whose_zero_is_white_is_inverted():
    file = with_tag(encoded(Image.fromarray(~(GREY.astype(np.uint16) << 8)), "TIFF"), 262, 1, 0)
    assert np.array_equal(decode(file), decode(GREY))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (cv2.imencode(".tif", GREY.astype(np.int16))[1].tobytes(), "signed"),
        (encoded(Image.fromarray(GREY.astype(np.int32)), "TIFF"), "32 bits"),
        (with_tag(deep_file(PICTURE, 16, ".tif"), 284, 1, 2), "separate planes"),
        (Image.fromarray(GREY.astype(np.int32) << 20), "beyond 16 bits"),
        (encoded(Image.new("1", (70_000, 1)), "PNG"), "limit for a side"),
    ],
    ids=range(5),
)
def test_what_would_be_misread_is_refused(file, cause):
    with pytest.raises(ImageError, match=cause):
        decode(file)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_of_several_frames_is_refused(kind):
    file = encoded(Image.fromarray(PICTURE), kind, save_all=True, append_images=[Image.fromarray(~PICTURE)])
    with pytest.raises(ImageError, match="several frames"):
        decode(file)


@pytest.mark.parametrize("order", [1, -1])
def test_a_tiffs_thumbnail_is_passed_over(order):
    first, second = [Image.fromarray(PICTURE[::2, ::2]), Image.fromarray(PICTURE)][::order]
    assert np.array_equal(decode(encoded(first, "TIFF", save_all=True, append_images=[second])), PICTURE)


def test_a_tiffs_own_depth_is_used():
    file = encoded(Image.fromarray(GREY.astype(np.uint16) << 4), "TIFF", tiffinfo={281: 4095})
    assert np.array_equal(Preprocessing(8, "squash", bit_depth=10).load(file)[..., 0], GREY)


def test_values_beyond_the_given_depth_are_refused():
    with pytest.raises(ImageError, match="12 bits, and its bit depth is given as 10"):
        Preprocessing(8, "squash", bit_depth=10).load(deep_file(GREY, 12, ".png"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied_once(mode):
    file = display_p3_png((193, 59, 51), mode)  # sRGB's (210, 40, 40)
    preprocessing = Preprocessing(8, "squash", to_srgb=True)
    opened = Image.open(io.BytesIO(file))
    for source in (file, opened, preprocessing.snapshot(opened)):
        assert preprocessing.load(source)[0, 0].tolist() == pytest.approx([210, 40, 40], abs=3)
    assert Preprocessing(8, "squash").load(file)[0, 0].tolist() == [193, 59, 51]


def test_an_srgb_profile_changes_nothing_and_a_damaged_one_is_reported(caplog):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(decode(encoded(Image.fromarray(PICTURE), "PNG", icc_profile=srgb)), PICTURE)
    assert not caplog.text
    assert np.array_equal(decode(encoded(Image.fromarray(PICTURE), "PNG", icc_profile=srgb[:40])), PICTURE)
    assert "colour profile cannot be used" in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_once(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encoded(Image.fromarray(PICTURE[:5]), "PNG", exif=exif)
    assert np.array_equal(decode(decode(file)), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_odd_or_junk_exif_is_no_obstacle():
    rotated = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    odd = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + rotated + resolution_as_text + bytes(4)
    image = Image.fromarray(PICTURE[:5])
    assert np.array_equal(decode(encoded(image, "PNG", exif=odd)), np.rot90(PICTURE[:5], -1))
    assert np.array_equal(decode(encoded(image, "PNG", exif=b"Exif\0\0junk, not TIFF")), PICTURE[:5])


def test_heic_is_read_or_its_extra_is_named(monkeypatch):
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 30, 30))).save(file)
    assert decode(file.getvalue()).getpixel((5, 5)) == pytest.approx((200, 30, 30), abs=3)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"czsl-export\[heif\]"):
        decode(file.getvalue())


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 1)])
def test_a_grey_array_is_read_and_copied(shape):
    array = GREY.reshape(shape).copy()
    image = decode(array)
    array[:] = 0
    assert np.array_equal(image, np.dstack([GREY] * 3))
