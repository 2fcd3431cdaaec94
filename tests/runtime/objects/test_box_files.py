import json

import numpy as np
import pytest

from czsl_core import CzslError
from czsl_runtime import Frame
from czsl_runtime.objects.box_files import BoxFile

BOX = [20, 10, 120, 60]
CORNERS = dict(zip(("x1", "y1", "x2", "y2"), BOX, strict=True))
SUPERVISION = dict(zip(("x_min", "y_min", "x_max", "y_max"), BOX, strict=True)) | {"confidence": 0.9}
YOLO = "3 0.35 0.35 0.5 0.5"
FORMATS = {
    "a list": ("b.json", [BOX]),
    "Ultralytics": ("b.json", [{"name": "apple", "class": 47, "confidence": 0.9, "box": CORNERS}]),
    "supervision": ("b.json", [SUPERVISION]),
    "COCO results": ("b.json", [{"image_id": 7, "category_id": 1, "bbox": [20, 10, 100, 50], "score": 0.9}]),
    "COCO": (
        "b.json",
        {"images": [{"id": 1, "file_name": "x/007.jpg"}], "annotations": [{"image_id": 1, "bbox": [20, 10, 100, 50]}]},
    ),
    "our own lines": ("b.jsonl", "\n".join(json.dumps({"image": name, "box": BOX}) for name in ("007.jpg", "8.jpg"))),
    "supervision's CSV": ("b.csv", "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id\n20.0,10.0,120,60,0,0.9,\n"),
    "a spreadsheet": ("b.csv", "\ufeffFilename;XMin;YMin;XMax;YMax\r\nC:\\photos\\007.jpg;20;10;120;60\r\n"),
    "YOLO": ("b.txt", YOLO),
    "YOLO with a confidence and a track": ("b.txt", YOLO + " 0.9 12\n"),
}


def box_file(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return BoxFile(folder / name)


def boxes(file, source, index=None):
    return np.round(file.boxes(Frame(source, None, index), 200, 100)).tolist()


@pytest.mark.parametrize(("name", "content"), FORMATS.values(), ids=FORMATS)
def test_each_format_gives_the_same_box(tmp_path, name, content):
    assert boxes(box_file(tmp_path, name, content), "photos/007.jpg") == [BOX]


def test_yolo_numbers_a_videos_frames_from_one_and_writes_no_empty_file(tmp_path):
    box_file(tmp_path, "labels/clip_1.txt", YOLO)
    file = BoxFile(tmp_path)
    assert boxes(file, "other.jpg") == boxes(file, "clip.mp4", 1) == []
    assert file.is_unused
    assert boxes(file, "clip.mp4", 0) == [BOX]
    assert not file.is_unused


def test_boxes_go_to_their_own_frame_and_image(tmp_path):
    video = box_file(tmp_path, "v.json", [SUPERVISION | {"frame_index": 2}])
    assert [boxes(video, "clip.mp4", index) for index in range(4)] == [[], [], [BOX], []]
    photos = box_file(tmp_path, "p.json", [{"image": "a/1.jpg", "box": BOX}, {"image": "b/1.jpg", "box": [1, 2, 3, 4]}])
    assert [boxes(photos, name) for name in ("x/b/1.jpg", "x/a/1.jpg", "2.jpg")] == [[[1, 2, 3, 4]], [BOX], []]


def test_plain_boxes_hold_for_every_image_but_a_detectors_for_only_one(tmp_path):
    tray = box_file(tmp_path, "tray.json", [BOX])
    assert boxes(tray, "a.jpg") == boxes(tray, "clip.mp4", 5) == [BOX]
    for name, content in (("s.json", [SUPERVISION]), ("y.txt", YOLO)):
        file = box_file(tmp_path, name, content)
        boxes(file, "clip.mp4", 0)
        with pytest.raises(CzslError, match="does not say which image or frame"):
            boxes(file, "clip.mp4", 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.json", "[[1, 2, 3", "not valid JSON"),
        ("b.json", [BOX, [1, 2, 3]], "box 2 is not a box"),
        ("b.json", [{"bbox": BOX}], "box 1 is not a box"),
        ("b.json", "[[1, 2, NaN, 4]]", "must be four numbers"),
        ("b.json", [SUPERVISION | {"frame": -1}], "whole number from 0"),
        ("b.csv", "x1;y1;x2;y2\n1,5;2;3;4\n", "line 2 must be four numbers"),
        ("b.txt", "0 20 10 120 60", "line 1 is not YOLO's"),
        ("b.txt", "0" + " 0.1" * 8, "line 1 is not YOLO's"),
    ],
)
def test_a_file_that_is_not_understood_is_refused(tmp_path, name, content, message):
    with pytest.raises(CzslError, match=message):
        box_file(tmp_path, name, content)
