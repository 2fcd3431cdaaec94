import filecmp
import os
import shutil
from collections import Counter

import pytest

from czsl_core import CzslError
from czsl_core.data import load_dataset, load_for_training, split_file
from czsl_core.io import sidecar
from tests.support.datasets import GRID, assignments, touch, unsplit_csv

pytestmark = pytest.mark.usefixtures("empty_cache")


def pairs_in(dataset, name):
    return {dataset.vocabulary.name(pair) for pair in dataset.splits[name].pairs}


def test_val_and_test_get_unseen_pairs_of_their_own_and_photos_of_every_seen_one(tmp_path):
    dataset = load_for_training(unsplit_csv(tmp_path), None, 0)
    train, val, test = (pairs_in(dataset, name) for name in ("train", "val", "test"))
    assert len(train) == 8
    assert len(val - train) == 2
    assert len(test - train) == 2
    assert (val & test) - train == set()
    assert train <= val & test
    assert dataset.untrained_names() == []


def test_the_seed_decides_and_the_saved_split_outlasts_it(tmp_path):
    first = assignments(load_for_training(unsplit_csv(tmp_path / "a"), None, 0))
    same = assignments(load_for_training(unsplit_csv(tmp_path / "b"), None, 0))
    other = assignments(load_for_training(unsplit_csv(tmp_path / "c"), None, 1))
    assert first == same != other
    moved = shutil.move(tmp_path / "a", tmp_path / "moved") / "labels.csv"
    for dataset in (
        load_for_training(moved, None, 1),
        load_dataset(moved),
        load_dataset(moved.with_suffix(".czsl-split.csv")),
    ):
        assert assignments(dataset) == first


def test_new_photos_move_no_old_one_and_teach_no_held_out_pair(tmp_path):
    before = load_for_training(unsplit_csv(tmp_path), None, 0)
    after = load_for_training(unsplit_csv(tmp_path, [*GRID, ("green", "hat")], each=8), None, 0)
    assert assignments(before).items() < assignments(after).items()
    assert pairs_in(after, "train") == {*pairs_in(before, "train"), ("green", "hat")}
    assert assignments(load_dataset(tmp_path / "labels.czsl-split.csv")) == assignments(after)


def test_new_photos_and_new_words_get_their_share_of_validation_and_test(tmp_path):
    before = assignments(load_for_training(unsplit_csv(tmp_path, each=20), None, 0))
    after = assignments(load_for_training(unsplit_csv(tmp_path, [*GRID, ("green", "cap")], each=40), None, 0))
    of_new_pair = Counter(split for state, _, split in after.values() if state == "green")
    assert of_new_pair == {"train": 28, "val": 6, "test": 6}

    seen_pair = next(row[:2] for row in before.values() if row[2] == "train")
    of_seen_pair = Counter(row[2] for name, row in after.items() if name not in before and row[:2] == seen_pair)
    assert of_seen_pair == {"train": 14, "val": 3, "test": 3}


def test_a_folder_with_train_and_test_gives_up_only_training_photos(tmp_path):
    names = [f"{split}/{s}__{o}/{split}{s}{o}{n}.jpg" for split in ("train", "test") for s, o in GRID for n in range(4)]
    found = assignments(load_for_training(touch(tmp_path / "data", *names), None, 0))
    assert {(name[:4], split) for name, (*_, split) in found.items()} == {
        ("trai", "train"),
        ("trai", "val"),
        ("test", "test"),
    }
    assert assignments(load_dataset(tmp_path / "data")) == found


def test_holding_out_photos_trains_on_every_pair_and_is_remembered(tmp_path):
    data = unsplit_csv(tmp_path)
    dataset = load_for_training(data, "photos", 0)
    assert pairs_in(dataset, "train") == pairs_in(dataset, "val") == pairs_in(dataset, "test") == set(GRID)
    assert assignments(load_for_training(data, None, 0)) == assignments(dataset)
    with pytest.raises(CzslError, match=r"split .* --holdout pairs --force"):
        load_for_training(data, "pairs", 0)


@pytest.mark.parametrize(
    ("pairs", "group"),
    [(GRID[:2], None), (GRID[:4], None), ([GRID[0], GRID[5]], None), (GRID, lambda number: f"day {number % 6}")],
    ids=["two pairs", "one state", "nothing shared", "every day has every pair"],
)
def test_too_few_pairs_are_pointed_to_holding_out_photos(tmp_path, pairs, group):
    data = unsplit_csv(tmp_path, pairs, group=group)
    with pytest.raises(CzslError, match="Give --holdout photos"):
        load_for_training(data, None, 0)
    assert all(split.paths for split in load_for_training(data, "photos", 0).splits.values())


def test_one_photo_is_explained(tmp_path):
    with pytest.raises(CzslError, match="at least two different photos"):
        load_for_training(unsplit_csv(tmp_path, GRID[:1], each=1), "photos", 0)


def test_copies_of_a_photo_stay_together(tmp_path):
    data = unsplit_csv(tmp_path)
    for path in tmp_path.glob("*-[345].jpg"):
        path.write_text(f"{path.name[:-6]}-{int(path.stem[-1]) - 3}.jpg")
    found = assignments(load_for_training(data, None, 0))
    assert all(found[f"{i}-{n}.jpg"] == found[f"{i}-{n + 3}.jpg"] for i in range(len(GRID)) for n in range(3))


def test_read_only_data_has_its_split_kept_in_the_cache(tmp_path, monkeypatch, empty_cache, caplog):
    data = unsplit_csv(tmp_path / "data")
    write = sidecar.write_atomically

    def refusing(path, content):
        if path.parent == data.parent:
            raise OSError(30, "Read-only file system")
        write(path, content)

    monkeypatch.setattr(sidecar, "write_atomically", refusing)
    assert assignments(load_for_training(data, None, 3)) == assignments(load_dataset(data))
    (cached,) = empty_cache.glob("splits/*/*")
    assert str(cached) in caplog.text
    shutil.copy(cached, shutil.copytree(data.parent, tmp_path / "moved"))
    assert assignments(load_dataset(tmp_path / "moved" / data.name)) == assignments(load_dataset(data))


def test_data_that_was_never_split_serves_only_as_test_photos(tmp_path, caplog):
    dataset = load_dataset(unsplit_csv(tmp_path))
    assert len(dataset.split("test").paths) == 72
    assert "all of its 72 photos" in caplog.text
    with pytest.raises(CzslError, match="has no split"):
        dataset.split("val")


def test_given_splits_are_never_overruled(shapes):
    with pytest.raises(CzslError, match="gives its own splits"):
        load_for_training(shapes, "photos", 0)


def by_content(dataset):
    return {path.read_text(): name for name, split in dataset.splits.items() for path in split.paths}


def first_in(splits, split):
    return min(name for name in splits if splits[name] == split)


@pytest.fixture
def folders(tmp_path):
    root = touch(tmp_path / "data", *(f"{state}__{obj}/{n}.jpg" for state, obj in GRID for n in range(6)))
    return root, by_content(load_for_training(root, None, 0))


def test_renamed_and_relabelled_photos_stay_in_their_split(folders):
    root, before = folders
    trained = root / first_in(before, "train")
    tested = root / first_in(before, "test")
    trained.rename(tested.with_name("relabelled.jpg"))
    for folder in list(root.glob("*__*")):
        folder.rename(folder.with_name(f"very {folder.name}"))
    assert by_content(load_for_training(root, None, 0)) == before


def test_photos_that_go_and_come_back_keep_their_split(folders, tmp_path):
    root, before = folders
    away = (root / first_in(before, "test")).parent
    away.rename(tmp_path / "away")
    load_for_training(touch(root, "green__hat/new.jpg"), None, 0)
    (tmp_path / "away").rename(away)
    assert by_content(load_dataset(root)) == {**before, "green__hat/new.jpg": "train"}


def test_a_split_of_other_photos_is_refused_and_kept(folders, tmp_path):
    saved = shutil.copy(folders[0] / "czsl-split.csv", touch(tmp_path / "other", "a_b/1.jpg", "a_b/2.jpg"))
    with pytest.raises(CzslError, match="None of the validation photos"):
        load_for_training(tmp_path / "other", None, 0)
    assert filecmp.cmp(saved, folders[0] / "czsl-split.csv")


def test_file_names_that_are_not_utf8_keep_their_split(tmp_path):
    root = touch(tmp_path / "data", *(f"{state}__{obj}/{n}.jpg" for state, obj in GRID for n in range(6)))
    for path in list(root.glob("*/*")):
        path.rename(path.with_name(os.fsdecode(b"caf\xe9") + path.name))
    assert by_content(load_for_training(root, None, 0)) == by_content(load_dataset(root))


def test_test_photos_that_the_data_names_later_are_the_only_ones(tmp_path):
    data = unsplit_csv(tmp_path)
    load_for_training(data, None, 0)
    header, *rows = data.read_text().splitlines()
    lines = [f"{header},split"]
    for row in rows:
        split = "test" if "-0." in row else "train"
        lines.append(f"{row},{split}")
    data.write_text("\n".join(lines))
    assert {path.name[-6:] for path in load_dataset(data).splits["test"].paths} == {"-0.jpg"}


def test_the_saved_split_holds_no_formula_and_still_matches_its_labels(tmp_path):
    odd = {"red": "=1+1", "blue": "'-5"}
    data = unsplit_csv(tmp_path, [(odd.get(state, state), obj) for state, obj in GRID])
    first = assignments(load_for_training(data, None, 0))
    text = (tmp_path / "labels.czsl-split.csv").read_text()
    assert ",=1+1," not in text
    assert ",'=1+1," in text
    assert {row.state for row in split_file._read_rows(tmp_path / "labels.czsl-split.csv")} >= set(odd.values())
    assert assignments(load_dataset(data)) == first
