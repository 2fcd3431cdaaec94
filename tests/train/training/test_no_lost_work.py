import contextlib
import dataclasses
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from czsl_core import CzslError
from czsl_export import export
from czsl_runtime.bundle import Bundle
from czsl_train import train
from czsl_train.methods.hgrl import HGRL
from czsl_train.run import Run
from czsl_train.training.signals import Interrupted, deferred_signals
from czsl_train.training.trainer import Trainer
from tests.support.files import ROOT, contents


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A job that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def on_step(patch, number, action):
    """Call `action` after the `number`-th optimiser step. An epoch of the tiny run has three."""
    original = Trainer._step
    steps = []

    def step(self):
        original(self)
        steps.append(1)
        if len(steps) == number:
            action()

    patch.setattr(Trainer, "_step", step)
    return steps


def outcome(folder):
    run = Run.open(folder)
    return run.weights_checksum, [(epoch.losses, epoch.exact_auc) for epoch in run.record.history]


@contextlib.contextmanager
def full_disk(room):
    """No file can grow past `room` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_killed_at_any_moment_training_resumes_to_the_same_weights(shapes, config, tmp_path):
    settings = json.dumps(dataclasses.asdict(config) | {"epochs": 5})
    command = [sys.executable, ROOT / "tests/support/killing.py", shapes, tmp_path, settings]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    stops = json.loads(done.stdout)
    assert stops == sorted(stops)
    assert len(set(stops)) >= 4
    assert outcome(tmp_path / "runs" / "broken") == outcome(tmp_path / "unbroken")
    assert [path.read_text() for path in tmp_path.glob("runs/*/notes.txt")] == ["mine"]


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 1), (signal.SIGINT, 3), (signal.SIGTERM, 5)])
def test_ctrl_c_saves_the_very_step(shapes, config, runs, tmp_path, number, step):
    unbroken = outcome(runs("resnet"))
    original_handler = signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch:
        steps = on_step(patch, step, lambda: signal.raise_signal(number))
        with pytest.raises(Interrupted, match="--resume"):
            train(shapes, tmp_path / "run", config)
        assert len(steps) == step
        assert signal.getsignal(number) == original_handler
        train(shapes, tmp_path / "run", resume=True)
    assert len(steps) == 9
    assert outcome(tmp_path / "run") == unbroken


def test_a_run_stopped_in_its_first_epoch_says_so(shapes, config, tmp_path, cli, monkeypatch):
    on_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    flags = ["--backbone", config.backbone, "--set", f"text_tower={config.text_tower}", "--word-vectors", "text-tower"]
    stopped = cli("train", shapes, "--out", tmp_path / "run", "--image-size", 32, *flags)
    assert stopped.status == 130
    assert "Stopped in epoch 1, and saved" in stopped.err
    assert "Continue it with --resume" in cli("export", tmp_path / "run", "--out", tmp_path / "bundle").err


def test_ctrl_c_in_the_first_epoch_spares_the_run_that_force_would_replace(shapes, config, runs, tmp_path, monkeypatch):
    shutil.copytree(runs("resnet"), tmp_path / "run")
    before = contents(tmp_path / "run")
    on_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted, match="still holds"):
        train(shapes, tmp_path / "run", config, force=True)
    assert contents(tmp_path / "run") == before


def test_a_second_ctrl_c_does_not_wait():
    with deferred_signals() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_nan_loss_keeps_the_last_good_epoch(shapes, config, runs, tmp_path):
    def nan_losses(*_):
        return {"base": torch.tensor(torch.nan)}

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CzslError, match=r"nan in epoch 2. The run keeps"):
        on_step(patch, 4, lambda: patch.setattr(HGRL, "losses", nan_losses))
        train(shapes, tmp_path / "run", config)
    assert len(Run.open(tmp_path / "run").record.history) == 1
    train(shapes, tmp_path / "run", resume=True)
    assert outcome(tmp_path / "run") == outcome(runs("resnet"))


def test_a_full_disk_leaves_the_old_run_and_bundle_whole(shapes, config, runs, bundle_copy, tmp_path):
    train(shapes, tmp_path / "run", config.updated({"epochs": 1}))
    before = contents(tmp_path)
    source = runs("resnet")
    with full_disk(20_000), pytest.raises((CzslError, OSError), match="too large"):
        train(shapes, tmp_path / "run", config, force=True)
    with full_disk(20_000), pytest.raises((CzslError, OSError), match="too large"):
        export(source, bundle_copy, force=True)
    assert contents(tmp_path) == before
    assert Bundle.open(bundle_copy).manifest.precision == "fp32"


def test_a_place_that_cannot_take_a_run_is_refused_before_training(shapes, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CzslError, match="cannot be the current one"):
        train(shapes, ".", config)
    with pytest.raises(CzslError, match="no writable folder"):
        train(shapes, shapes / "run", config)
    with pytest.raises(CzslError, match="never replaced"):
        train(shapes, shapes.parent, config, force=True)
