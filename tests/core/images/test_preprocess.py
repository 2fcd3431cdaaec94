import io
import threading

import numpy as np
import pytest
from PIL import Image

from czsl_core import ImageError
from czsl_core.images.decoding import decode
from czsl_core.images.prefetch import prefetch_map
from czsl_core.images.preprocess import Preprocessing

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    image = Image.fromarray(RGB)
    path = tmp_path / "a.PNG"
    path.write_bytes(saved(image))
    encoded = [saved(image, kind) for kind in ("PNG", "TIFF", "BMP")]
    for source in (path, str(path), image, RGB, *encoded):
        assert np.array_equal(decode(source), RGB)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode(saved(Image.fromarray(RGB), exif=exif)), np.rot90(RGB, -1))


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (4, 4), 100), "PNG", (100, 100, 100)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).quantize(), "GIF", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.fromarray(np.full((4, 4), 100 * 257, dtype=np.uint16)), "PNG", (100, 100, 100)),
    ],
)
def test_other_modes_become_rgb(image, kind, colour):
    assert decode(saved(image, kind)).getpixel((1, 1)) == colour


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize("size", [(1, 1), (60_000, 1), (3, 500)])
def test_odd_sizes_are_resized(resize, size):
    pixels = Preprocessing(32, resize).load(Image.new("RGB", size, (9, 8, 7)))
    assert pixels.shape == (32, 32, 3)
    assert tuple(pixels[15, 15]) == (9, 8, 7)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere.jpg", "nowhere.jpg cannot be read: No such file"),
        (b"text", "not in an image format"),
        (saved(Image.fromarray(RGB), "JPEG")[:700], "truncated"),
        (RGB.astype(np.float32), "must be uint8"),
        (RGB.transpose(2, 0, 1), "must be uint8"),
        (None, "not NoneType"),
    ],
    ids=range(6),
)
def test_unreadable_images_get_their_cause(source, message):
    with pytest.raises(ImageError, match=message):
        decode(source)


def test_decoding_runs_ahead_of_its_consumer_but_not_far():
    started = [threading.Event() for _ in range(10)]

    def work(i):
        started[i].set()
        return i

    results = prefetch_map(work, range(10), ahead=3)
    assert next(results) == 0
    assert started[3].wait(10)
    assert not started[4].is_set()
    assert list(results) == list(range(1, 10))


@pytest.mark.parametrize("kind", ["WEBP", "TIFF", "BMP", "PNG"])
def test_lossless_formats_give_their_pixels_and_damage_gives_an_error(kind):
    content = saved(Image.fromarray(RGB), kind, lossless=True)
    assert np.array_equal(decode(content), RGB)
    for length in range(1, len(content) - 100, 97):
        with pytest.raises(ImageError):
            decode(content[:length])


def test_transparency_in_a_palette_is_white_and_float_pixels_are_refused():
    assert decode(saved(Image.new("P", (4, 4)), transparency=0)).getpixel((1, 1)) == (255, 255, 255)
    with pytest.raises(ImageError, match="floating-point"):
        decode(saved(Image.new("F", (4, 4), 0.5), "TIFF"))


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_a_large_jpeg_is_decoded_small_and_upright_to_nearly_the_same_pixels(resize):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(Image.fromarray(RGB).resize((1600, 1200)), "JPEG", quality=95, exif=exif)
    fast = Preprocessing(64, resize)
    full = Preprocessing(64, resize, fast_decode=False)
    assert fast.decode(content).size == (150, 200)
    assert full.decode(content).size == (1200, 1600)
    assert np.abs(fast.load(content).astype(int) - full.load(content)).mean() < 1.5
