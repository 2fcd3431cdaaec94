import pytest

from czsl_core import CzslError
from czsl_core.data import load_dataset, read_listing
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


def test_subfolders_that_may_not_be_objects_get_a_warning(tmp_path, caplog):
    read_listing(touch(tmp_path, "red_dress/day1/a.jpg", "blue_hat/b.jpg"))
    assert "the state 'red_dress' and the object 'day1'" in caplog.text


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
        (["notes.txt"], "holds no photos"),
        (["images/a.jpg", "labels.csv"], r"Did you mean .*labels\.csv"),
    ],
)
def test_no_photo_is_left_out_or_guessed_at(tmp_path, files, message):
    with pytest.raises(CzslError, match=message):
        read_listing(touch(tmp_path, *files))
