from concurrent.futures import ThreadPoolExecutor

import pytest

from czsl_core import CzslError
from czsl_runtime import Predictor


@pytest.fixture
def predictor(confident_bundle):
    with Predictor(confident_bundle, "onnx-cpu") as opened:
        yield opened


def scores(answer):
    return {(pair.state, pair.object): pair.score for pair in answer}


@pytest.mark.parametrize("top_k", [5, 36])
@pytest.mark.parametrize(
    ("filters", "allows"),
    [
        ({"objects": ["Star"]}, lambda s, o: o == "star"),
        ({"states": ["red", "blue", "green"]}, lambda s, o: s in ("red", "blue", "green")),
        ({"states": "red", "objects": {"ring", "star"}}, lambda s, o: s == "red" and o in ("ring", "star")),
        ({"pairs": [("red", "star"), ["blue", "ring"]], "states": ["blue"]}, lambda s, o: (s, o) == ("blue", "ring")),
    ],
)
def test_it_masks_and_leaves_the_scores_alone(predictor, pictures, filters, allows, top_k):
    unrestricted = predictor.predict(pictures, 36)
    predictor.restrict(**filters)
    for answer, every in zip(predictor.predict(pictures, top_k), unrestricted, strict=True):
        kept = {pair: score for pair, score in scores(every).items() if allows(*pair)}
        assert scores(answer) == pytest.approx({pair: kept[pair] for pair in scores(answer)}, abs=1e-5)
        assert [pair.score for pair in answer] == pytest.approx(list(kept.values())[:top_k], abs=1e-5)
        assert allows(answer.state.name, answer.object.name)
    predictor.restrict()
    assert predictor.predict(pictures, 36) == unrestricted


def test_confidence_passes_to_the_pairs_that_remain(predictor, pictures):
    (unrestricted,) = predictor.predict(pictures[:1])
    predictor.restrict(objects=[unrestricted[0].object])
    assert unrestricted[0].confidence < predictor.predict(pictures[:1])[0][0].confidence < 1


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"states": ["purple"]}, "no state 'purple'"),
        ({"objects": []}, "None of the model's pairs"),
        ({"pairs": []}, "None of the model's pairs"),
        ({"pairs": [("red", "star")], "objects": ["ring"]}, "None of the model's pairs"),
        ({"pairs": ("red", "star")}, r"list of \(state, object\)"),
    ],
)
def test_a_bad_restriction_is_refused_and_the_last_one_stays(predictor, pictures, filters, message):
    predictor.restrict(objects=["cross"])
    with pytest.raises(CzslError, match=message):
        predictor.restrict(**filters)
    assert {pair.object for pair in predictor.predict(pictures[:1])[0]} == {"cross"}


def test_no_answer_mixes_two_restrictions_while_threads_switch_them(predictor, pictures):
    def work(shape):
        predictor.restrict(objects=[shape])
        return [{pair.object for pair in answer} for answer in predictor.predict(pictures[:6], 20, batch_size=2)]

    with ThreadPoolExecutor(4) as pool:
        named = [shapes for found in pool.map(work, ["star", "ring"] * 30) for shapes in found]
    assert {frozenset(shapes) for shapes in named} == {frozenset({"star"}), frozenset({"ring"})}


def test_it_works_with_a_compact_scorer(stored_bundle, pictures):
    with Predictor(stored_bundle.with_name("bundle-format-1-int8"), "onnx-cpu") as predictor:
        predictor.restrict(states=["dotted"])
        assert [pair.state for pair in predictor.predict(pictures[:1], 16)[0]] == ["dotted"] * 6
