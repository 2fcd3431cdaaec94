import dataclasses
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from czsl_core import CzslError
from czsl_runtime import Predictor
from czsl_runtime.bundle import Bundle
from czsl_runtime.session import Session
from tests.support.images import noisy_frame

BOXES = [(10, 20, 138, 148), (200.4, 100.9, 327.2, 227.5), (272, -30, 500, 128)]


@pytest.fixture
def predictor(stored_bundle):
    with Predictor(stored_bundle, "onnx-cpu") as opened:
        yield opened


@pytest.fixture
def frame(pictures):
    canvas = Image.new("RGB", (400, 240), "grey")
    for path, corner in zip(pictures[::12], [(10, 20), (200, 100), (272, 0)], strict=True):
        with Image.open(path) as picture:
            canvas.paste(picture, corner)
    return canvas


def test_each_box_is_answered_as_its_crop_would_be(predictor, frame, tmp_path):
    crops = [frame.crop(box) for box in [(10, 20, 138, 148), (200, 100, 328, 228), (272, 0, 400, 128)]]
    expected = predictor.predict(crops)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag
    frame.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert expected[0] != expected[1]
    for image in (frame, np.asarray(frame), tmp_path / "turned.png"):
        assert predictor.predict_boxes(image, BOXES) == expected
    assert predictor.predict_boxes(np.asarray(frame)[..., ::-1], np.array(BOXES), bgr=True) == expected


def test_a_frame_with_no_detections(predictor, frame):
    assert predictor.predict_boxes(frame, []) == predictor.predict_boxes(frame, np.zeros((0, 4))) == []


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([10, 20, 30, 40], r"must be \[N, 4\]"),
        ([[10, 20, 30, 40, 0.9, 1]], r"must be \[N, 4\]"),
        ([[0.1, 0.2, 0.6, 1.0]], "shares of the image"),
        ([BOXES[0], (100, 100, 50, 50)], "Box 1, .* holds nothing"),
        ([(400, 0, 450, 50)], "Box 0, .* holds nothing"),
        ([(0, 0, np.nan, 50)], "holds nothing"),
        ([{"left": 1}], "not an array of numbers"),
    ],
)
def test_a_bad_box_is_explained(predictor, frame, boxes, message):
    with pytest.raises(CzslError, match=message):
        predictor.predict_boxes(frame, boxes)


@pytest.mark.parametrize("bgr", [False, True])
def test_a_frame_is_copied_only_for_the_resizer_however_it_is_given(stored_bundle, bgr):
    session = Session.of(Bundle.open(stored_bundle), "onnx-cpu")
    fast = dataclasses.replace(session, preprocessing=dataclasses.replace(session.preprocessing, fast_resize=True))
    rgb = noisy_frame(1920, 1080)
    frame = rgb[..., ::-1].copy() if bgr else rgb
    with Predictor.from_session(fast) as predictor:
        (expected,) = predictor.predict([Image.fromarray(rgb)])
        tracemalloc.start()
        answers = [
            *predictor.predict([frame], bgr=bgr),
            *predictor.predict([frame] * 2, batch_size=1, bgr=bgr),
            *predictor.predict_boxes(frame, [(0, 0, 1920, 1080)] * 2, batch_size=1, bgr=bgr),
            *predictor.stream(iter([frame]), batch_size=1, bgr=bgr),
        ]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert answers == [expected] * 6
    assert peak < 2.5 * frame.nbytes  # two may be resized at once
