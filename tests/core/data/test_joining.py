import shutil

import pytest

from czsl_core.data import load_dataset, load_for_training, read_for_training
from czsl_core.errors import CzslError
from czsl_core.options import ReadOptions
from tests.support.datasets import assignments, touch, unsplit_csv


@pytest.fixture
def first(tmp_path):
    """A CSV that names its splits."""
    folder = touch(tmp_path / "first", "a.jpg", "b.jpg", "c.jpg")
    rows = "image,state,object,split\na.jpg,ripe,fig,train\nb.jpg,ripe,fig,val\nc.jpg,green,pear,test\n"
    (folder / "labels.csv").write_text(rows)
    return folder / "labels.csv"


def test_a_set_with_no_splits_only_trains_beside_one_that_has_them(first, tmp_path):
    week = touch(tmp_path / "week", "Ripe_pear/d.jpg", "green_fig/e.jpg")
    found = assignments(load_for_training([first, week], None, 0))
    assert found == assignments(load_dataset(first)) | {
        "d.jpg": ("ripe", "pear", "train"),
        "e.jpg": ("green", "fig", "train"),
    }


def test_a_copy_of_a_held_out_photo_is_not_trained_on(first, tmp_path, caplog):
    week = touch(tmp_path / "week", "ripe_pear/d.jpg")
    shutil.copy(first.parent / "c.jpg", week / "ripe_pear" / "copy.jpg")
    assert set(assignments(load_for_training([first, week], None, 0))) == {"a.jpg", "b.jpg", "c.jpg", "d.jpg"}
    assert "copy.jpg" in caplog.text


def test_a_saved_split_keeps_its_photos_when_a_set_is_added(tmp_path):
    labels = unsplit_csv(tmp_path / "first")
    before = assignments(load_for_training(labels, "photos", 0))
    week = touch(tmp_path / "week", "red_hat/new.jpg")
    after = assignments(load_for_training([labels, week], "photos", 0))
    assert after.pop("new.jpg")[:2] == ("red", "hat")
    assert after == before == assignments(load_dataset(labels))


def test_a_file_in_two_sets_counts_once_unless_its_labels_differ(first):
    again = first.with_name("again.csv")
    again.write_text("image,state,object\nb.jpg,ripe,fig\n")
    assert [photo.split for photo in read_for_training([again, first]).photos] == ["val", "train", "test"]
    again.write_text("image,state,object\nb.jpg,green,fig\n")
    with pytest.raises(CzslError, match=r"b\.jpg is listed again with another label"):
        read_for_training([first, again])


def test_each_reading_option_goes_only_to_the_sets_that_leave_it_open(first, tmp_path):
    swapped = touch(tmp_path / "swapped", "fig_green/d.jpg")
    settled = touch(tmp_path / "settled", "green_pear/e.jpg", "unsorted/f.jpg")
    ReadOptions(object_first=False).save(settled)
    export = tmp_path / "export.csv"
    export.write_text("image,state,object\n/data/local-files/?d=settled/unsorted/f.jpg,ripe,pear\n")

    options = ReadOptions(object_first=True, image_root=str(settled))
    photos = read_for_training([first, swapped, settled, export], options).photos
    assert [photo.pair for photo in photos[3:]] == [("green", "fig"), ("green", "pear"), ("ripe", "pear")]
    assert all(photo.path.is_file() for photo in photos)
