import csv
import dataclasses
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from czsl_core.vocabulary import Vocabulary
from czsl_runtime.bundle import Bundle
from tests.support.files import contents
from tests.support.videos import network_camera, write_video

# Runs the command, and then lists the project's packages that were imported.
LIST_PACKAGES = """
import sys
from czsl_cli.main import main
try:
    main(sys.argv[1:])
finally:
    print(*sorted(name for name in sys.modules if name.startswith("czsl_") and "." not in name))
"""


def json_lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


@pytest.mark.parametrize("flags", [[], ["--json"], ["--csv", "--pairs", "pairs.csv", "--save", "annotated"]], ids=str)
def test_predict_on_a_bundle_imports_only_the_runtime(stored_bundle, pictures, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text("state,object\nred,star\nblue,ring\n")
    command = [sys.executable, "-c", LIST_PACKAGES, "predict", stored_bundle, pictures[0], *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert pictures[0].name in result.stdout
    assert result.stdout.splitlines()[-1].split() == ["czsl_cli", "czsl_core", "czsl_runtime"]


def test_json_and_csv_say_the_same(cli, confident_bundle, pictures):
    command = ("predict", confident_bundle, pictures[0], "missing.jpg", "--top-k", 2, "--min-confidence", 1)
    answer, failure = json_lines(cli(*command, "--json"))
    table = cli(*command, "--csv")
    first, second, failed = csv.DictReader(io.StringIO(table.out))
    assert list(answer) == ["image", "predictions", "state", "object", "unsure", "states", "model"]
    for row, pair in zip((first, second), answer["predictions"], strict=True):
        assert (row["image"], row["state"], row["object"]) == (answer["image"], pair["state"], pair["object"])
        assert float(row["confidence"]) == round(pair["confidence"], 6)
        assert row["likeliest_object"] == answer["object"]["name"]
        assert row["unsure"] == "true"
    assert table.status == 1
    assert failed["error"] == failure["error"]
    assert second["rank"] == "2"
    assert cli(*command).out.startswith(f"{pictures[0]}: unsure, state ")
    assert "Choose one" in cli(*command, "--csv", "--json").err


def test_a_spreadsheet_gets_labels_as_text(cli, confident_bundle, pictures, tmp_path):
    bundle = Bundle.open(confident_bundle)
    states = ("=1+1", "+A1", "-A1", "@SUM(A1)", 'a, "b"', "grün")
    manifest = dataclasses.replace(bundle.manifest, vocabulary=Vocabulary(states, bundle.scorer.vocabulary.objects))
    renamed = bundle.copy_with_manifest(tmp_path, manifest).folder
    command = ("predict", renamed, pictures[0], "=missing.jpg", "--top-k", 36)
    *rows, failed = csv.DictReader(io.StringIO(cli(*command, "--csv").out))
    assert {row["state"] for row in rows} == {"'=1+1", "'+A1", "'-A1", "'@SUM(A1)", 'a, "b"', "grün"}
    assert failed["image"][0] == failed["error"][0] == "'"
    assert {pair["state"] for pair in json_lines(cli(*command, "--json"))[0]["predictions"]} == set(states)


def test_flags_restrict_the_pairs(cli, stored_bundle, pictures, tmp_path):
    (tmp_path / "pairs.csv").write_text("state,object\nred,star\nblue,ring\nblue,star\n")
    flags = ("--pairs", tmp_path / "pairs.csv", "--object", "star", "--json")
    predictions = cli("predict", stored_bundle, pictures[0], *flags).json["predictions"]
    assert sorted((pair["state"], pair["object"]) for pair in predictions) == [("blue", "star"), ("red", "star")]


def test_a_video_with_no_times_is_given_none(cli, stored_bundle, tmp_path):
    command = ("predict", stored_bundle, write_video(tmp_path / "clip.avi", 2))
    assert "frame 1 at 0.10 s\n" in cli(*command).out
    assert "frame 1\n" in cli("predict", stored_bundle, write_video(tmp_path / "raw.h264", 2, codec="libx264")).out


def test_annotated_images_replace_no_file_and_are_not_read_again(cli, confident_bundle, pictures, tmp_path):
    shutil.copy(pictures[0], tmp_path / "a.jpg")
    write_video(tmp_path / "clip.mp4", 4)
    before = contents(tmp_path)
    sources = (tmp_path, tmp_path / "a.jpg", tmp_path / "clip.mp4")
    assert "among the inputs" in cli("predict", confident_bundle, *sources, "--save", tmp_path).err

    out = tmp_path / "out"
    flags = ("--every", 3, "--save", out, "--json")
    found = json_lines(cli("predict", confident_bundle, *sources, *flags))
    saved = ["a.jpg", "a-2.jpg", "clip-000000.jpg", "clip-000003.jpg"]
    assert [line["saved"] for line in found] == [str(out / name) for name in saved]
    assert before.items() <= contents(tmp_path).items()
    assert len(json_lines(cli("predict", confident_bundle, tmp_path, f"{tmp_path}/**/*.jpg", *flags))) == 2
    with Image.open(out / "a.jpg") as annotated, Image.open(pictures[0]) as original:
        pixels = np.asarray(annotated).astype(int)
        assert np.abs(pixels[:128, 96:224] - np.asarray(original)).mean() < 5
        assert (pixels[136:] > 200).any()  # the caption


def test_a_camera_runs_until_the_limit(cli, stored_bundle):
    with network_camera(1000) as camera:
        result = cli("predict", stored_bundle, camera.url, "--limit", 3, "--json")
    assert result.status == 0
    assert [list(line)[:4] for line in json_lines(result)] == [["image", "frame", "seconds", "dropped"]] * 3


def test_each_line_of_standard_input_is_answered_before_the_next_is_written(stored_bundle, pictures):
    command = [sys.executable, "-m", "czsl_cli", "predict", stored_bundle, "-", "--json", "--backend", "onnx-cpu"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ThreadPoolExecutor(1) as pool, subprocess.Popen(command, **pipes) as child, child.stdin:
        for name in (str(pictures[0]), "missing.jpg", str(pictures[1])):
            print(name, file=child.stdin, flush=True)
            line = pool.submit(child.stdout.readline).result(timeout=30)
            assert json.loads(line)["image"] == name
    assert child.returncode == 1


def test_python_ends_cleanly_with_a_camera_left_open(stored_bundle):
    code = "import sys, czsl_runtime as r; scan = r.Predictor(sys.argv[1], 'onnx-cpu').scan(sys.argv[2:]); next(scan)"
    with network_camera(1000) as camera:
        assert subprocess.run([sys.executable, "-c", code, stored_bundle, camera.url]).returncode == 0
