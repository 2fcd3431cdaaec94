import csv
import dataclasses
import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from benchmarks.scripts.belt import Belt
from czsl_core import CzslError
from czsl_core.data import read_for_training, read_listing
from czsl_core.images.decoding import decode
from czsl_core.options import ReadOptions
from czsl_core.vocabulary import Vocabulary
from czsl_runtime import Predictor
from czsl_runtime.backends.onnx_cpu import OnnxCpu
from czsl_runtime.bundle import Bundle


@pytest.fixture(scope="module")
def line(pictures, tmp_path_factory):
    """A video of six pictures on a belt, the empty belt, and a frame with three of them."""
    folder = tmp_path_factory.mktemp("line")
    belt = Belt([np.asarray(decode(path)) for path in pictures[::6]], pitch=160, speed=20, size=(480, 320))
    Image.fromarray(list(belt.frames())[23]).save(folder / "frame.png")
    boxes = [belt.box(item, 23).tolist() for item in (2, 1, 0)]
    video = folder / "belt.mp4"
    return SimpleNamespace(belt=belt, video=video, empty=belt.write(video), frame=folder / "frame.png", boxes=boxes)


def records(result):
    assert result.status == 0, result.err
    return [json.loads(text) for text in result.out.splitlines()]


def test_find_boxes_and_a_detector_give_an_answer_for_each_object(cli, confident_bundle, line, tmp_path):
    command = ("predict", confident_bundle, line.frame, "--json", "--backend", "onnx-cpu")
    found = records(cli(*command, "--find", line.empty))
    assert np.abs(np.array([each["box"] for each in found]) - line.boxes).max() <= 2
    (tmp_path / "boxes.jsonl").write_text("\n".join(map(json.dumps, found)))
    assert records(cli(*command, "--boxes", tmp_path / "boxes.jsonl")) == found
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        detections = SimpleNamespace(xyxy=np.array([each["box"] for each in found], dtype=np.float32))
        answers = predictor.scan([line.frame], boxes=lambda image: detections)
        assert [{"image": frame.source, **answer.to_dict()} for frame, answer in answers] == found
    assert found[0]["model"] == cli("inspect", confident_bundle, "--json").json["model"]

    for source in (("--find", line.empty), ("--boxes", tmp_path / "boxes.jsonl")):
        assert [each["box"] for each in records(cli(*command, *source, "--roi", "160,0,320,320"))] == [found[1]["box"]]
    assert records(cli(*command, "--roi", "5,6,900,70"))[0]["box"] == [5, 6, 480, 70]
    assert records(cli("predict", confident_bundle, line.empty, "--find", line.empty, "--json")) == []
    assert "has no box for any" in cli("predict", confident_bundle, line.empty, "--boxes", tmp_path / "boxes.jsonl").err


def test_a_frames_crops_are_one_batch(confident_bundle, line, monkeypatch):
    sizes, infer = [], OnnxCpu.infer
    monkeypatch.setattr(OnnxCpu, "infer", lambda self, frames, *a: sizes.append(len(frames)) or infer(self, frames, *a))
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        list(predictor.scan([line.frame], boxes=lambda image: line.boxes * 4))
    assert sizes == [12]


def test_count_answers_once_for_each_object_and_totals(cli, confident_bundle, line):
    command = ("predict", confident_bundle, line.video, "--find", line.empty, "--count")
    *answers, last = records(cli(*command, "--json"))
    assert [each["track"] for each in answers] == [1, 2, 3, 4, 5, 6]
    for item, each in enumerate(answers):
        assert np.abs(line.belt.box(item, each["frame"]) - each["box"]).max() <= 4
    states = [each["predictions"][0]["state"] for each in answers]
    assert (last["totals"]["count"], last["totals"]["states"]) == (6, {name: states.count(name) for name in states})

    table = cli(*command, "--csv", "--top-k", 1, "--min-confidence", 1, "--limit", 15)
    assert [row["track"] for row in csv.DictReader(io.StringIO(table.out))] == ["1", "2"]
    assert "Objects: 2, of which 2 unsure" in table.err


def test_save_draws_each_box_on_one_copy(cli, confident_bundle, line, tmp_path):
    found = records(cli("predict", confident_bundle, line.frame, "--find", line.empty, "--save", tmp_path, "--json"))
    (saved,) = {each["saved"] for each in found}
    change = np.abs(np.asarray(decode(saved)).astype(int) - np.asarray(decode(line.frame))).max(axis=2)
    for left, top, right, bottom in (each["box"] for each in found):
        assert change[top:bottom, left].mean() > 40 > change[top + 9 : bottom - 9, left + 9 : right - 9].mean()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--count",), "needs --find or --boxes"),
        (("--roi", "1,2,3"), "--roi is left"),
        (("--roi", "a"), "--roi is left"),
        (("--roi", "900,0,990,50"), "outside the image"),
        (("--roi", "0.1,0.1,0.9,0.9"), "look normalized"),
        (("--find", "missing.jpg"), "missing.jpg cannot be read"),
        (("--find", "a", "--boxes", "b"), "Give one of them"),
    ],
)
def test_bad_flags_stop_at_once(cli, stored_bundle, line, flags, message):
    result = cli("predict", stored_bundle, line.video, *flags)
    assert (result.status, result.out, result.err.count(message)) == (2, "", 1)


def test_decide_makes_unsure_about_the_state(cli, confident_bundle, pictures):
    command = ("predict", confident_bundle, *pictures, "--min-confidence", 0.5, "--json")
    by_pair, by_state = records(cli(*command)), records(cli(*command, "--decide", "state"))
    assert [each["unsure"] for each in by_state] == [each["state"]["confidence"] < 0.5 for each in by_state]
    assert sum(each["unsure"] for each in by_state) < sum(each["unsure"] for each in by_pair)


def test_collected_crops_are_unmarked_and_no_labels_until_a_person_gives_some(cli, confident_bundle, line, tmp_path):
    out = tmp_path / "week"
    command = ("predict", confident_bundle, line.frame, "--find", line.empty, "--collect", out, "--json")
    assert records(cli(*command)) and not list((out / "unsorted").iterdir())  # none is unsure
    found = records(cli(*command, "--min-confidence", 1, "--save", tmp_path / "annotated"))
    first, second, third = sorted((out / "unsorted").iterdir())
    crops = [decode(line.frame).crop(each["box"]) for each in found]
    saved = np.asarray(decode(first)).astype(int)
    assert min(np.abs(saved - np.asarray(crop)).mean() for crop in crops if crop.size == decode(first).size) < 4
    for folder in (out, out / "unsorted"):
        with pytest.raises(CzslError):
            read_listing(folder)

    shutil.move(first, out / "red__star")
    records(cli(*command, "--min-confidence", 1))
    assert sorted((out / "unsorted").iterdir()) == [second, third]
    export = tmp_path / "label-studio.csv"
    export.write_text(f"id,image,object,state\n1,/data/upload/3/0a1b2c3d-{second.name},ring,blue\n")
    photos = read_for_training([out, export], ReadOptions(object_first=True, image_root=str(out / "unsorted"))).photos
    assert [(photo.path.name, photo.pair) for photo in photos] == [
        (first.name, ("red", "star")),
        (second.name, ("blue", "ring")),
    ]


def test_collecting_stops_at_its_cap_and_keeps_to_its_own_folder(cli, confident_bundle, pictures, tmp_path):
    bundle = Bundle.open(confident_bundle)
    states = ("../up", "a__b", "<b>", ".", "-rf", "x" * 200)
    manifest = dataclasses.replace(bundle.manifest, vocabulary=Vocabulary(states, bundle.scorer.vocabulary.objects))
    (tmp_path / "bundle").mkdir()
    command = ("predict", bundle.copy_with_manifest(tmp_path / "bundle", manifest).folder, pictures[0].parent)
    result = cli(*command, "--min-confidence", 1, "--collect", tmp_path / "out", "--collect-mb", 0.05)
    assert (result.status, result.err.count("is full")) == (0, 1)
    assert 30_000 < sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file()) <= 50_000
    assert {path.name for path in tmp_path.iterdir()} == {"bundle", "out"}
    assert "&lt;b&gt;" in (tmp_path / "out" / "czsl-label-studio.xml").read_text()
    assert "holds other files" in cli(*command, "--collect", tmp_path).err
    assert "among the inputs" in cli(*command, "--collect", pictures[0].parent / "out").err
