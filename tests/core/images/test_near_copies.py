from unittest import mock

import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from czsl_core.data import load_for_training
from czsl_core.data.checks import check
from czsl_core.images import near_copies
from czsl_core.images.near_copies import find_near_copies
from tests.support.datasets import assignments, touch
from tests.support.images import scene

CHANGES = {
    "shrunk": lambda image: image.resize((70, 70)),
    "mirrored": ImageOps.mirror,
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.1),
}


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=70)
    return path


@pytest.mark.parametrize("change", CHANGES)
def test_copies_are_linked_and_nothing_else(tmp_path, change):
    originals = [save(scene(seed), tmp_path / f"a{seed:02}.jpg") for seed in range(40)]
    copies = [save(CHANGES[change](scene(seed)), tmp_path / f"b{seed:02}.jpg") for seed in range(10)]
    assert find_near_copies([*copies, *originals]) == list(zip(originals, copies, strict=False))


def test_a_fixed_cameras_photos_and_blank_frames_are_not_copies(tmp_path):
    paths = [save(Image.new("RGB", (50, 50), "grey"), tmp_path / f"blank{number}.jpg") for number in range(2)]
    for left in (20, 60, 100):
        photo = scene(0)
        ImageDraw.Draw(photo).rectangle((left, 70, left + 8, 78), "black")
        paths.append(save(photo, tmp_path / f"{left}.jpg"))
    assert find_near_copies(paths) == []


def test_roboflows_copies_are_linked_by_name(tmp_path):
    names = [f"{stem}_jpg.rf.{digit * 32}.jpg" for stem, digit in (("a", "0"), ("a", "1"), ("b", "2"))]
    paths = [touch(tmp_path, name) / name for name in names]
    assert find_near_copies(paths) == [(paths[0], paths[1])]


def test_comparisons_grow_linearly(tmp_path):
    paths = [save(scene(seed, 24), tmp_path / f"{seed}.jpg") for seed in range(400)]
    with mock.patch.object(near_copies, "_are_copies", wraps=near_copies._are_copies) as compare:
        find_near_copies(paths)
    assert sum(len(call.args[0]) for call in compare.call_args_list) <= 32 * len(paths)  # of 79,800 pairs


def test_a_new_split_keeps_copies_together(tmp_path):
    for seed in range(12):
        save(scene(seed), tmp_path / "red_hat" / f"{seed}.jpg")
        save(CHANGES["shrunk"](scene(seed)), tmp_path / "red_hat" / f"{seed}-small.jpg")
    found = assignments(load_for_training(tmp_path, "photos", 0))
    assert {split for *_, split in found.values()} == {"train", "val", "test"}
    assert all(found[f"{seed}.jpg"] == found[f"{seed}-small.jpg"] for seed in range(12))


def test_check_reports_copies_across_given_splits(tmp_path):
    original = save(scene(0), tmp_path / "train/red_hat/a.jpg")
    save(CHANGES["mirrored"](scene(0)), tmp_path / "train/red_hat/b.jpg")
    save(scene(1), tmp_path / "val/red_hat/c.jpg")
    assert check(tmp_path).faults == ()
    copy = save(CHANGES["shrunk"](scene(0)), tmp_path / "val/red_hat/d.jpg")
    faults = check(tmp_path).faults
    assert {fault.kind for fault in faults} == {"near-copies in two splits"}
    assert f"{original} in train and {copy} in val" in faults[0].message
