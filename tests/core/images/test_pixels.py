"""Pixels mean what their file says: its bit depth, its colour profile and its rotation."""

import io
import struct
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from czsl_core import ImageError
from czsl_core.images import pixels as pixels_module
from czsl_core.images.decoding import decode
from czsl_core.images.preprocess import Preprocessing
from tests.support.images import display_p3_png, encoded

PICTURE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
GREY = PICTURE[..., 0]


@pytest.fixture(autouse=True)
def _no_warning_yet():
    pixels_module._has_warned_of_depth.clear()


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
def test_without_a_depth_nothing_is_stretched_and_one_warning_names_the_flag(picture, caplog):
    preprocessing = Preprocessing(8, "squash")
    preprocessing.load(deep_file(picture, 16, ".png"))
    assert not caplog.text
    for _ in range(2):
        assert np.array_equal(preprocessing.load(deep_file(picture, 12, ".png")), np.asarray(decode(picture >> 4)))
    assert caplog.text.count("--bit-depth") == 1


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
