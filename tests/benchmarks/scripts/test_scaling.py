import json

import open_clip

from benchmarks.scripts import scaling
from tests.support.towers import TINY_CLIP


def test_the_scaling_benchmarks_run(monkeypatch):
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", TINY_CLIP)
    counts = {"states": 8, "objects": 40, "train pairs": 30, "test photos": 70}
    text = scaling.text_encoding(counts, "tiny", 16, seconds=1e-6)
    assert text["largest_difference"] < 1e-5
    assert [entry["prompts"] for entry in text["memory"]] == [16, 256]
    assert 0 < scaling.decoding((1400, 1400), seconds=1e-6)["mean_difference"] < 1.5
    assert scaling.evaluator_memory(counts)["scores"] == [70, 320]
    assert json.dumps(scaling.evaluator_speed(counts, 20, seconds=1e-6)["scores"]) == "[20, 320]"
