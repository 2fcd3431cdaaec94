import dataclasses
import sys

import numpy as np
import pytest
from PIL import Image

from czsl_core import ImageError
from czsl_core.images.preprocess import Preprocessing
from tests.support.images import encoded, noisy_frame

RESIZES = ["crop", "pad", "squash"]
FRAME = noisy_frame(1920, 1080)
FAST = Preprocessing(96, "squash", fast_resize=True)


def by_pillow(preprocessing, image):
    return dataclasses.replace(preprocessing, fast_resize=False).load(image)


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize(("size", "interpolation"), [(224, "bicubic"), (96, "bicubic"), (96, "bilinear")])
def test_a_1080p_frame_gets_nearly_pillows_pixels(resize, size, interpolation):
    preprocessing = Preprocessing(size, resize, interpolation, fast_resize=True)
    difference = preprocessing.load(FRAME).astype(int) - by_pillow(preprocessing, FRAME)
    assert 0 < np.abs(difference).mean() < 0.5
    assert np.abs(difference).max() <= 5
    assert abs(difference.mean()) < 0.05


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize("size", [1, 7, 33])
@pytest.mark.parametrize(("width", "height"), [(66, 66), (67, 199), (1919, 1079), (1920, 67), (70, 1080)])
def test_odd_shapes_get_nearly_pillows_pixels(resize, size, width, height):
    preprocessing = Preprocessing(size, resize, fast_resize=True)
    image = FRAME[:height, :width]
    pixels = preprocessing.load(image)
    assert pixels.shape == (size, size, 3)
    assert np.abs(pixels.astype(int) - by_pillow(preprocessing, image)).max() <= 5


@pytest.mark.parametrize("level", [0, 1, 128, 255])
def test_a_flat_image_keeps_its_level(level):
    preprocessing = Preprocessing(8, "squash", fast_resize=True)
    assert (preprocessing.load(np.full((1080, 1920, 3), level, dtype=np.uint8)) == level).all()


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize(("width", "height"), [(191, 191), (168, 120), (96, 96), (40, 30)])
def test_an_image_that_shrinks_less_than_twofold_keeps_pillows_pixels(resize, width, height):
    preprocessing = Preprocessing(96, resize, fast_resize=True)
    image = FRAME[:height, :width]
    assert np.array_equal(preprocessing.load(image), by_pillow(preprocessing, Image.fromarray(image)))


def test_a_model_without_the_key_keeps_pillows_pixels():
    expected = Image.fromarray(FRAME).resize((96, 96), Image.Resampling.BICUBIC)
    assert np.array_equal(Preprocessing(96, "squash").load(FRAME), expected)


def test_a_machine_without_the_fast_resizer_gets_pillows_pixels(monkeypatch):
    monkeypatch.setattr("czsl_core.images.preprocess.CAN_SHRINK", False)
    monkeypatch.setitem(sys.modules, "cykooz_resizer", None)
    assert np.array_equal(FAST.load(FRAME), by_pillow(FAST, FRAME))


def test_every_kind_of_source_gives_the_same_pixels():
    box = FRAME[11:500, 33:701]
    image = Image.fromarray(box)
    reversed_view = np.ascontiguousarray(box[..., ::-1])[..., ::-1]
    upside_down_view = box[::-1].copy()[::-1]
    for source in (box, np.asfortranarray(box), reversed_view, upside_down_view, encoded(image, "BMP")):
        assert np.array_equal(FAST.load(source), FAST.load(image))
    assert np.array_equal(FAST.load(box[..., 0])[..., 1], FAST.load(image)[..., 0])


def test_a_large_array_of_another_type_is_refused():
    with pytest.raises(ImageError, match="must be uint8"):
        FAST.load(np.zeros((400, 400, 3), dtype=np.float32))
