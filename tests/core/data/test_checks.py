import shutil

import pytest

from czsl_core.data.checks import check


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes.parent, tmp_path / "data") / "labels.csv"


def test_every_kind_of_fault_is_found_and_named(data, cli):
    folder = data.parent / "pictures"
    (folder / "red_square_train_0.jpg").unlink()
    (folder / "red_square_train_1.jpg").write_bytes((folder / "red_square_train_2.jpg").read_bytes()[:900])
    shutil.copy(folder / "red_ring_train_0.jpg", folder / "red_ring_test_0.jpg")
    shutil.copy(folder / "blue_star_train_0.jpg", folder / "green_star_train_0.jpg")
    rows = data.read_text().replace("circle_val_0.jpg,red,circle", "circle_val_0.jpg,Red.,oval").splitlines()
    lines = [f"{rows[0]},group"]
    for row in rows[1:]:
        group = "Monday" if "yellow_ring" in row else ""
        lines.append(f"{row},{group}")
    data.write_text("\n".join(lines))
    expected = [
        ("missing photo", "red_square_train_0.jpg"),
        ("unreadable photo", "red_square_train_1.jpg"),
        ("photo with two labels", "green_star_train_0.jpg"),
        ("photo in two splits", "red_ring_test_0.jpg"),
        ("group in two splits", "Monday"),
        ("labels alike", "'red' and 'Red.'"),
        ("word with one photo", "state 'Red.'"),
        ("word with one photo", "object 'oval'"),
        ("pair apart", "state 'Red.' or the object 'oval'"),
        ("never in training", "state 'Red.'"),
        ("never in training", "object 'oval'"),
    ]
    kinds = [kind for kind, _ in expected]
    faults = sorted(check(data).faults, key=lambda fault: kinds.index(fault.kind))
    assert [fault.kind for fault in faults] == kinds
    for fault, (_, name) in zip(faults, expected, strict=True):
        assert name in fault.message
    result = cli("check", data)
    assert result.status == 1
    assert result.out.count("Fault, ") == len(expected)


def test_the_grid_shows_what_trains_and_what_is_held_out(data, cli):
    data.write_text("\n".join(row for row in data.read_text().splitlines() if "red_ring" not in row))
    lines = cli("check", data).out.splitlines()
    # The objects run across: circle, cross, ring, square, star, triangle.
    red_row = next(line for line in lines if line.startswith("red"))
    assert red_row.split() == ["red", "v", "3", ".", "3", "t", "3"]
    assert check(data).coverage.photos["val"][3] == [2, 1, 0, 1, 0, 1]


def test_folders_are_checked_without_writing_and_split_on_request(pictures, tmp_path, cli):
    for picture in pictures[0].parent.iterdir():
        folder = tmp_path / "_".join(picture.name.split("_")[:2])
        folder.mkdir(exist_ok=True)
        shutil.copy(picture, folder)
    (tmp_path / "pink_star").mkdir()
    proposed = check(tmp_path)
    assert proposed.split == "proposed"
    assert list(tmp_path.glob("*.csv")) == []
    (fault,) = proposed.faults
    assert fault.kind == "pair with no photos"
    assert "pink_star" in fault.message
    assert cli("split", tmp_path, "--json").json["counts"] == proposed.counts
    assert check(tmp_path).split == str(tmp_path / "czsl-split.csv")
    assert "--force" in cli("split", tmp_path).err
    assert cli("split", tmp_path, "--holdout", "photos", "--force", "--json").json["counts"]["train pairs"] == 36
