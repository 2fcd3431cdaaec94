"""Recognises the folder layouts of anomaly and object detection, whose folder names would be misread as labels."""

from pathlib import Path

from czsl_core.data.dataset import Listing, Photo, split_name
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos, subfolders

# By format: the files that give it away.
_MARKS = {
    "Roboflow's multi-label": ("_classes.csv",),
    "YOLO's": ("labels/*.txt", "labels/*/*.txt"),
    "COCO's": ("annotations/*.json", "_annotations.coco.json"),
}
# A split's folder, and one that unzipping added.
_LEVELS = ("", "*/", "*/*/")


def refuse_other_layouts(root: Path) -> None:
    """Refuse a folder whose labels are in another tool's files, which do not say which classes are states."""
    for name, patterns in _MARKS.items():
        for mark in (file for level in _LEVELS for pattern in patterns for file in root.glob(level + pattern)):
            raise CzslError(
                f"{mark} is of {name} format, which does not say which classes are states. "
                "Make a CSV with the columns image, state, object and split, one row for each photo, and give that."
            )


def read_mvtec(root: Path) -> Listing | None:
    """Read MVTec AD's `object/split/state` folders without their masks, or return None for any other layout."""
    masks = [folder for level in _LEVELS for folder in root.absolute().glob(level + "ground_truth")]
    photos = [
        Photo(path, (state.name, mask.parent.name), split_name(split.name))
        for mask in sorted(masks)
        if (mask.parent / "train" / "good").is_dir()
        for split in subfolders(mask.parent)
        if split_name(split.name)
        for state in subfolders(split)
        for path in find_photos(state)
    ]
    if not photos:
        return None
    strays = set(find_photos(root)).difference((photo.path for photo in photos), *map(find_photos, masks))
    if strays:
        raise CzslError(f"{root} has MVTec's layout of object/split/state, and {min(strays)} is outside it. Move it.")
    return Listing(root, tuple(photos))
