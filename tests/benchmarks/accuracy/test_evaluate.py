import dataclasses

import numpy as np
import pytest
from PIL import Image

from czsl import evaluate, open_predictor
from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_core.metrics import evaluate_scores
from czsl_export import export
from czsl_runtime import Predictor
from czsl_train import train


def top_pair(answer):
    return answer[0].state, answer[0].object


@pytest.mark.parametrize(("world", "candidates"), [("closed", 30), ("open", 36)])
def test_a_run_and_its_bundles_evaluate_alike(runs, bundles, shapes, world, candidates):
    results = [evaluate(model, shapes, world=world) for model in (runs("resnet"), bundles(), bundles(world=world))]
    assert [result.candidates for result in results] == [candidates] * 3
    assert results[0].metrics == results[1].metrics == results[2].metrics
    assert results[0].deployed == results[1].deployed  # a run is deployed as its default export


def test_evaluate_agrees_with_what_predict_says(stored_bundle, shapes):
    dataset = load_dataset(shapes)
    test = dataset.split("test")
    vocabulary = dataset.vocabulary
    pairs = vocabulary.all_pairs()
    result = evaluate(stored_bundle, shapes, world="open")
    with open_predictor(stored_bundle) as predictor:
        answers = predictor.predict(test.paths, top_k=36)

    unbiased_scores = []
    for answer in answers:
        by_name = {}
        for prediction in answer:
            bias = 0 if prediction.seen else result.deployed.bias
            by_name[prediction.state, prediction.object] = prediction.score - bias
        unbiased_scores.append([by_name[vocabulary.name(pair)] for pair in pairs])
    seen = vocabulary.locate(pairs, dataset.splits["train"].pairs) >= 0
    truth = vocabulary.locate(test.labels, pairs)
    assert result.metrics.auc == pytest.approx(evaluate_scores(unbiased_scores, truth, pairs, seen).auc)

    labels = [vocabulary.name(label) for label in test.labels]
    correct = np.array([top_pair(answer) == label for answer, label in zip(answers, labels, strict=True)])
    assert result.deployed.seen == correct[seen[truth]].mean()
    assert result.deployed.unseen == correct[~seen[truth]].mean()
    assert result.deployed.accuracy == correct.mean()
    assert sum(score.photos for score in result.per_pair) == len(labels)
    for score in result.per_pair:
        rows = [label == (score.state, score.object) for label in labels]
        assert (score.right, score.seen) == (correct[rows].sum(), seen[truth][rows][0])


def test_a_closed_bundle_refuses_pairs_that_it_lacks(shapes, config, tmp_path):
    fewer = shapes.parent / "fewer.csv"
    fewer.write_text("\n".join(row for row in shapes.read_text().splitlines() if "red_star" not in row))
    train(fewer, tmp_path / "run", dataclasses.replace(config, epochs=1))
    export(tmp_path / "run", tmp_path / "bundle", world="closed")
    with pytest.raises(CzslError, match="holds a closed world"):
        evaluate(tmp_path / "bundle", fewer, world="open")
    with pytest.raises(CzslError, match="do not include 'red star'"):
        evaluate(tmp_path / "bundle", shapes)
    assert evaluate(tmp_path / "run", shapes).candidates == 30


def test_labels_are_matched_by_name(stored_bundle, shapes):
    header, *rows = shapes.read_text().splitlines()
    other = shapes.parent / "other.csv"
    other.write_text("\n".join([header, *(row.replace(",red,", ",RED,") for row in rows if ",blue," not in row)]))
    assert evaluate(stored_bundle, other).metrics.state_accuracy > 0.5
    other.write_text("\n".join([header, *(row.replace(",red,", ",pink,") for row in rows)]))
    with pytest.raises(CzslError, match="knows no state 'pink'"):
        evaluate(stored_bundle, other)


def test_filtering_is_opt_in_lists_what_it_drops_and_exports(cli, runs, bundles, shapes, config, tmp_path, monkeypatch):
    monkeypatch.setattr("czsl_runtime.calibration.feasibility._SHARES", np.array([0.5]))
    assert evaluate(bundles(), shapes, world="open").dropped == []
    with_test_labels = evaluate(runs("resnet"), shapes, world="open", feasible=True).dropped

    fewer = shapes.parent / "without-test.csv"
    fewer.write_text("\n".join(row for row in shapes.read_text().splitlines() if not row.endswith(",test")))
    run = tmp_path / "run"
    train(fewer, run, dataclasses.replace(config, epochs=1))
    of_run = evaluate(run, shapes, world="open", feasible=True)
    assert 0 < len(of_run.dropped) <= 6
    assert of_run.dropped == with_test_labels
    assert of_run.candidates == 36 - len(of_run.dropped)
    assert not any(f",{state},{obj}," in fewer.read_text() for state, obj in of_run.dropped)
    assert " ".join(of_run.dropped[0]) in cli("export", run, "--out", tmp_path / "bundle", "--feasible").out
    assert evaluate(tmp_path / "bundle", shapes).metrics.best_unseen <= 1 - len(of_run.dropped) / 6
    of_bundle = evaluate(tmp_path / "bundle", shapes, world="open")
    assert of_bundle.metrics == of_run.metrics
    assert of_bundle.dropped == of_run.dropped
    assert cli("verify", tmp_path / "bundle", "--run", run, "--data", shapes).status == 0
    with pytest.raises(CzslError, match="Export the run with --feasible"):
        evaluate(bundles(), shapes, world="open", feasible=True)


def test_top_2_top_3_and_intervals_are_reported(cli, stored_bundle, shapes):
    result = cli("evaluate", stored_bundle, shapes, "--json").json
    assert result["auc"] < result["top2"]["auc"] < result["top3"]["auc"]
    assert result["intervals"]["auc"][0] < result["auc"] < result["intervals"]["auc"][1]


def test_per_class_counts_and_unsure_fractions_are_those_of_predict(cli, confident_bundle, shapes, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (10, 4, 4, 3), dtype=np.uint8)
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    dataset = load_dataset(shapes)
    test = dataset.split("test")
    labels = [dataset.vocabulary.name(label) for label in test.labels]
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        threshold = float(np.median([answer[0].confidence for answer in predictor.predict(test.paths)]))
        answers = predictor.predict(test.paths, min_confidence=threshold)
        noise_answers = predictor.predict(noise, min_confidence=threshold)
    flags = ("--min-confidence", threshold, "--irrelevant", tmp_path)
    result = cli("evaluate", confident_bundle, shapes, *flags, "--json").json

    for kind, key in enumerate(("per_state", "per_object")):
        for row in result[key]:
            labelled = np.array([label[kind] == row["name"] for label in labels])
            predicted = np.array([top_pair(answer)[kind] == row["name"] for answer in answers])
            assert row["photos"] == labelled.sum()
            assert row["named"] == predicted.sum()
            assert row["right"] == (labelled & predicted).sum()
            assert row["recall"] == predicted[labelled].mean()
            assert row["precision"] == (labelled[predicted].mean() if predicted.any() else None)

    correct = [top_pair(answer) == label for answer, label in zip(answers, labels, strict=True) if not answer.unsure]
    noise_unsure = np.mean([answer.unsure for answer in noise_answers])
    assert result["abstention"] == [
        {"min_confidence": threshold, "unsure": 0.5, "accuracy": np.mean(correct), "irrelevant_unsure": noise_unsure}
    ]
    text = cli("evaluate", confident_bundle, shapes, *flags).out
    for words in ("Precision", "calibration error", "Unsure of 10 irrelevant"):
        assert words in text
