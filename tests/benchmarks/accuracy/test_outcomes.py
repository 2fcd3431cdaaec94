import numpy as np
import pytest

from czsl import Predictor, evaluate, export, report, train
from czsl_benchmarks.accuracy.stress import CONDITIONS
from czsl_core.data import load_dataset


@pytest.mark.parametrize("decide", ["pair", "state", "object"])
def test_outcomes_are_what_predict_gives(confident_bundle, shapes, decide):
    dataset = load_dataset(shapes)
    photos = dataset.split("test")
    with Predictor(confident_bundle, "onnx-cpu", decide=decide) as predictor:
        answers = predictor.predict(photos.paths, min_confidence=0.3)
    labels = [dict(zip(("state", "object"), dataset.vocabulary.name(each), strict=True)) for each in photos.labels]
    names = [label.get(decide, " ".join(label.values())) for label in labels]
    is_right = np.array([answer.decision.name for answer in answers]) == names
    is_unsure = np.array([answer.unsure for answer in answers])

    result = evaluate(confident_bundle, shapes, decide=decide, min_confidences=[0.3], backend="onnx-cpu")
    outcomes = result.outcomes
    assert (outcomes.right, outcomes.unsure) == ((is_right & ~is_unsure).mean(), is_unsure.mean())
    assert sum(each.share for each in outcomes.mistakes) == pytest.approx(outcomes.wrong)
    assert result.abstention[0].unsure == outcomes.unsure


def test_stress_shows_what_each_disturbance_costs(cli, confident_bundle, shapes):
    command = ("evaluate", confident_bundle, shapes, "--split", "train", "--stress", "--decide", "state")
    clean, *disturbed = cli(*command, "--json").json["stress"]
    assert [each["condition"] for each in disturbed] == list(CONDITIONS)
    assert disturbed[0]["accuracy"] < clean["accuracy"]  # the states are colours
    text = cli(*command).out
    assert text.startswith("Per 1,000 items, by state")
    assert "warm light" in text


def test_a_run_keeps_what_is_decided_on_and_the_report_opens_with_it(shapes, config, stored_bundle, tmp_path):
    train(shapes, tmp_path / "run", config.updated({"epochs": 1}), decide="state")
    manifest = export(tmp_path / "run", tmp_path / "bundle", backend="onnx-cpu")
    assert manifest.calibration.goal.decide == "state"
    assert manifest.appearance.photos == len(load_dataset(shapes).split("val").paths)

    report(tmp_path / "bundle", shapes, tmp_path / "r.html", against=stored_bundle, min_confidence=0.4, seconds=0.01)
    top = (tmp_path / "r.html").read_text().partition("</h1>")[2].partition('class="figures"')[0]
    for words in ("Per 1,000 items, by state, unsure below 0.4", "Last model", "manual check", "photos got better"):
        assert words in top
