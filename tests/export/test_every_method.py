"""Each method trains, exports, builds and verifies through the one frozen form."""

import re
import shlex

import pytest

from czsl import verify
from czsl_core import CzslError
from czsl_export import export, relabel
from czsl_runtime import Predictor, build
from czsl_train import train
from tests.support.files import ROOT


@pytest.mark.parametrize(
    "settings",
    [{"method": name} for name in ("hpl", "csp", "coop", "probe", "zero-shot")]
    + [{"gavr": False, "dgp": False, "gape": False, "fusion": "probability"}],
    ids=str,
)
def test_train_export_build_and_verify(shapes, clip_config, tmp_path, settings):
    train(shapes, tmp_path / "run", clip_config.updated({**settings, "epochs": 2}))
    assert export(tmp_path / "run", tmp_path / "bundle").calibration.uncalibrated is None
    assert build(tmp_path / "bundle", "tensorrt-rtx").encoder.stat().st_size > 100_000
    result = verify(tmp_path / "bundle", run=tmp_path / "run", data=shapes, backend="onnx-cpu")
    assert result.passed
    assert result.parity.photos == 36
    word = "red" if settings.get("method") == "probe" else "wet"
    relabel(tmp_path / "bundle", tmp_path / "run", [(word, "star"), ("blue", "ring")], tmp_path / "other")
    assert verify(tmp_path / "other", run=tmp_path / "run", backend="onnx-cpu").passed


def test_zero_shot_needs_only_a_list_of_pairs(cli, clip_folder, pictures, tmp_path):
    pairs = tmp_path / "pairs.csv"
    run = tmp_path / "run"
    bundle = tmp_path / "bundle"
    pairs.write_text("state,object\nRotten,Banana\nfresh,banana\ndented,tin can\n")
    needs_photos = cli("train", pairs, "--out", run, "--backbone", clip_folder, "--method", "hgrl")
    assert "no column named image" in needs_photos.err
    assert "no photos" in cli("train", pairs, "--out", run, "--backbone", clip_folder, "--method", "zero-shot").out
    assert "pairs: there are no photos" in cli("export", run, "--out", bundle, "--world", "closed").out
    assert cli("inspect", run).status == cli("verify", bundle).status == 0
    with Predictor(bundle, "onnx-cpu") as predictor:
        predicted = {(pair.state, pair.object, pair.seen) for pair in predictor.predict(pictures[:1])[0]}
    assert predicted == {("Rotten", "Banana", False), ("fresh", "Banana", False), ("dented", "tin can", False)}


def test_the_tutorial(cli, shapes, tmp_path, monkeypatch):
    code, commands = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "own-method.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "composed.py").write_text(code)
    (tmp_path / "labels.csv").write_text(shapes.read_text().replace("pictures/", f"{shapes.parent}/pictures/"))
    for command in commands.splitlines():
        result = cli(*shlex.split(command)[1:])
        assert result.status == 0, result.err
        (tmp_path / "composed.py").unlink(missing_ok=True)  # the run has its own copy
    assert cli("evaluate", "bundle", "labels.csv", "--json").json["best_unseen"] > 0.4


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1\nundefined", "mine.py, line 2: NameError"),
        ("class Mine(", "SyntaxError"),
        ("class Mine: pass", "no class Mine that derives"),
        ("from czsl_train.methods import Method\nclass Mine(Method): pass", "must define losses, queries"),
    ],
)
def test_a_faulty_method_file_is_explained(cli, shapes, tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    result = cli("train", shapes, "--out", tmp_path / "run", "--method", f"{tmp_path}/mine.py:Mine")
    assert result.status == 2
    assert message in result.err


def test_a_run_is_not_resumed_with_edited_code(shapes, config, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("from czsl_train.methods.probe import Probe as Mine")
    train(shapes, tmp_path / "run", config.updated({"method": f"{file}:Mine", "epochs": 1}))
    file.write_text("from czsl_train.methods.csp import CSP as Mine")
    with pytest.raises(CzslError, match="started with other code"):
        train(shapes, tmp_path / "run", resume=True)
