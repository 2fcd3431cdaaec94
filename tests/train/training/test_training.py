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


def assert_same_weights(first_run, second_run):
    first = Run.open(first_run).weights()
    second = Run.open(second_run).weights()
    assert first.keys() == second.keys()
    for name in first:
        assert np.array_equal(first[name], second[name])


def losses_by_epoch(run):
    return [epoch.losses for epoch in Run.open(run).record.history]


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
    original = Trainer.validate
    merits = iter([0.1, 0.5, 0.2])
    queries = []

    def validate(self):
        found, metrics = original(self)
        queries.append(found)
        return found, dataclasses.replace(metrics, exact_auc=next(merits))

    monkeypatch.setattr(Trainer, "validate", validate)
    assert train(shapes, tmp_path / "run", config).epoch == 2
    run = Run.open(tmp_path / "run")
    assert np.array_equal(run.validation().queries, queries[1])
    val = load_dataset(shapes).split("val")
    pixels = np.stack([run.record.framing.load(path) for path in val.paths])
    recomputed = Model.load(run).encode(pixels)
    errors = [np.median(np.abs(recomputed - found)) for found in queries]
    assert errors[1] < 0.01 < min(errors[0], errors[2])


def test_training_stops_when_validation_has_stalled(shapes, config, tmp_path, monkeypatch):
    original = Trainer.validate
    merits = iter([0.1, 0.05, 0.5, 0.2, 0.5])

    def validate(self):
        queries, metrics = original(self)
        return queries, dataclasses.replace(metrics, exact_auc=next(merits))

    monkeypatch.setattr(Trainer, "validate", validate)
    assert train(shapes, tmp_path / "run", config.updated({"epochs": 9, "patience": 2})).epoch == 3
    assert train(shapes, tmp_path / "run", resume=True).epoch == 3
    assert len(Run.open(tmp_path / "run").record.history) == 5
    assert not (tmp_path / "run" / "resume.safetensors").exists()


def test_folds_rule_out_a_cap_on_photos(shapes, config, tmp_path):
    with pytest.raises(CzslError, match="rules out photos_per_pair"):
        train(shapes, tmp_path / "run", config.updated({"folds": 2, "photos_per_pair": 1}))


def test_resuming_reaches_the_weights_of_an_unbroken_run(shapes, config, runs, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_in_epoch(patch, 2)
        train(shapes, tmp_path / "run", config)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(CzslError, match="started with seed = 0, not 5"):
        train(shapes, moved, dataclasses.replace(config, seed=5), resume=True)
    train(shapes, moved, resume=True)
    assert_same_weights(moved, runs("resnet"))
    assert losses_by_epoch(moved) == losses_by_epoch(runs("resnet"))


@pytest.mark.parametrize(("min_epoch_steps", "passes"), [(0, 1), (8, 4), (10, 5), (11, 5), (40, 5)])
def test_an_epoch_makes_at_most_five_passes(shapes, config, tmp_path, monkeypatch, min_epoch_steps, passes):
    original = Trainer._backward
    trained_rows = []

    def backward(self, features, rows, *args):
        trained_rows.extend(rows)
        return original(self, features, rows, *args)

    monkeypatch.setattr(Trainer, "_backward", backward)
    # The 72 training photos make two steps in each pass.
    train(shapes, tmp_path / "run", config.updated({"epochs": 1, "batch_size": 50, "min_epoch_steps": min_epoch_steps}))
    assert np.bincount(trained_rows).tolist() == [passes] * 72


def test_a_nan_loss_stops_and_leaves_no_run(shapes, config, tmp_path, monkeypatch):
    monkeypatch.setattr(HGRL, "losses", lambda *_: {"base": torch.tensor(np.nan)})
    with pytest.raises(CzslError, match="base loss became nan"):
        train(shapes, tmp_path / "run", config)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("backbone", ["resnet", "clip"])
def test_the_losses_work_under_mixed_precision(shapes, config, clip_config, runs, tmp_path, monkeypatch, backbone):
    """bf16 autocast on the CPU has the same dtype mismatches as on a GPU."""
    expected = losses_by_epoch(runs(backbone))[0]
    monkeypatch.setattr(trainer, "mixed_precision", lambda device: torch.autocast("cpu", torch.bfloat16))
    train(shapes, tmp_path / "run", config if backbone == "resnet" else clip_config)
    losses = losses_by_epoch(tmp_path / "run")[0]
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
    large = Run.open(tmp_path / "large").weights()["method.states"]
    small = Run.open(tmp_path / "small").weights()["method.states"]
    assert np.median(np.abs(large - small)) < 1e-6
    assert np.median(np.abs(large)) > 1e-3


def test_running_out_of_gpu_memory_names_the_settings(shapes, config, tmp_path, monkeypatch):
    def losses(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(HGRL, "losses", losses)
    with pytest.raises(CzslError, match=r"ran out of memory.*text_chunk"):
        train(shapes, tmp_path / "run", config)


def test_narrow_layers_are_scaled_up(shapes, config, runs, tmp_path):
    train(shapes, tmp_path / "run", config.updated({"depth_balance": 0, "epochs": 1}))
    balanced = Run.open(runs("resnet")).weights()["token_standardiser.scale"]
    plain = Run.open(tmp_path / "run").weights()["token_standardiser.scale"]
    # The tiny ResNet's stages are 8, 8, 16 and 16 wide, and the mean square stays 1.
    assert np.allclose(balanced / plain, np.repeat([2, 1], [16, 32]) / 2**0.5)
