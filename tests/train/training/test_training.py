import dataclasses

import numpy as np
import pytest
import torch

from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_train import TrainConfig, train
from czsl_train.methods.hgrl import HGRL
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training import trainer
from czsl_train.training.trainer import Trainer


def same_weights(first, second):
    first, second = Run.open(first).weights(), Run.open(second).weights()
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def stop_in_epoch(patch, number):
    original = Trainer.train_epoch

    def train_epoch(self, epoch, stop):
        if epoch == number:
            raise KeyboardInterrupt
        return original(self, epoch, stop)

    patch.setattr(Trainer, "train_epoch", train_epoch)


def test_training_learns_unseen_pairs(shapes, config, tmp_path):
    best = train(shapes, tmp_path / "run", dataclasses.replace(config, epochs=20))
    history = Run.open(tmp_path / "run").record.history
    assert sum(history[-1].losses.values()) < 0.6 * sum(history[0].losses.values())
    assert best.best_hm > 0.12  # chance is 1 in 30


def test_the_best_epoch_is_kept_with_its_own_queries(shapes, config, tmp_path, monkeypatch):
    original, merits = Trainer.validate, iter([0.1, 0.5, 0.2])
    queries = []

    def validate(self, tune):
        found, metrics = original(self, tune)
        queries.append(found)
        return found, dataclasses.replace(metrics, exact_auc=next(merits))

    monkeypatch.setattr(Trainer, "validate", validate)
    assert train(shapes, tmp_path / "run", config).epoch == 2
    run = Run.open(tmp_path / "run")
    assert np.array_equal(run.validation().queries, queries[1])
    pixels = np.stack([run.record.framing.load(path) for path in load_dataset(shapes).split("val").paths])
    errors = [np.median(np.abs(Model.load(run).encode(pixels) - found)) for found in queries]
    assert errors[1] < 0.01 < min(errors[0], errors[2])


def test_resuming_reaches_the_weights_of_an_unbroken_run(shapes, config, runs, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_in_epoch(patch, 2)
        train(shapes, tmp_path / "run", config)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(CzslError, match="started with seed = 0, not 5"):
        train(shapes, moved, dataclasses.replace(config, seed=5), resume=True)
    train(shapes, moved, resume=True)
    assert same_weights(moved, runs("resnet"))
    histories = [[epoch.losses for epoch in Run.open(run).record.history] for run in (moved, runs("resnet"))]
    assert histories[0] == histories[1]


def test_a_nan_loss_stops_and_leaves_no_run(shapes, config, tmp_path, monkeypatch):
    monkeypatch.setattr(HGRL, "losses", lambda *_: {"base": torch.tensor(np.nan)})
    with pytest.raises(CzslError, match="base loss became nan"):
        train(shapes, tmp_path / "run", config)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("tower", ["resnet", "clip"])
def test_the_losses_work_under_mixed_precision(shapes, config, clip_config, runs, tmp_path, monkeypatch, tower):
    """bf16 autocast on the CPU meets the same clashes of types as on a GPU."""
    expected = Run.open(runs(tower)).record.history[0].losses
    monkeypatch.setattr(trainer, "mixed_precision", lambda device: torch.autocast("cpu", torch.bfloat16))
    train(shapes, tmp_path / "run", config if tower == "resnet" else clip_config)
    losses = Run.open(tmp_path / "run").record.history[0].losses
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.1)


def test_without_unseen_validation_pairs_accuracy_chooses(shapes, config, tmp_path, caplog):
    rows = [row for row in shapes.read_text().splitlines() if "_val_" not in row]
    rows = [row.replace(",train", ",val") if "_train_0" in row else row for row in rows]
    (shapes.parent / "seen.csv").write_text("\n".join(rows))
    best = train(shapes.parent / "seen.csv", tmp_path / "run", config)
    assert best.auc is None
    assert best.pair_accuracy == max(epoch.pair_accuracy for epoch in Run.open(tmp_path / "run").record.history)
    assert "chosen by pair accuracy" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": "3"}, "must be a whole number"),
        ({"epochs": 0}, "above 0"),
        ({"dropout": 2}, "from 0 to 1"),
        ({"fusion": "sum"}, "one of probability, log"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(CzslError, match=message):
        TrainConfig().updated(settings)


def test_accumulation_equals_a_larger_batch_where_nothing_mixes(shapes, config, tmp_path):
    config = config.updated({"method": "probe", "dropout": 0, "epochs": 1})
    train(shapes, tmp_path / "large", config.updated({"batch_size": 30}))
    train(shapes, tmp_path / "small", config.updated({"batch_size": 10, "accumulate": 3}))
    large, small = (Run.open(tmp_path / name).weights()["method.states"] for name in ("large", "small"))
    assert np.median(np.abs(large - small)) < 1e-6 < 1e-3 < np.median(np.abs(large))


def test_running_out_of_gpu_memory_names_the_settings(shapes, config, tmp_path, monkeypatch):
    def losses(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(HGRL, "losses", losses)
    with pytest.raises(CzslError, match=r"ran out of memory.*text_chunk"):
        train(shapes, tmp_path / "run", config)


def test_narrow_depths_are_emphasised(shapes, config, runs, tmp_path):
    train(shapes, tmp_path / "run", config.updated({"depth_balance": 0, "epochs": 1}))
    balanced, plain = (
        Run.open(run).weights()["token_standardiser.scale"] for run in (runs("resnet"), tmp_path / "run")
    )
    # The tiny ResNet's stages are 8, 8, 16 and 16 wide, and the mean square stays 1.
    assert np.allclose(balanced / plain, np.repeat([2, 1], [16, 32]) / 2**0.5)
