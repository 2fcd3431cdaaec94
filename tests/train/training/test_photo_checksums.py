import os
import shutil
import sys
from collections import Counter

import pytest

from czsl_core.data import load_dataset
from czsl_core.images import checksum
from czsl_train import distill, train
from czsl_train.run import Run


@pytest.fixture
def hashed(monkeypatch):
    """Count the calls of `sha256` on each photo, in every module that has imported it."""
    original = checksum.sha256
    counts = Counter()

    def sha256(*paths):
        counts.update(path for path in paths if path.suffix == ".jpg")
        return original(*paths)

    for name, module in list(sys.modules.items()):
        if name.startswith("czsl_") and vars(module).get("sha256") is original:
            monkeypatch.setattr(module, "sha256", sha256)
    return counts


@pytest.fixture
def labels(shapes, tmp_path):
    """The CSV of a copy of the shapes, which a test may change."""
    return shutil.copytree(shapes.parent, tmp_path / "data") / shapes.name


def train_and_val_photos(data):
    dataset = load_dataset(data)
    return [*dataset.split("train").paths, *dataset.split("val").paths]


def test_training_hashes_each_photo_once(shapes, config, tmp_path, hashed):
    train(shapes, tmp_path / "run", config.updated({"epochs": 1}))
    assert hashed == Counter(train_and_val_photos(shapes))


def test_training_that_first_splits_its_data_hashes_each_photo_once(labels, config, tmp_path, hashed):
    rows = [row.rpartition(",")[0] for row in labels.read_text().splitlines()]  # without the split column
    labels.write_text("\n".join(rows))
    train(labels, tmp_path / "run", config.updated({"epochs": 1}))
    assert hashed == Counter(labels.parent.glob("pictures/*.jpg"))


def test_distilling_hashes_each_photo_once(runs, shapes, tmp_path, hashed):
    teacher = runs("resnet")
    hashed.clear()
    distill(teacher, shapes, tmp_path / "student", {"image_size": 32, "epochs": 1})
    assert hashed == Counter(train_and_val_photos(shapes))


def test_a_photo_that_changes_between_two_trainings_is_hashed_again(labels, config, tmp_path):
    config = config.updated({"epochs": 1})
    photo, *_, other = load_dataset(labels).split("train").paths
    # Both versions have the same size and modification time. Decoders ignore what follows a JPEG's end.
    size = max(photo.stat().st_size, other.stat().st_size) + 1
    versions = {"before": photo.read_bytes(), "after": other.read_bytes()}
    for name, content in versions.items():
        photo.write_bytes(content.ljust(size, b"\0"))
        os.utime(photo, (1e9, 1e9))
        train(labels, tmp_path / name, config)

    before = Run.open(tmp_path / "before")
    after = Run.open(tmp_path / "after")
    assert before.task().training_photos[0] != after.task().training_photos[0]
    assert before.weights_checksum != after.weights_checksum  # so the feature cache did not serve the old photo
