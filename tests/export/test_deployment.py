"""The pairs that can exist, and rejection, from the command line to `predict`."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

from czsl import evaluate, verify
from czsl_core import CzslError
from czsl_export import export, export_standalone, relabel
from czsl_runtime import Predictor
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_train import train


def noise(folder, seed):
    folder.mkdir()
    for number, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (10, 64, 64, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def median_confidence(predictor, images):
    return np.median([answer[0].confidence for answer in predictor.predict(images)])


def write_pairs(path, pairs):
    path.write_text("\n".join(["state,object", *map(",".join, pairs)]))
    return path


@pytest.fixture(scope="module")
def made(shapes, config, tmp_path_factory):
    """A run and its bundle. The data has no red star or blue star, and the list allows the first."""
    folder = tmp_path_factory.mktemp("deployment")
    rows = [row for row in shapes.read_text().splitlines() if "red_star" not in row and "blue_star" not in row]
    data = shapes.with_name("no-stars.csv")
    data.write_text("\n".join(rows))
    pairs = sorted({("red", "star"), *(tuple(row.split(",")[1:3]) for row in rows[1:])})
    arguments = {"pairs": write_pairs(folder / "pairs.csv", pairs), "background": noise(folder / "noise", 0)}
    train(data, folder / "run", dataclasses.replace(config, fusion="log"), **arguments)
    export(folder / "run", folder / "bundle")
    return folder, data, pairs


def test_a_run_passes_its_pairs_on_and_export_may_be_given_others(made, tmp_path):
    folder, data, pairs = made
    assert Bundle.open(folder / "bundle").scorer.dropped() == [("blue", "star")]
    assert evaluate(folder / "run", data).deployed_candidates == 35
    assert verify(folder / "bundle", run=folder / "run", data=data, backend="onnx-cpu").passed

    fewer = write_pairs(tmp_path / "fewer.csv", [pair for pair in pairs if pair != ("red", "star")])
    export(folder / "run", tmp_path / "bundle", pairs=fewer)
    assert evaluate(tmp_path / "bundle", data, world="open").dropped == [("blue", "star"), ("red", "star")]


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda pairs: pairs[1:], "lacks pairs that the data has: blue "), (lambda pairs: [("pink", "star")], "pink")],
)
def test_a_list_that_contradicts_the_data_is_refused(made, tmp_path, change, message):
    folder, _, pairs = made
    with pytest.raises(CzslError, match=message):
        export(folder / "run", tmp_path / "bundle", pairs=write_pairs(tmp_path / "pairs.csv", change(pairs)))


def test_the_background_is_rejected_by_every_form_of_the_model(made, pictures, tmp_path):
    folder, data, pairs = made
    others = sorted(noise(tmp_path / "others", 1).iterdir())
    relabel(folder / "bundle", folder / "run", pairs[:20], tmp_path / "relabelled")
    for bundle in (folder / "bundle", tmp_path / "relabelled"):
        with Predictor(bundle, "onnx-cpu") as predictor:
            assert median_confidence(predictor, others) < 0.005
            assert median_confidence(predictor, pictures) > 0.05
    (row,) = evaluate(folder / "run", data, irrelevant=tmp_path / "others", min_confidences=[0.03]).abstention
    assert row.irrelevant_unsure > 0.8 > 0.2 > row.unsure

    export_standalone(folder / "bundle", tmp_path / "model.onnx")
    pixels = np.stack([Image.open(path) for path in others])
    (confidences,) = cpu_session(tmp_path / "model.onnx").run(["confidences"], {"pixels": pixels})
    assert np.median(confidences[:, 0]) < 0.005


def test_export_says_what_a_bundle_rejects(cli, runs, bundles, tmp_path):
    result = cli("export", runs("resnet"), "--out", tmp_path / "a", "--recall", "red=0.5", "--unseen-share", 0.1)
    assert "images unlike its photos" in result.out
    assert "false alarms" in result.out
    assert Bundle.open(bundles("clip")).scorer.rejection.poor_fit is not None
    assert "No photos were found" in cli("export", runs("resnet"), "--out", tmp_path / "b", "--background", "x").err


def test_background_photos_do_not_turn_on_poor_fit(made):
    rejection = Bundle.open(made[0] / "bundle").scorer.rejection
    assert (rejection.poor_fit, rejection.background.photos > 0) == (None, True)
