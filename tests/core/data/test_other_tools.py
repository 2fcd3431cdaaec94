"""Data as labelling tools, downloads and operating systems leave it."""

import json
import os
import pickle
import shutil
import zipfile

import pytest

from czsl_core import CzslError
from czsl_core.data import load_dataset, load_for_training, read_listing
from czsl_core.data.checks import check, split
from czsl_core.options import ReadOptions
from tests.support.datasets import GRID, assignments, touch, unsplit_csv
from tests.support.images import scene


def pairs_of(data):
    return {photo.pair for photo in read_listing(data).photos}


@pytest.mark.parametrize("layout", ["{1}__{0}", "{1}/{0}", "train/{1}__{0}"])
def test_object_first_is_kept_with_the_data(tmp_path, layout):
    data = touch(tmp_path / "data", *(f"{layout.format(*pair)}/{n}.jpg" for pair in GRID for n in range(4)))
    assert "red" in check(data, object_first=True).coverage.states
    assert pairs_of(data) == {pair[::-1] for pair in GRID}  # check saves nothing
    split(data, object_first=True)
    moved = shutil.move(data, tmp_path / "moved")
    assert pairs_of(moved) == set(GRID)
    load_for_training(moved, None, 0, options=ReadOptions(object_first=False))
    assert "red" in load_dataset(moved).vocabulary.objects


@pytest.mark.parametrize(
    "cell", ["/data/upload/1/{}", "https://host/bucket/{}?signature=1", "/data/local-files/?d=pile%2F{}", r"C:\pile\{}"]
)
def test_another_machines_paths_are_found_under_the_image_root(tmp_path, cell):
    names = [f"{day}/{number}.jpg" for day in ("monday", "tuesday") for number in range(4)]
    touch(tmp_path / "photos", *names)
    labels = tmp_path / "export.csv"
    labels.write_text("image,state,object\n" + "".join(f"{cell.format(name)},red,hat\n" for name in names))
    with pytest.raises(CzslError, match="--image-root"):
        load_dataset(labels).split("test")
    split(labels, holdout="photos", image_root=tmp_path / "photos")
    assert [photo.path for photo in read_listing(labels).photos] == [tmp_path / "photos" / name for name in names]


def test_options_that_do_not_apply_are_refused(tmp_path):
    with pytest.raises(CzslError, match="--object-first is for folders"):
        check(unsplit_csv(tmp_path), object_first=True)
    with pytest.raises(CzslError, match="--image-root is for the paths in a CSV"):
        check(tmp_path, image_root=tmp_path)


@pytest.mark.parametrize("cell", ['"{""choices"": [""red"", ""green""]}"', "\"['red', 'green']\""])
def test_a_cell_with_several_labels_is_a_fault_that_names_its_row(tmp_path, cell):
    labels = unsplit_csv(tmp_path)
    labels.write_text(labels.read_text().replace("0-1.jpg,red", f"0-1.jpg,{cell}", 1))
    report = check(labels)
    (fault,) = [fault for fault in report.faults if fault.kind == "several labels"]
    assert "line 3" in fault.message
    assert len(report.coverage.states) == 3
    with pytest.raises(CzslError, match="line 3"):
        load_for_training(labels, None, 0)


@pytest.mark.parametrize("file_name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_faces_metadata_is_read(tmp_path, file_name):
    for folder in ("train", "validation", "test"):
        touch(tmp_path, f"{folder}/{folder}.jpg")
        row = {"file_name": f"{folder}.jpg", "state": "red", "object": "hat"}
        as_csv = f"{','.join(row)}\n{','.join(row.values())}\n"
        (tmp_path / folder / file_name).write_text(as_csv if file_name.endswith("csv") else json.dumps(row))
    assert assignments(load_dataset(tmp_path)) == {
        "train.jpg": ("red", "hat", "train"),
        "validation.jpg": ("red", "hat", "val"),
        "test.jpg": ("red", "hat", "test"),
    }
    (tmp_path / "test" / file_name).unlink()
    with pytest.raises(CzslError, match="test has no metadata"):
        load_dataset(tmp_path)


def test_roboflows_multi_label_format_is_named(tmp_path):
    with pytest.raises(CzslError, match=r"Roboflow.*columns image, state, object"):
        load_dataset(touch(tmp_path, "train/a.jpg", "train/_classes.csv"))


@pytest.mark.parametrize("above", ["", "unzipped/"])
def test_metadata_with_labels_wins_over_the_names_of_folders(tmp_path, above):
    touch(tmp_path, f"{above}2023_01/a.jpg", f"{above}2024_01/b.jpg")
    metadata = tmp_path / above / "metadata.csv"
    metadata.write_text("file_name,state,object\n2023_01/a.jpg,red,hat\n2024_01/b.jpg,blue,hat\n")
    assert pairs_of(tmp_path) == {("red", "hat"), ("blue", "hat")}
    with pytest.raises(CzslError, match="Leave out --object-first"):
        check(tmp_path, object_first=True)
    metadata.write_text("file_name,state\n2023_01/a.jpg,red\n")
    with pytest.raises(CzslError, match="no column named object"):
        pairs_of(tmp_path)


def test_metadata_without_labels_leaves_them_to_the_folders(tmp_path):
    touch(tmp_path, "red_hat/a.jpg")
    (tmp_path / "metadata.csv").write_text("file_name,text\nred_hat/a.jpg,a hat\n")
    assert pairs_of(tmp_path) == {("red", "hat")}


def test_an_unknown_split_in_json_lines_is_refused(tmp_path):
    row = {"file_name": "a.jpg", "state": "red", "object": "hat", "split": "holdout"}
    (tmp_path / "metadata.jsonl").write_text(json.dumps(row))
    with pytest.raises(CzslError, match="the split is 'holdout'"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("YOLO", ["images/train/a.jpg", "images/val/b.jpg", "labels/train/a.txt"]),
        ("YOLO", ["unzipped/train/images/a.jpg", "unzipped/train/labels/a.txt"]),
        ("COCO", ["images/train2017/a.jpg", "annotations/instances_train2017.json"]),
        ("COCO", ["train/a.jpg", "train/_annotations.coco.json"]),
    ],
)
def test_a_detectors_layout_is_named(tmp_path, name, files):
    with pytest.raises(CzslError, match=f"{name}'s format"):
        load_dataset(touch(tmp_path, *files))


@pytest.mark.parametrize("given", ["", "bottle"])
def test_mvtec_is_read_without_its_masks(tmp_path, given):
    touch(tmp_path / "bottle", "train/good/a.png", "test/broken_large/b.png", "ground_truth/broken_large/b_mask.png")
    expected = {"a.png": ("good", "bottle", "train"), "b.png": ("broken_large", "bottle", "test")}
    assert assignments(load_dataset(tmp_path / given)) == expected


def test_mit_states_is_found_as_downloaded(tmp_path):
    touch(tmp_path, "images/red hat/a.jpg")
    (tmp_path / "compositional-split-natural").mkdir()
    for name in ("train", "val", "test"):
        (tmp_path / "compositional-split-natural" / f"{name}_pairs.txt").write_text("red hat\n")
    rows = [{"image": "red_hat/a.jpg", "attr": "red", "obj": "hat", "set": "train"}]
    with zipfile.ZipFile(tmp_path / "metadata_compositional-split-natural.t7", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(rows))
    assert load_dataset(tmp_path).split("train").paths == (tmp_path / "images/red hat/a.jpg",)


def test_a_state_may_be_called_valid(tmp_path):
    touch(tmp_path, "valid/id_card/a.jpg", "expired/id_card/b.jpg")
    assert pairs_of(tmp_path) == {("valid", "id_card"), ("expired", "id_card")}


def test_16_states_and_12_objects_are_not_ut_zappos(tmp_path):
    touch(tmp_path, *(f"s{number}_o{number % 12}/a.jpg" for number in range(16)))
    assert check(tmp_path).benchmark is None


def test_every_image_name_is_listed_and_other_files_are_counted(tmp_path, caplog):
    names = ["a.heif", "b.mpo", "c.jpe", "d.jp2", "e.pgm", "f.jpg?w=300"]
    touch(tmp_path / "red_hat", *names, "notes.txt", "raw.cr2", ".DS_Store")
    (tmp_path / "lost+found").mkdir()
    listing = read_listing(tmp_path)
    assert [photo.path.name for photo in listing.photos] == names
    assert listing.empty_folders == ()
    assert "Skipped 2 files" in caplog.text


def test_a_split_with_a_line_break_in_a_name_reads_back(tmp_path):
    touch(tmp_path, *(f"red_hat/line\n{number}.jpg" for number in range(6)))
    made = assignments(load_for_training(tmp_path, "photos", 0))
    assert assignments(load_dataset(tmp_path)) == made


@pytest.mark.parametrize("folder", [os.fsdecode(b"gr\xfcn_hat"), "red\x1b[2J_hat"], ids=["latin-1", "escape"])
def test_a_label_that_cannot_be_printed_is_refused(tmp_path, folder):
    (tmp_path / folder).mkdir()
    scene(0).save(tmp_path / folder / "a.jpg")
    with pytest.raises(CzslError, match="control character, or is not UTF-8") as raised:
        check(tmp_path)
    assert str(raised.value).isprintable()


def test_a_pipe_named_as_a_photo_is_a_fault(tmp_path):
    touch(tmp_path, *(f"red_hat/{number}.jpg" for number in range(6)))
    os.mkfifo(tmp_path / "red_hat/b.jpg")
    split(tmp_path, holdout="photos")
    assert any("b.jpg cannot be read: it is a pipe" in fault.message for fault in check(tmp_path).faults)
