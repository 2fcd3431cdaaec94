"""Two CPU processes under the real launchers."""

import dataclasses
import json
import socket
import subprocess
import sys

import numpy as np
import pytest

from czsl_train import train
from czsl_train.run import Run

# The command itself, made to leave each process's last weights where the test can compare them.
SPY = """
import os, numpy, signal
from czsl_train.training.trainer import Trainer
validate = Trainer.validate
def spy(self):
    numpy.savez(f"weights-{os.environ['RANK']}", **self._model.weights())
    return validate(self)
Trainer.validate = spy
step = Trainer._step
def stopping_step(self):
    step(self)
    if os.environ["RANK"] == os.environ.get("STOPPED_RANK"):
        signal.raise_signal(signal.SIGTERM)
Trainer._step = stopping_step
import czsl_cli.__main__
"""
LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    # With no GPU, --multi_gpu starts the processes all the same, and --cpu would need MPI.
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}",
}


def launch(launcher, folder, config, *arguments):
    settings = []
    for name, value in dataclasses.asdict(config).items():
        if value is not None and not isinstance(value, dict):
            settings.append(f"--set={name}={json.dumps(value)}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, free_port = server.getsockname()
    start = LAUNCHERS[launcher].format(port=free_port).split()
    (folder / "spy.py").write_text(SPY)
    command = [sys.executable, "-m", *start, "spy.py", *arguments, "--json", *settings]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


def test_reproduce_trains_several_runs_under_one_launch(shapes, config, tmp_path):
    result = launch("torchrun", tmp_path, config, "reproduce", shapes, "--out", "runs", "--method", "csp")
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(result.stdout)["rows"]
    assert row["name"] == "csp"
    assert row["seeds"] == 3


def test_a_signal_to_one_process_saves_the_step_of_all(shapes, config, tmp_path, monkeypatch):
    config = config.updated({"batch_size": 16, "epochs": 1})
    monkeypatch.setenv("STOPPED_RANK", "1")
    result = launch("torchrun", tmp_path, config, "train", shapes, "--out", "run")
    assert "Stopped in epoch 1" in result.stderr
    assert Run.to_resume(tmp_path / "run").resume_state()["steps"] == 1


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_processes_end_with_identical_weights_and_write_one_run(shapes, config, tmp_path, launcher):
    # 72 photos make five batches, so one process has nothing to do in each epoch's last step.
    config = config.updated({"batch_size": 16, "epochs": 2})
    result = launch(launcher, tmp_path, config, "train", shapes, "--out", "run")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["run"] == "run"
    assert result.stderr.count("Epoch 2/2") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "spy.py", "weights-0.npz", "weights-1.npz"]
    first = np.load(tmp_path / "weights-0.npz")
    second = np.load(tmp_path / "weights-1.npz")
    assert all(np.array_equal(first[name], second[name]) for name in first.files)

    train(shapes, tmp_path / "alone", config.updated({"accumulate": 2}))
    together = Run.open(tmp_path / "run").record.history
    alone = Run.open(tmp_path / "alone").record.history
    for epoch, expected in zip(together, alone, strict=True):
        assert epoch.losses == pytest.approx(expected.losses, rel=2e-3)
