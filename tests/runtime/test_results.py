import json

import numpy as np
import pytest

from czsl_cli.output.predictions import start_printing
from czsl_runtime import Frame, Predictor
from czsl_runtime.backends.base import Outputs
from czsl_runtime.results import build_answers
from czsl_runtime.scoring.confidence import Confidence
from czsl_runtime.scoring.scorer import Scorer
from tests.support.scorers import FUSIONS, random_scorer


def test_to_dict_is_what_predict_prints_and_states_sum_the_pairs(cli, confident_bundle, pictures):
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        (answer,) = predictor.predict(pictures[:1], top_k=16)
    printed = cli("predict", confident_bundle, pictures[0], "--top-k", 16, "--json", "--backend", "onnx-cpu").json
    assert printed == {"image": str(pictures[0]), **json.loads(json.dumps(answer.to_dict()))}
    assert len(answer.states) == 6
    for state, probability in answer.states.items():
        assert probability == pytest.approx(sum(pair.confidence for pair in answer if pair.state == state))


def test_without_a_confidence_there_are_no_probabilities(stored_bundle, pictures):
    with Predictor(stored_bundle, "onnx-cpu") as predictor:
        assert predictor.predict(pictures[:1])[0].states is None


def test_the_heading_names_the_top_pair_even_if_another_state_is_likelier(capsys):
    scorer = Scorer(**{**vars(random_scorer(FUSIONS["pairs"])), "confidence": Confidence(1.0, -100.0)})
    outputs = Outputs(np.log([[0.4, 0.35, 0.25]]), np.array([[0, 6, 7]]), None)
    (answer,) = build_answers(scorer, outputs, top_k=3, min_confidence=0)
    assert answer.state.name == "s1"
    start_printing(as_csv=False, as_json=False)(Frame("a.jpg", None), answer, None)
    assert capsys.readouterr().out.splitlines()[0] == "a.jpg: state s0 40%, object o0 40%"
