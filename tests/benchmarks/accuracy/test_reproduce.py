import dataclasses
import json
import shutil

import pytest
import torch

from czsl import check, evaluate, reproduce
from czsl_benchmarks.accuracy import reproduce as reproduction
from czsl_benchmarks.accuracy.reproduction_table import within_noise
from czsl_core import CzslError
from czsl_core.data import load_dataset, public_benchmarks
from czsl_core.data.benchmark_reader import PAIR_LISTS, read_pair_list
from czsl_core.images.checksum import photo_checksum
from czsl_train.run import Run
from czsl_train.training.trainer import Trainer


def test_a_table_resumes_where_it_stopped(shapes, config, tmp_path, monkeypatch):
    configs = [config.updated({"method": method, "epochs": 2}) for method in ("hgrl", "probe")]
    original = Trainer.train_epoch
    epochs = []

    def train_epoch(self, epoch, stop):
        epochs.append(epoch)
        if len(epochs) == 4:
            raise KeyboardInterrupt
        return original(self, epoch, stop)

    monkeypatch.setattr(Trainer, "train_epoch", train_epoch)
    with pytest.raises(KeyboardInterrupt):
        reproduce(shapes, tmp_path, configs, seeds=2, ablate=["hgrl"])
    table = reproduce(shapes, tmp_path, configs, seeds=2, ablate=["hgrl"])
    assert len(epochs) == 2 * (2 + 4 + 2) + 1
    assert [(row.name, row.seeds, row.compared_with) for row in table.rows] == [
        ("hgrl", 2, None),
        ("hgrl-no-gavr", 1, "hgrl"),
        ("hgrl-no-word-graph", 1, "hgrl"),
        ("hgrl-no-dgp", 1, "hgrl"),
        ("hgrl-no-gape", 1, "hgrl"),
        ("probe", 2, "hgrl"),
    ]
    aucs = [evaluate(tmp_path / f"probe-seed{seed}", shapes, world="open").metrics.auc for seed in (0, 1)]
    summary = table.rows[-1].figures["open"]["auc"]
    assert summary.mean == pytest.approx(sum(aucs) / 2)
    assert summary.deviation == pytest.approx(abs(aucs[0] - aucs[1]) / 2**0.5)
    monkeypatch.setattr(reproduction, "_test_metrics", None)  # a finished table is not tested again
    assert reproduce(shapes, tmp_path, configs, seeds=2, ablate=["hgrl"]) == table
    with pytest.raises(CzslError, match="started with dropout"):
        reproduce(shapes, tmp_path, [configs[0].updated({"dropout": 0.1})])


def test_ablations_start_from_all_parts_even_if_the_settings_leave_some_out(shapes, config, tmp_path):
    table = reproduce(shapes, tmp_path, [config.updated({"gavr": False, "epochs": 1})], seeds=1, ablate=["hgrl"])
    references = {row.name: row.compared_with for row in table.rows}
    assert (references["hgrl-all-parts"], references["hgrl-no-dgp"]) == ("hgrl", "hgrl-all-parts")
    routed = {name for name in references if Run.open(tmp_path / f"{name}-seed0").record.config.gavr}
    assert routed == references.keys() - {"hgrl", "hgrl-no-gavr"}


def test_a_public_benchmark_gets_its_published_row(cli, shapes, clip_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(reproduction, "identify", lambda _: "ut-zappos")
    monkeypatch.setitem(public_benchmarks.COUNTS, "ut-zappos", check(shapes).counts)
    flags = ["--preset", "ut-zappos", "--backbone", clip_folder, "--set", "image_size=32", "--epochs", 1, "--seeds", 1]
    result = cli("reproduce", shapes, "--out", tmp_path, "--method", "hpl", "--ablate", "hpl", *flags)
    published = [line.split()[-4:] for line in result.out.splitlines() if line.startswith("hpl ")]
    assert published[:2] == [["63.0", "68.8", "48.2", "35.0"], ["63.4", "48.1", "40.2", "24.6"]]
    config = Run.open(tmp_path / "hpl-no-pair-prompt-seed0").record.config
    assert config.batch_size == 128
    assert config.weight_decay == 1e-5
    assert config.epochs == 1
    assert config.prompts == ("state", "object")


def test_each_result_is_kept_as_it_comes(shapes, config, tmp_path, monkeypatch):
    configs = [config.updated({"method": method, "epochs": 1}) for method in ("csp", "probe")]
    original = reproduction._train_and_test

    def stop_at_the_last(dataset, folder, *arguments):
        if folder.name == "probe-seed1":
            raise KeyboardInterrupt
        return original(dataset, folder, *arguments)

    monkeypatch.setattr(reproduction, "_train_and_test", stop_at_the_last)
    with pytest.raises(KeyboardInterrupt):
        reproduce(shapes, tmp_path, configs, seeds=2)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(row["name"], row["seeds"]) for row in rows] == [("csp", 2), ("probe", 1)]
    assert rows[1]["figures"]["closed"]["auc"]["mean"] == evaluate(tmp_path / "probe-seed0", shapes).metrics.auc


def test_only_the_photos_that_a_method_needs_are_encoded(cli, shapes, clip_folder, tmp_path, empty_cache):
    def cached(split):
        names = {path.name for path in empty_cache.glob("tokens/*/*")}
        return sum(photo_checksum(path) in names for path in load_dataset(shapes).split(split).paths)

    command = ["reproduce", shapes, "--out", tmp_path / "runs", "--backbone", clip_folder, "--method", "zero-shot"]
    command += ["--epochs", 1, "--seeds", 1, "--photos-per-pair", 2, "--json"]
    (alone,) = cli(*command).json["rows"]
    assert [cached(split) for split in ("train", "val", "test")] == [0, 0, 36]
    assert list(alone["figures"]) == ["closed", "open"]

    zero_shot, probe = cli(*command, "--method", "probe").json["rows"]
    assert [cached(split) for split in ("train", "val", "test")] == [2 * 24, 36, 36]
    assert probe["runs"][0]["photos"] == 2 * 24
    assert zero_shot["figures"]["open"] == alone["figures"]["open"]
    assert list(zero_shot["figures"]) == ["closed", "open", "feasible"]


def test_a_higher_cap_includes_the_photos_of_a_lower_one(shapes):
    dataset = load_dataset(shapes)
    one, two, every = (dataset.capped(cap).splits["train"] for cap in (1, 2, 99))
    assert sorted(one.labels.tolist()) == dataset.splits["train"].pairs.tolist()
    assert set(one.paths) < set(two.paths)
    assert every.paths == dataset.splits["train"].paths


def test_a_preset_takes_other_word_vectors_and_the_table_says_so(cli, shapes, clip_folder, tmp_path):
    flags = ["--preset", "ut-zappos", "--backbone", clip_folder, "--set", "image_size=32", "--epochs", 1, "--seeds", 1]
    methods = ["--method", "hgrl", "--method", "probe"]
    result = cli("reproduce", shapes, "--out", tmp_path, *methods, "--word-vectors", "text-tower", *flags)
    changes = result.out.partition("Changed from the preset ut-zappos:")[2].strip().split("\n  ")
    expected = [f"backbone = {clip_folder}", "epochs = 1", "image_size = 32", "word_vectors = text-tower, for hgrl"]
    assert sorted(changes) == expected


def test_within_noise():
    assert within_noise([0.41], [0.39, 0.40, 0.41])
    assert not within_noise([0.43], [0.39, 0.40, 0.41])
    assert within_noise([0.1], [0.9]) is None


@pytest.mark.parametrize("name", ["ut-zappos", "mit-states"])
def test_check_compares_the_real_pair_lists_with_the_published_counts(cli, shared_data, tmp_path, name):
    shutil.copytree(shared_data / "splits" / name / PAIR_LISTS, tmp_path / PAIR_LISTS)
    rows = []
    for split in ("train", "val", "test"):
        state, obj = read_pair_list(tmp_path / PAIR_LISTS / f"{split}_pairs.txt")[0]
        photos = public_benchmarks.COUNTS[name][f"{split} photos"]
        if split == "val":
            photos -= 1
        rows += [{"image": f"{split}{i}.jpg", "attr": state, "obj": obj, "set": split} for i in range(photos)]
    torch.save(rows, tmp_path / f"metadata_{PAIR_LISTS}.t7")
    result = cli("check", tmp_path, "--json")
    assert result.status == 1
    assert result.json["benchmark"] == name
    (difference,) = (fault["message"] for fault in result.json["faults"] if fault["kind"] == "not as published")
    assert f"val photos, and {name} as published has" in difference


def test_check_counts_a_set_of_ones_own(cli, shapes):
    result = cli("check", shapes)
    assert result.status == 0
    assert result.out.splitlines()[-1] == "No faults were found."
    assert list(check(shapes).counts.values()) == [6, 6, 24, 72, 24, 6, 36, 24, 6, 36]
    assert public_benchmarks.identify(dataclasses.replace(load_dataset(shapes), source=shapes.parent)) is None
