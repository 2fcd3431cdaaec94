import itertools

import pytest

from czsl_core import CzslError
from czsl_core.data import load_dataset, read_listing
from czsl_core.data.checks import check
from czsl_core.options import ReadOptions
from tests.support.datasets import assignments, touch


@pytest.mark.parametrize("folder", ["red_dress", "red dress", "red__dress", "red/dress"])
@pytest.mark.parametrize(("above", "split"), [("", None), ("train/", "train"), ("Validation/", "val")])
def test_each_way_of_naming_a_pair(tmp_path, folder, above, split):
    (photo,) = read_listing(touch(tmp_path, f"{above}{folder}/a.JPG")).photos
    assert (photo.path.name, photo.pair, photo.split) == ("a.JPG", ("red", "dress"), split)


@pytest.mark.parametrize("name", ["navy_blue_track_pants", "navy blue track pants", "navy blue_track pants"])
def test_an_ambiguous_name_says_how_to_settle_it_and_both_ways_work(tmp_path, name):
    with pytest.raises(CzslError, match=r"as in navy_blue__track_pants, or nest .* navy_blue/track_pants"):
        read_listing(touch(tmp_path / "unclear", f"{name}/a.jpg"))
    for_inference = touch(tmp_path / "clear", "navy_blue__track_pants/a.jpg", "navy_blue/track_pants/b.jpg")
    assert {photo.pair for photo in read_listing(for_inference).photos} == {("navy_blue", "track_pants")}


def test_subfolders_that_may_not_be_objects_are_refused(tmp_path):
    with pytest.raises(CzslError, match="the state 'red_dress' and the object 'day1'"):
        read_listing(touch(tmp_path / "days", "red_dress/day1/a.jpg", "blue_hat/b.jpg"))
    assert len(read_listing(touch(tmp_path / "words", "navy blue/hat/a.jpg", "blue_hat/b.jpg")).photos) == 2


@pytest.mark.parametrize(
    "layout",
    [
        "{split}_set/{state}_{obj}",
        "{split}ing data/{state}/{obj}",
        "{state}_{obj}/{split}",
        "{state}/{obj}/{split}",
        "dataset/{split}/{state}_{obj}",
        "archive/images/{state}/{obj}/{split}",
        "{split}/{obj}___{state}",
    ],
)
def test_names_of_splits_and_of_outer_folders_are_no_labels(tmp_path, layout):
    expected = set(itertools.product(("red", "blue"), ("hat", "box"), ("train", "test")))
    touch(tmp_path, *(layout.format(state=state, obj=obj, split=split) + "/a.jpg" for state, obj, split in expected))
    assert {(*photo.pair, photo.split) for photo in read_listing(tmp_path).photos} == expected


@pytest.mark.parametrize(
    "pairs",
    [
        {("red", "track_pants"), ("red", "polo_shirt")},
        {("toy", "train"), ("steam", "train")},
        {("toy", "train"), ("toy", "car")},
    ],
)
def test_labels_that_only_look_like_such_folders_are_kept(tmp_path, pairs):
    touch(tmp_path, *(f"{state}/{obj}/a.jpg" for state, obj in pairs))
    assert {photo.pair for photo in read_listing(tmp_path).photos} == pairs


def test_a_folder_around_the_data_is_looked_through_or_is_a_fault(tmp_path):
    touch(tmp_path / "whole", *(f"hats v2/{name}/a.jpg" for name in ("red_hat", "red_box", "blue_hat")))
    assert load_dataset(tmp_path / "whole").vocabulary.states == ("blue", "red")
    touch(tmp_path / "unclear", *(f"hats v2/{name}/a.jpg" for name in ("red_hat", "navy_blue_hat")))
    assert "only one state" in {fault.kind for fault in check(tmp_path / "unclear").faults}


@pytest.mark.parametrize("name", ["no_label", "New folder", "New folder (2)", "untitled folder", "Unlabeled"])
def test_an_unsorted_folder_is_left_out_and_counted(tmp_path, name, caplog):
    caplog.set_level("INFO")
    (photo,) = read_listing(touch(tmp_path, "red_hat/a.jpg", f"{name}/b.jpg", f"{name}/c.jpg")).photos
    assert photo.pair == ("red", "hat")
    assert "its 2 photos are left out" in caplog.text


def test_names_that_look_swapped_are_refused_until_the_order_is_given(tmp_path):
    touch(tmp_path, "apple_ripe/a.jpg", "apple_rotten/b.jpg", "orange_ripe/c.jpg")
    with pytest.raises(CzslError, match="looks swapped"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, ReadOptions(object_first=True)).vocabulary.states == ("ripe", "rotten")
    assert load_dataset(tmp_path, ReadOptions(object_first=False)).vocabulary.states == ("apple", "orange")


def test_what_systems_and_people_leave_in_folders_is_passed_over(tmp_path):
    clutter = ["red_hat/._a.jpg", "red_hat/Thumbs.db", ".git/x/b.png", "__MACOSX/red_hat/c.jpg", "notes/read me.txt"]
    touch(tmp_path, "Red_Hat/a.webp", "red_hat/b.heic", "README.md", *clutter)
    assert assignments(load_dataset(tmp_path)) == dict.fromkeys(("a.webp", "b.heic"), ("Red", "Hat", "test"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["dresses/a.jpg"], "dresses is not a state and an object"),
        (["red_hat/a.jpg", "b.jpg"], r"b\.jpg is in no pair's folder"),
        (["red/a.jpg", "red/hat/b.jpg"], r"a\.jpg is in no pair's folder"),
        (["red/hat/monday/a.jpg"], "is nested too deep"),
        (["train/red_hat/a.jpg", "blue_hat/b.jpg"], "blue_hat is beside the split folders"),
        (["images/apple/a.jpg", "images/pear/b.jpg"], "apple is not a state and an object"),
        (["notes.txt"], "holds no photos"),
        (["images/a.jpg", "labels.csv"], r"Did you mean .*labels\.csv"),
    ],
)
def test_no_photo_is_left_out_or_guessed_at(tmp_path, files, message):
    with pytest.raises(CzslError, match=message):
        read_listing(touch(tmp_path, *files))
