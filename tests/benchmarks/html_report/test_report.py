import base64
import dataclasses
import io
from collections import Counter
from html.parser import HTMLParser

import numpy as np
from PIL import Image

from czsl import evaluate, report
from czsl_core.data import load_dataset
from czsl_core.vocabulary import Vocabulary
from czsl_export.inference.hooks import watching
from czsl_export.inference.load_model import load
from czsl_runtime.bundle import Bundle
from czsl_train import train
from czsl_train.run import Run


class Page(HTMLParser):
    """Each section's text and pictures, and all tags and attributes."""

    def __init__(self, file):
        super().__init__()
        self.tags = Counter()
        self.attributes = []
        self.section = ""
        self.texts = {"": []}
        self.pictures = Counter()
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, name, attributes):
        self.tags[name] += 1
        self.attributes += attributes
        if name == "section":
            self.section = dict(attributes)["id"]
            self.texts[self.section] = []
        if name == "img":
            _, encoded = dict(attributes)["src"].split(",")
            Image.open(io.BytesIO(base64.b64decode(encoded))).load()
            self.pictures[self.section] += 1

    def handle_data(self, data):
        self.texts[self.section].append(data)

    def text(self, section):
        return " ".join(self.texts[section])


def test_a_bundle_with_its_run_gets_every_section(cli, bundles, runs, shapes, tmp_path):
    file = tmp_path / "report.html"
    result = evaluate(bundles(), shapes)
    assert cli("report", bundles(), shapes, "--run", runs("resnet"), "--out", file, "--seconds", 0.01).status == 0
    page = Page(file)
    mistakes = round(36 - 24 * result.deployed.seen - 12 * result.deployed.unseen)
    assert list(page.texts)[1:] == [
        "accuracy-per-pair",
        "confusions",
        "worst-mistakes",
        "confidence",
        "seen-and-unseen",
        "parity",
        "latency",
        "experts",
        "attention",
    ]
    assert f"{100 * result.deployed.seen:.1f} seen accuracy" in page.text("")
    assert f"{100 * result.metrics.auc:.1f}" in page.texts["seen-and-unseen"]
    assert "The 24 seen pairs" in page.text("accuracy-per-pair")
    assert page.pictures["worst-mistakes"] == min(mistakes, 24)
    assert page.pictures["attention"] == 12 * 3
    assert page.pictures["experts"] >= 16
    assert "Measured for this report" in page.text("parity")
    assert "Batch 8" in page.text("latency")
    assert all(value.startswith(("data:", "#")) for name, value in page.attributes if name in ("src", "href"))
    assert str(tmp_path.parent) not in file.read_text()
    assert "--force" in cli("report", bundles(), shapes, "--out", file).err


def test_a_run_alone_says_what_it_lacks(clip_config, shapes, tmp_path):
    # Left to validation, the weight may be 0, and heads that are skipped have no attention to show.
    train(shapes, tmp_path / "run", clip_config.updated({"head_weight": 1.0, "epochs": 1}))
    report(tmp_path / "run", shapes, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.pictures["attention"] == 36
    assert "Export it" in page.text("parity")


def test_labels_stay_text(confident_bundle, shapes, tmp_path):
    bundle = Bundle.open(confident_bundle)
    hostile = {"red": "<script>alert(1)</script>", "blue": '"><b onload=x> &lt'}
    states, objects = dataclasses.astuple(bundle.scorer.vocabulary)
    vocabulary = Vocabulary(tuple(hostile.get(state, state) for state in states), objects)
    (tmp_path / "<i>").mkdir()
    bundle = bundle.copy_with_manifest(tmp_path / "<i>", dataclasses.replace(bundle.manifest, vocabulary=vocabulary))
    text = shapes.read_text().replace("pictures/", f"{shapes.parent}/pictures/")
    for name, label in hostile.items():
        escaped = label.replace('"', '""')
        text = text.replace(f",{name},", f',"{escaped}",')
    (tmp_path / "labels.csv").write_text(text)
    report(bundle.folder, tmp_path / "labels.csv", tmp_path / "report.html", seconds=0.01)
    page = Page(tmp_path / "report.html")
    assert set(hostile.values()) <= set(page.texts["accuracy-per-pair"])
    assert page.tags["script"] == page.tags["i"] == 0
    assert page.tags["b"] == 5  # the headline's tiles
    assert "onload" not in dict(page.attributes)
    assert "Add --run" in page.text("experts")


def test_what_is_recorded_belongs_to_each_photo(runs, shapes):
    run = load(Run.open(runs("resnet")), "auto")
    paths = load_dataset(shapes).split("test").paths
    with watching(run) as together:
        run.infer_all(paths)
    with watching(run) as alone:
        run.infer_all(paths[20:21])
    for kind in ("routing", "attention"):
        whole = getattr(together, kind)()
        one = getattr(alone, kind)()
        assert list(whole) == ["state", "object"]
        assert np.allclose(whole["state"].reshape(36, -1).sum(axis=1), 1)
        assert np.allclose(whole["object"][20], one["object"][0], atol=1e-5)
