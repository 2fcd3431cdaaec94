import dataclasses

import numpy as np
import pytest
from PIL import Image

from czsl_benchmarks import evaluate, open_predictor
from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_core.metrics import evaluate_scores
from czsl_export import export
from czsl_runtime import Predictor
from czsl_train import train


@pytest.mark.parametrize(("world", "candidates"), [("closed", 30), ("open", 36)])
def test_a_run_and_its_bundles_evaluate_alike(runs, bundles, shapes, world, candidates):
    results = [evaluate(model, shapes, world=world) for model in (runs("resnet"), bundles(), bundles(world=world))]
    assert [result.candidates for result in results] == [candidates] * 3
    assert results[0].metrics == results[1].metrics == results[2].metrics
    assert results[0].deployed == results[2].deployed


def test_evaluate_agrees_with_what_predict_says(stored_bundle, shapes):
    dataset = load_dataset(shapes)
    test, vocabulary, pairs = dataset.split("test"), dataset.vocabulary, dataset.vocabulary.all_pairs()
    result = evaluate(stored_bundle, shapes, world="open")
    with open_predictor(stored_bundle) as predictor:
        ranked = predictor.predict(test.paths, top_k=36)
    tables = [{(p.state, p.object): p.score - (not p.seen) * result.deployed.bias for p in top} for top in ranked]
    scores = [[table[vocabulary.name(pair)] for pair in pairs] for table in tables]
    seen, truth = vocabulary.locate(pairs, dataset.splits["train"].pairs) >= 0, vocabulary.locate(test.labels, pairs)
    assert result.metrics.auc == pytest.approx(evaluate_scores(scores, truth, pairs, seen).auc)
    right = np.array(
        [(t[0].state, t[0].object) == vocabulary.name(x) for t, x in zip(ranked, test.labels, strict=True)]
    )
    assert (result.deployed.seen, result.deployed.unseen) == (right[seen[truth]].mean(), right[~seen[truth]].mean())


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


def test_filtering_is_opt_in_lists_what_it_drops_and_exports(cli, runs, bundles, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("czsl_train.inference.feasibility._SHARES", np.array([0.5]))
    assert evaluate(bundles(), shapes, world="open").dropped == []
    of_run = evaluate(runs("resnet"), shapes, world="open", feasible=True)
    assert (len(of_run.dropped), of_run.candidates) == (6, 30)
    assert " ".join(of_run.dropped[0]) in cli("export", runs("resnet"), "--out", tmp_path / "bundle", "--feasible").out
    of_bundle = evaluate(tmp_path / "bundle", shapes, world="open")
    assert (of_bundle.metrics, of_bundle.dropped) == (of_run.metrics, of_run.dropped)
    assert cli("verify", tmp_path / "bundle", "--run", runs("resnet"), "--data", shapes).status == 0
    with pytest.raises(CzslError, match="Export the run with --feasible"):
        evaluate(bundles(), shapes, world="open", feasible=True)


def test_top_2_top_3_and_intervals_are_reported(cli, stored_bundle, shapes):
    result = cli("evaluate", stored_bundle, shapes, "--json").json
    assert result["auc"] < result["top2"]["auc"] < result["top3"]["auc"]
    assert result["intervals"]["auc"][0] < result["auc"] < result["intervals"]["auc"][1]


def test_counts_per_name_and_unsure_shares_are_those_of_predict(cli, confident_bundle, shapes, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (10, 4, 4, 3), dtype=np.uint8)
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    dataset = load_dataset(shapes)
    truth = [dataset.vocabulary.name(label) for label in dataset.split("test").labels]
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        least = float(np.median([answer[0].confidence for answer in predictor.predict(dataset.split("test").paths)]))
        answers, others = (predictor.predict(x, min_confidence=least) for x in (dataset.split("test").paths, noise))
    named, flags = [(a[0].state, a[0].object) for a in answers], ("--min-confidence", least, "--irrelevant", tmp_path)
    result = cli("evaluate", confident_bundle, shapes, *flags, "--json").json
    for kind, key in enumerate(("per_state", "per_object")):
        for row in result[key]:
            shown, said = (np.array([pair[kind] == row["name"] for pair in pairs]) for pairs in (truth, named))
            assert (row["photos"], row["named"], row["right"]) == (shown.sum(), said.sum(), (shown & said).sum())
            assert (row["recall"], row["precision"]) == (said[shown].mean(), shown[said].mean() if said.any() else None)
    sure = [ours == theirs for ours, theirs, answer in zip(named, truth, answers, strict=True) if not answer.unsure]
    unsure = np.mean([answer.unsure for answer in others])
    assert result["abstention"] == [
        {"min_confidence": least, "unsure": 0.5, "accuracy": np.mean(sure), "irrelevant_unsure": unsure}
    ]
    text = cli("evaluate", confident_bundle, shapes, *flags).out
    assert all(words in text for words in ("Precision", "calibration error", "Unsure of 10 irrelevant"))
