import json
from xml.etree import ElementTree

import pytest

from benchmarks.scripts.plot_front import main

SVG = "{http://www.w3.org/2000/svg}"


def point(name, median_ms, auc, peer=False):
    return {"name": name, "peer": peer, "median_ms": median_ms, "closed_auc": auc, "open_auc": auc - 0.1}


def draw(tmp_path, result):
    (tmp_path / "result.json").write_text(json.dumps(result))
    main([str(tmp_path / "result.json"), str(tmp_path / "front.svg")])
    return ElementTree.parse(tmp_path / "front.svg").getroot()


def test_latency_is_logarithmic_and_crowded_peers_get_a_row_each(tmp_path):
    bundles = [point("student", 2, 0.5), point("pruned", 20, 0.6), point("full", 200, 0.65)]
    peers = [point(f"peer {number}", 150 + number, 0.65, peer=True) for number in range(6)]
    document = draw(tmp_path, {"machine": "any", "points": bundles + peers})

    labels = {text.text: text for text in document.iter(f"{SVG}text")}
    student, pruned, full = (
        float(labels[name].get("x")) for name in ("student, 2.0 ms", "pruned, 20 ms", "full, 200 ms")
    )
    assert pruned - student == pytest.approx(full - pruned, abs=0.5)
    assert len({text.get("y") for name, text in labels.items() if name.startswith("peer")}) == 6


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([], "needs a top-level list"),
        ({"points": [{"name": "a"}]}, "'peer' is missing"),
        ({"points": [point("a", 0, 0.5)]}, "above 0"),
        ({"points": [point("a", 1, 65.0)]}, "from 0 to 1"),
    ],
)
def test_a_bad_result_is_refused(tmp_path, result, message):
    with pytest.raises(SystemExit, match=message):
        draw(tmp_path, result)
    assert not (tmp_path / "front.svg").exists()
