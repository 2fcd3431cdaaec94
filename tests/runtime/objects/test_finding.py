import numpy as np
import pytest

from benchmarks.scripts.belt import Belt
from czsl_core import ImageError
from czsl_runtime.objects.finding import Finder

SCENE = Belt([], size=(640, 360)).scene()
WHOLE = (0, 0, 640, 360)
BOXES = [(40, 120, 140, 200), (300, 200, 360, 330), (560, 100, 640, 160)]


def photo(boxes=(), light=1.0, colour=(200, 60, 40), seed=0):
    image = SCENE.astype(float)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = colour
    return (image * light + np.random.default_rng(seed).normal(0, 5, image.shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def finder():
    return Finder(photo(seed=1))


LIGHTS = {
    "the same": 1.0,
    "dim": 0.5,
    "bright enough to clip": 1.8,
    "warm": np.array([1.2, 0.88, 0.8]),
    "sloping": np.linspace(0.7, 1.3, 640)[:, None],
}


@pytest.mark.parametrize("light", LIGHTS.values(), ids=LIGHTS)
def test_objects_are_found_and_a_change_of_light_is_none(finder, light):
    assert np.abs(finder.boxes(photo(BOXES, light), WHOLE) - BOXES).max() <= 2
    assert len(finder.boxes(photo([], light), WHOLE)) == 0


def test_an_object_may_fill_most_of_the_frame(finder):
    box = (50, 30, 600, 330)
    assert np.abs(finder.boxes(photo([box], colour=(90, 200, 40)), WHOLE) - [box]).max() <= 2


def test_only_the_region_is_searched(finder):
    assert (
        np.abs(finder.boxes(photo(BOXES), (100, 110, 330, 360)) - [(100, 120, 140, 200), (300, 200, 330, 330)]).max()
        <= 2
    )


def test_specks_are_no_objects_and_a_hole_divides_none(finder):
    image = photo([(200, 100, 400, 300), (20, 300, 24, 304)])
    image[130:270, 230:370] = SCENE[130:270, 230:370]
    image[180:220, 280:320] = 255
    assert np.abs(finder.boxes(image, WHOLE) - [(200, 100, 400, 300)]).max() <= 2


def test_another_size_is_explained(finder):
    with pytest.raises(ImageError, match=r"320 x 180, and the photo for --find is 640 x 360"):
        finder.boxes(photo()[::2, ::2], WHOLE)
