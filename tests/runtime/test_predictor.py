import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from czsl_core import CzslError, ImageError
from czsl_core.memory import resident_mb
from czsl_runtime import Predictor
from czsl_runtime.bundle import Bundle


@pytest.fixture
def predictor(stored_bundle):
    with Predictor(stored_bundle, "onnx-cpu") as opened:
        yield opened


def table(predictions):
    return {(pair.state, pair.object): pair.score for pair in predictions}


def test_predictions_are_the_runs(predictor, stored_bundle):
    bundle = Bundle.open(stored_bundle)
    expected = bundle.expected()
    scorer = bundle.scorer
    for predictions, scores in zip(predictor.predict(expected.pixels, top_k=3), expected.scores, strict=True):
        best = np.argsort(-scores)[:3]
        assert list(table(predictions)) == [scorer.vocabulary.name(pair) for pair in scorer.pairs[best]]
        assert [pair.score for pair in predictions] == pytest.approx(scores[best], abs=1e-4)
        assert [pair.seen for pair in predictions] == scorer.seen[best].tolist()


def test_paths_bytes_images_and_arrays_agree(predictor, pictures):
    with Image.open(pictures[0]) as image:
        sources = [pictures[0], str(pictures[0]), pictures[0].read_bytes(), image.copy(), np.asarray(image)]
    first, *others = predictor.predict(sources, batch_size=1)
    assert others == [first] * 4


@pytest.mark.parametrize("batch_size", [3, 17])
def test_scores_do_not_depend_on_batch_size_or_on_the_other_images(predictor, pictures, batch_size):
    alone = predictor.predict(pictures, top_k=36, batch_size=1)
    order = np.random.default_rng(batch_size).permutation(len(pictures))
    together = predictor.predict([pictures[i] for i in order], top_k=36, batch_size=batch_size)
    for index, predictions in zip(order, together, strict=True):
        assert table(predictions) == pytest.approx(table(alone[index]), abs=1e-4)


def test_a_top_k_above_the_graphs_k_and_the_number_of_pairs(predictor, pictures):
    (few,) = predictor.predict(pictures[:1], top_k=3)
    (every,) = predictor.predict(pictures[:1], top_k=1000)
    assert len(table(every)) == 36
    assert table(every[:3]) == pytest.approx(table(few), abs=1e-5)


def test_a_stream_goes_on_past_bad_images_in_order(predictor, pictures):
    images = ["first.jpg", pictures[0], b"", "third.jpg", pictures[9], pictures[20], "last.jpg"]
    results = list(predictor.stream(iter(images), batch_size=2))
    assert [isinstance(result, ImageError) for result in results] == [True, False, True, True, False, False, True]
    assert "third.jpg" in str(results[3])
    assert table(results[4]) == pytest.approx(table(predictor.predict([pictures[9]])[0]), abs=1e-4)
    with pytest.raises(ImageError, match=r"first\.jpg"):
        predictor.predict(images)


def test_threads_get_the_answers_of_one(predictor, pictures):
    expected = [predictor.predict([path]) for path in pictures]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda path: predictor.predict([path]), pictures)) == expected


def test_misuse_is_explained(predictor, pictures, stored_bundle):
    assert predictor.predict([]) == []
    with pytest.raises(CzslError, match="Pass a list"):
        predictor.predict(str(pictures[0]))
    with pytest.raises(CzslError, match="at least 1"):
        predictor.predict(pictures, top_k=0)
    with pytest.raises(CzslError, match="no backend 'tpu'"):
        Predictor(stored_bundle, "tpu")
    predictor.close()
    with pytest.raises(CzslError, match="closed"):
        predictor.predict(pictures)


def test_bgr_arrays_give_what_their_files_do(predictor, pictures):
    red = next(path for path in pictures if path.name.startswith("red"))
    with Image.open(red) as image:
        bgr = np.asarray(image)[..., ::-1]
    (expected,) = predictor.predict([red])
    assert predictor.predict([bgr, red], batch_size=1, bgr=True) == [expected, expected]
    assert predictor.predict([bgr]) != [expected]


def test_memory_stays_flat_over_20000_predictions(predictor, pictures):
    images = itertools.cycle([pictures[0].read_bytes(), np.zeros((48, 64, 3), np.uint8)] * 20 + [b"not an image"])
    sizes = []
    for _ in range(11):  # the first warms up
        assert sum(1 for _ in predictor.stream(itertools.islice(images, 1800))) == 1800
        for _ in range(200):
            predictor.predict(pictures[:1])
        sizes.append(resident_mb()["own"])
    print(f"resident memory in MB: {sizes}")
    assert sizes[-1] - sizes[0] < 4  # 200 bytes a prediction
