"""Runs of earlier formats, which every later release must open. Their backbones have a Hugging Face cache here."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import huggingface_hub
import numpy as np
import pytest

from czsl_core import CzslError
from czsl_core.options import Deployment
from czsl_export import export
from czsl_export.inference.deployment import deployed_scorer
from czsl_runtime.bundle import Bundle
from czsl_runtime.session import Session
from czsl_train import TrainConfig, distill, train
from czsl_train.model import Model
from czsl_train.run import Run
from tests.support.files import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def moved_run(tmp_path, monkeypatch):
    """A copy of the run, with the network turned off."""

    def refuse(*_):
        raise OSError("The network is off")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(FIXTURES / "towers"))
    return shutil.copytree(FIXTURES / "run-format-1", tmp_path / "moved")


def test_it_gives_the_queries_that_it_stored(moved_run):
    run = Run.open(moved_run)
    validation = run.validation()
    queries = Model.load(run).encode(validation.pixels)
    # From each kept photo to each stored query. One of those is its own, and the others are far.
    distances = np.abs(queries[:, None] - validation.queries).max(axis=(2, 3))
    assert len(distances) == 4
    assert distances.min(axis=1).max() < 0.1
    assert np.median(distances) > 0.1


def test_offline_and_moved_it_resumes_and_exports(moved_run, shapes, tmp_path):
    before = Run.open(moved_run).record
    train(shapes, moved_run, resume=True)
    after = Run.open(moved_run).record
    assert not before.finished
    assert after.finished
    assert after.history[:2] == before.history
    assert export(moved_run, tmp_path / "bundle").parity.top1_agreement == 1


def test_offline_a_missing_backbone_is_named(moved_run, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    for job in (lambda: train(shapes, moved_run, resume=True), lambda: export(moved_run, tmp_path / "bundle")):
        start = time.monotonic()
        with pytest.raises(CzslError, match=r"czsl-tests/resnet could not be downloaded.*This run needs it"):
            job()
        assert time.monotonic() - start < 10


def test_a_hub_that_never_answers_is_given_up_on(tmp_path):
    code = "from czsl_train.backbones import hub; hub._ANSWER_SECONDS = 0.5; hub.fetch('czsl-tests/resnet', ())"
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as silent:
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        environment = {**os.environ, **endpoint, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, env=environment, timeout=120
        )
    assert "czsl-tests/resnet could not be downloaded" in done.stderr
    assert "timed out" in done.stderr


def test_a_run_without_the_later_settings_keeps_the_behaviour_that_it_had(moved_run):
    config = Run.open(moved_run).record.config
    assert config.text_tuning == "soft"
    assert config.zero_shot_start is False
    assert config.tidy_labels is False
    assert config.word_dropout == 0
    assert config.min_epoch_steps == 0
    assert config.token_grid is None
    assert config.reject_poor_fit is False


def test_a_run_of_format_2_is_calibrated_as_its_bundle_was(moved_run):
    run = Run.open(FIXTURES / "run-format-2")
    _, calibration = deployed_scorer(run, Model.load(run), Deployment())
    stored = Bundle.open(FIXTURES / "bundle-format-2").manifest.calibration
    assert vars(calibration.validation) == pytest.approx(vars(stored.validation), abs=1e-4)
    assert vars(calibration.confidence) == pytest.approx(vars(stored.confidence), abs=1e-4)
    assert calibration.rejection is None


def test_a_run_of_format_3_answers_as_its_bundle_does(moved_run):
    run = Run.open(FIXTURES / "run-format-3")
    config = run.record.config
    assert (config.feature_precision, config.space_before_words, config.patience) == ("fp32", False, None)
    assert len(run.folds().is_held_out) == 3
    assert len(run.task().background) == 4

    bundle = Bundle.open(FIXTURES / "bundle-format-3")
    model = Model.load(run)
    pixels = run.validation().pixels
    scores = model.build_scorer(bundle.scorer.pairs).scores(model.encode(pixels))
    queries = Session.of(bundle, "onnx-cpu").infer_all(list(pixels)).queries
    np.testing.assert_allclose(scores, bundle.scorer.scores(queries), atol=1e-3)


def test_it_resumes_with_the_config_that_started_it(moved_run, shapes):
    """That config leaves the later settings unset."""
    stored = json.loads((moved_run / "run.json").read_text())["config"]
    train(shapes, moved_run, TrainConfig().updated(stored), resume=True)
    assert Run.open(moved_run).record.config.tidy_labels is False


def test_a_self_distilled_run_gives_the_queries_that_it_stored_and_resumes(moved_run, shapes, tmp_path):
    folder = shutil.copytree(FIXTURES / "run-format-3-self-distilled", tmp_path / "student")
    run = Run.open(folder)
    validation = run.validation()
    distances = np.abs(Model.load(run).encode(validation.pixels)[:, None] - validation.queries).max(axis=(2, 3))
    assert distances.min(axis=1).max() < 1e-3 < np.median(distances)

    last = distill(FIXTURES / "run-format-3-siglip", shapes, folder, resume=True)
    # As the code that wrote it went on.
    assert (last.epoch, last.losses) == (2, pytest.approx({"scores": 0.113574, "queries": 2.381169}, rel=1e-3))


def test_a_run_that_stopped_after_one_fold_keeps_that_fold(moved_run, shapes, tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "run-format-3-unfinished-folds", tmp_path / "folds")
    with caplog.at_level("INFO", "czsl"):
        train(shapes, folder, resume=True)
    assert ("Fold 1/3" in caplog.text, "Fold 2/3" in caplog.text) == (False, True)
    assert Run.open(folder).calibration_photos().is_out_of_fold
