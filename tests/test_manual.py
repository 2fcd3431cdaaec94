"""Runs the README's commands and examples as they are written, and then those of the pages that build on them."""

import re
import shlex
import shutil
from pathlib import Path

from PIL import Image

from czsl_core.data.synthetic import draw_dataset
from czsl_train import TrainConfig, backbones
from tests.support.files import ROOT
from tests.support.image_text import save_transformers
from tests.support.videos import network_camera, write_video


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def lay_out_a_users_files():
    draw_dataset(Path("drawn"), train=3, held_out=1)
    for picture in Path("drawn/pictures").iterdir():
        folder = Path("photos", "_".join(picture.name.split("_")[:2]))
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, folder)
    shutil.copy(picture, "photo.jpg")
    Path("irrelevant").mkdir()
    for shade in range(3):
        Image.new("L", (64, 64), shade).save(f"irrelevant/{shade}.png")
    Path("pairs.csv").write_text(*blocks("docs/labels.md", "csv"))
    write_video(Path("clip.mp4"), 12)


def test_the_manual_works(cli, config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # Tiny models stand in for the default backbone and for `small`, to keep this short. Other tests have the real ones.
    monkeypatch.setattr(backbones, "_SMALL_BACKBONE", config.backbone)
    save_transformers(Path(TrainConfig.backbone), "siglip")  # a folder is found before a hub id
    lay_out_a_users_files()
    commands = set()
    for page in ("README.md", "docs/predict.md", "docs/labels.md", "docs/operating-point.md", "docs/serving.md"):
        lines = re.findall(r"^czsl-export (.+)", "".join(blocks(page, "sh")), re.MULTILINE)
        for words in (shlex.split(line, comments=True) for line in lines):
            with network_camera(300) as camera:
                stand_in = {"camera:0": [camera.url, "--limit", 2], "train": ["train", "--epochs", 2]}
                result = cli(*(new for word in words for new in stand_in.get(word, [word])))
            assert (result.status, bool(result.out)) == (0, True), f"{page}: {words}\n{result.err}"
            commands.add(words[0])
        for example in blocks(page, "python"):
            exec(example, {})
            assert capsys.readouterr().out
        shutil.rmtree("relabelled", ignore_errors=True), Path("model.onnx").unlink(missing_ok=True)
    assert commands >= {"check", "train", "evaluate", "export", "predict", "report", "optimize", "verify", "relabel"}
