"""A stream answers every image that it took, as `predict` would that image alone, whatever its source does."""

import io
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from czsl_core import ImageError
from czsl_runtime import Predictor

KINDS = ("path", "bytes", "array", "reused array", "reused image", "reused file", "missing", "junk", "float array")
UNREADABLE = KINDS[-3:]


class SourceFailed(Exception):
    pass


@pytest.fixture(scope="module")
def predictor(stored_bundle):
    with Predictor(stored_bundle, "onnx-cpu") as opened:
        yield opened


@pytest.fixture(scope="module")
def photos(pictures):
    return pictures[::6]


@pytest.fixture(scope="module")
def alone(predictor, photos):
    return [scores(predictor.predict([photo], top_k=16)[0]) for photo in photos]


def scores(answer):
    return {(pair.state, pair.object): pair.score for pair in answer}


def pixels_of(photo):
    with Image.open(photo) as image:
        return np.array(image.convert("RGB"))


def source(plan, photos, folder, fails):
    buffer = pixels_of(photos[0])
    canvas = Image.fromarray(buffer)
    file = folder / "frame"
    for kind, index in plan:
        pixels = pixels_of(photos[index])
        buffer[:] = pixels
        canvas.paste(Image.fromarray(pixels))
        file.write_bytes(photos[index].read_bytes())
        yield {
            "path": photos[index],
            "bytes": photos[index].read_bytes(),
            "array": pixels,
            "reused array": buffer,
            "reused image": canvas,
            "reused file": file,
            "missing": folder / "missing.jpg",
            "junk": b"junk",
            "float array": pixels / 255,
        }[kind]
    if fails:
        raise SourceFailed


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    plan=st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 5)), max_size=24),
    batch_size=st.integers(1, 9),
    fails=st.booleans(),
)
def test_any_source_gets_the_answers_of_each_image_alone(
    predictor, photos, alone, tmp_path_factory, plan, batch_size, fails
):
    images = source(plan, photos, tmp_path_factory.mktemp("source"), fails)
    results = predictor.stream(images, top_k=16, batch_size=batch_size)
    for kind, index in plan:
        result = next(results)
        if kind in UNREADABLE:
            assert isinstance(result, ImageError)
        else:
            assert scores(result) == pytest.approx(alone[index], abs=1e-4)
    with pytest.raises(SourceFailed if fails else StopIteration):
        next(results)


def test_the_frames_of_an_animation_get_their_own_answers(predictor, photos, alone):
    first, *others = [Image.fromarray(pixels_of(photo)) for photo in photos]
    file = io.BytesIO()
    first.save(file, "TIFF", save_all=True, append_images=others)
    with Image.open(file) as animation:
        answers = predictor.predict(ImageSequence.Iterator(animation), top_k=16)
    for answer, expected in zip(answers, alone, strict=True):
        assert scores(answer) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("backend", ["onnx-cpu", "tensorrt"])
def test_unreadable_images_hold_nothing_up(gpu, stored_bundle, photos, backend):
    taken = itertools.count()
    images = (image for image, _ in zip([photos[0]] + [b"junk"] * 1000, taken, strict=False))
    with Predictor(stored_bundle, backend) as predictor:
        answer, *errors = itertools.islice(predictor.stream(images, batch_size=4), 10)
    assert not isinstance(answer, ImageError)
    assert all(isinstance(error, ImageError) for error in errors)
    assert next(taken) <= 10 + 2 * 4


@pytest.mark.parametrize("backend", ["onnx-cpu", "tensorrt"])
def test_at_batch_size_1_an_image_is_answered_before_the_next_is_taken(gpu, stored_bundle, photos, backend):
    events = []

    def triggered_camera():
        for photo in photos:
            events.append("taken")
            yield photo

    with Predictor(stored_bundle, backend) as predictor:
        for _ in predictor.stream(triggered_camera(), batch_size=1):
            events.append("answered")
    assert events == ["taken", "answered"] * len(photos)
