"""Runs the examples of the README and docs/ on tiny models. Each one either runs or is listed in `NOT_RUN`."""

import contextlib
import dataclasses
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tomllib
from PIL import Image

import czsl
from benchmarks.scripts.belt import Belt
from czsl_core.data.synthetic import draw_dataset
from czsl_train import backbones
from tests.support.files import ROOT
from tests.support.image_text import save_transformers
from tests.support.videos import network_camera, write_video

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# Blocks in these languages show files and output. A block in any other language is an example.
SHOWN = ("csv", "json", "text")

INSTALLS = "It installs packages. tests/test_install.py installs a wheel and a git URL."
SERVES = "A server does not end. tests/runtime/server starts one, and sends it such requests."
JETSON = "It needs a Jetson."
# By page and by how the example starts. Each entry must match exactly one example.
NOT_RUN = {
    ("README.md", "pip install"): INSTALLS,
    ("docs/reference.md", "pip install '."): INSTALLS,
    ("docs/reference.md", "pip install 'czsl-export"): INSTALLS,
    ("docs/jetson.md", "pip wheel"): INSTALLS,
    ("docs/jetson.md", "pip download"): "It needs a package index.",
    ("docs/jetson.md", "python3 -m venv"): JETSON,
    ("docs/jetson.md", "~/czsl/bin/python"): JETSON,
    ("docs/jetson.md", ". ~/czsl/bin/activate"): JETSON,
    ("docs/jetson.md", "czsl-export build"): JETSON,
    ("docs/jetson.md", "scale="): JETSON,
    ("docs/jetson.md", "sink="): JETSON,
    ("docs/jetson.md", "czsl-export predict"): JETSON,
    ("docs/objects.md", "from ultralytics"): "It needs Ultralytics. tests/cli/test_objects.py has a stand-in.",
    ("docs/serving.md", "czsl-export serve"): SERVES,
    ("docs/serving.md", "curl --data-binary"): SERVES,
    ("docs/serving.md", "curl -F"): SERVES,
    ("docs/station.md", "czsl-export serve"): SERVES,
    ("docs/serving.md", "trtexec"): "It needs a GPU.",
    ("docs/training.md", "torchrun"): "It is for four GPUs. test_distributed.py runs torchrun on a CPU.",
}

BRIEF = "--epochs 1 --set min_epoch_steps=0"
TIMED_BRIEFLY = "--seconds 0.01"
# Flags that make a command quick, or fit it to this machine. They follow its own, and so override them.
ADDED_FLAGS = {
    "distill": BRIEF,
    "reproduce": f"{BRIEF} --seeds 1 --method hgrl --backbone {czsl.TrainConfig.backbone} --set image_size=32 "
    "--word-vectors text-tower",
    "optimize": f"{TIMED_BRIEFLY} --minutes 0",
    "pick": f"{TIMED_BRIEFLY} --backend onnx-cpu",
    "report": TIMED_BRIEFLY,
    "doctor": TIMED_BRIEFLY,
}


class Example(NamedTuple):
    page: str
    language: str
    text: str

    def excuses(self):
        return [(page, start) for page, start in NOT_RUN if page == self.page and self.text.startswith(start)]


def blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def examples(page):
    """Each command of a shell block is an example, and each other block is one."""
    for language, text in blocks(page):
        if language == "sh":
            lines = map(str.strip, text.replace("\\\n", " ").splitlines())
            yield from (Example(page, language, line) for line in lines if line and not line.startswith("#"))
        elif language not in SHOWN:
            yield Example(page, language, text)


def runnable(page):
    return [example for example in examples(page) if not example.excuses()]


def run_command(line, cli):
    command, *words = shlex.split(line, comments=True)[1:]
    if "--out" in words:  # a page may write what the README has written
        shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
    if "--image-size" in words:  # smaller than the tiny SigLIP's 32
        words += ["--image-size", "24"]
    if command == "export" and "line" in words:  # the other pages have made an encoder for GPUs
        words += ["--backend", "onnx-cpu"]
    if command == "train" and "week-1" in words:
        sort_the_collected_crops()
    with contextlib.ExitStack() as stack:
        if "camera:0" in words:
            words[words.index("camera:0")] = stack.enter_context(network_camera(300)).url
            words += ["--limit", "2"]
        result = cli(command, *words, *ADDED_FLAGS.get(command, "").split())
    is_worse = "run-2" in words and "The new model is worse" in result.out  # as a tiny one may be
    assert (result.status, bool(result.out)) == (int(is_worse), True), f"{line}\n{result.err}"


def sort_the_collected_crops():
    """Stands in for the person, who agrees with the model's guesses and leaves one crop unsorted."""
    _, *crops = sorted(Path("week-1/unsorted").iterdir())
    assert crops
    for crop in crops:
        crop.rename(Path("week-1", "__".join(crop.name.split("-")[:2]), crop.name))


def run_example(example, cli, capsys):
    if example.language == "sh":
        run_command(example.text, cli)
    elif example.language == "toml":
        czsl.TrainConfig().updated(tomllib.loads(example.text))
    else:
        exec(example.text, {})
        assert bool(capsys.readouterr().out) == ("print(" in example.text)
        if example.page == "docs/own-method.md":
            Path("composed.py").write_text(example.text)


def lay_out_a_users_files(config):
    # Tiny models stand in for the default encoders, since a folder is found before a hub id.
    save_transformers(Path(czsl.TrainConfig.backbone), "siglip")
    shutil.copytree(config.text_tower, backbones._DEFAULT_TEXT_ENCODER)

    draw_dataset(Path(), train=3, held_out=1)
    for folder in ("irrelevant", "more-photos"):
        Path(folder).mkdir()
    for number, picture in enumerate(sorted(Path("pictures").iterdir())):
        folder = Path("photos", "_".join(picture.name.split("_")[:2]))
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, folder)
        if number % 4 == 0:
            Image.open(picture).rotate(90).save(f"more-photos/{number}.jpg")
    for shade in range(3):
        Image.new("L", (64, 64), shade).save(f"irrelevant/{shade}.png")
    shutil.copy(picture, "photo.jpg")
    shutil.copytree("photos", "ut-zappos")
    shutil.copytree("more-photos", "snapshots")
    Path("pairs.csv").write_text(dict(blocks("docs/labels.md"))["csv"])
    write_video(Path("clip.mp4"), 12)
    items = [np.asarray(Image.open(picture)) for picture in sorted(Path("pictures").iterdir())[::30]]
    Belt(items, pitch=160, speed=20, size=(480, 320)).write(Path("belt.mp4")).rename("empty.png")
    Path("detections.json").write_text('[{"confidence": 0.9, "box": {"x1": 0, "y1": 0, "x2": 64, "y2": 90}}]')


@pytest.fixture(scope="module")
def first_steps(tmp_path_factory):
    """The folder in which the README's commands run, once. The other pages build on its `run` and `bundle`."""
    return tmp_path_factory.mktemp("first-steps")


@pytest.fixture
def users_folder(first_steps, config, cli, tmp_path, monkeypatch):
    """Works in a fresh copy of `first_steps`, so that no page depends on another."""
    monkeypatch.setattr(backbones, "_SMALL_BACKBONE", config.backbone)
    monkeypatch.setattr(czsl, "train", briefly(czsl.train))
    if not (first_steps / "photos").exists():
        monkeypatch.chdir(first_steps)
        lay_out_a_users_files(config)
        for example in filter(is_first_step, runnable("README.md")):
            run_command(example.text, cli)
        shutil.copytree("bundle", "old-bundle")
        czsl.train("pairs.csv", "zero-shot-run")
    monkeypatch.chdir(shutil.copytree(first_steps, tmp_path / "user"))


def is_first_step(example):
    return (example.page, example.language) == ("README.md", "sh")


def briefly(train):
    """Cuts `czsl.train` short, for the command and the Python examples alike."""

    def train_briefly(data, out, config=None, **options):
        settings = dataclasses.asdict(config) if isinstance(config, czsl.TrainConfig) else dict(config or {})
        settings |= {"epochs": 1, "min_epoch_steps": 0}
        if settings.get("backbone") == "small":
            settings["image_size"] = 64
        return train(data, out, settings, **options)

    return train_briefly


def test_every_example_runs_or_is_listed():
    everything = [example for page in PAGES for example in examples(page)]
    assert sorted(excuse for example in everything for excuse in example.excuses()) == sorted(NOT_RUN)
    for example in everything:
        is_ours = example.text.startswith("czsl-export ")
        can_run = example.language in ("python", "toml") or (example.language == "sh" and is_ours)
        assert can_run or example.excuses(), f"Make this run, or list it in NOT_RUN: {example}"


@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_the_examples_work(page, cli, capsys):
    for example in runnable(page):
        if not is_first_step(example):
            run_example(example, cli, capsys)
