import dataclasses

import numpy as np
import onnx
import pytest

from czsl_benchmarks import evaluate, verify
from czsl_core import CheckFailed, CzslError
from czsl_core.io.tensors import save_arrays
from czsl_export import export
from czsl_export.graph.scorer import scorer_graph, write_scorer_graphs
from czsl_export.quantization import scorer_compression
from czsl_export.quantization.scorer_compression import compress, factorised
from czsl_runtime import Predictor
from czsl_runtime.backends.onnx_cpu import CpuScorer, cpu_session
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import MATRICES, Bundle
from tests.support.scorers import FUSIONS, random_queries, random_scorer

FORMS = [
    ("fp16", "probability"),
    ("int8", "probability"),
    ("int8", "pairs"),
    ("shortlist", "log"),
    ("shortlist", "pairs"),
]


def composed(fusion, rest=0.1, holes=False):
    """40 x 50 pairs whose vectors are mostly a state's part and an object's, as a text tower's are."""
    scorer, random = random_scorer(FUSIONS[fusion], states=40, objects=50, width=64), np.random.default_rng(2)
    states, objects = (random.normal(size=(count, 64))[scorer.pairs[:, i]] for i, count in enumerate((40, 50)))
    matrix = ((states + objects + rest * scorer.matrices["pairs"]) / 4).astype(np.float32)
    scorer = dataclasses.replace(scorer, matrices={**scorer.matrices, "pairs": matrix})
    return scorer.narrowed(scorer.pairs[random.random(len(matrix)) < 0.7]) if holes else scorer


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize(("form", "fusion"), FORMS)
def test_both_graphs_rank_as_the_dense_scorer_does(tmp_path, form, fusion, holes):
    dense = composed(fusion, holes=holes)
    queries = random_queries(dense, 200)
    scorer, record = compress(dense, form, queries)
    save_arrays(tmp_path / MATRICES, scorer.matrices)
    write_scorer_graphs(tmp_path, scorer, 3)
    gpu_graph = cpu_session(tmp_path / "scorer.onnx", fuse=False)
    results = CpuScorer(tmp_path, scorer)(queries), gpu_graph.run(None, {"queries": queries, **scorer.graph_inputs()})
    wanted, best = dense.rank(queries, 3)
    for scores, columns in results:
        assert (columns[:, 0] == best[:, 0]).mean() >= 0.99
        assert np.abs(scores - wanted).max() < (1e-4 if form == "shortlist" else 3e-2)
        assert np.abs(scores - scorer.rank(queries, 3)[0]).max() < 2e-3
    assert (record.form, record.shortlist) == (form, 256 if form == "shortlist" else None)


@pytest.mark.parametrize(("form", "fusion"), FORMS[:2] + FORMS[3:4])
def test_each_form_builds_for_tensorrt(tmp_path, form, fusion):
    scorer = dataclasses.replace(factorised(composed(fusion), form), shortlist=256)
    onnx.save(scorer_graph(scorer, 16), tmp_path / "scorer.onnx")
    trt = TensorRT.load("tensorrt-rtx", needs_gpu=False)
    assert build_plan(trt, tmp_path / "scorer.onnx", 4, tmp_path / "timings")


def test_int8_holds_a_quarter_and_a_little_more():
    dense = composed("pairs")
    size = sum(matrix.nbytes for matrix in factorised(dense, "int8").matrices.values())
    assert size < 0.32 * dense.matrices["pairs"].nbytes


def test_the_shortlist_grows_until_it_holds_the_top_pairs_or_is_refused(monkeypatch):
    dense = composed("pairs", rest=20)
    assert compress(dense, "shortlist", random_queries(dense, 200))[1].shortlist > 256
    monkeypatch.setattr(scorer_compression, "_SHORTLISTS", (16,))
    with pytest.raises(CheckFailed, match="changes the top pair"):
        compress(dense, "shortlist", random_queries(dense, 200))


@pytest.mark.parametrize(
    ("fusion", "form", "message"),
    [("probability", "shortlist", "fusion = log"), ("primitives", "int8", "no matrix"), ("log", "int4", "one of")],
)
def test_a_form_that_does_not_suit_the_method_is_refused(fusion, form, message):
    scorer = random_scorer(FUSIONS[fusion])
    with pytest.raises(CzslError, match=message):
        compress(scorer, form, random_queries(scorer))


@pytest.mark.parametrize("form", ["int8", "shortlist"])
def test_a_compact_bundle_does_all_that_a_dense_one_does(runs, bundles, shapes, pictures, tmp_path, gpu, form):
    export(runs("clip"), tmp_path / "b", scorer=form)
    assert Bundle.open(tmp_path / "b").scorer.form == form
    for backend in ("onnx-cpu", "tensorrt"):
        assert verify(tmp_path / "b", run=runs("clip"), backend=backend).passed
    with Predictor(tmp_path / "b", "onnx-cpu") as ours, Predictor(bundles("clip"), "onnx-cpu") as dense:
        found = [[[p.score for p in row] for row in each.predict(pictures[:4], top_k=30)] for each in (ours, dense)]
    assert np.allclose(*found, atol=0.05)
    areas = [evaluate(each, shapes, backend="onnx-cpu").metrics.exact_auc for each in (tmp_path / "b", bundles("clip"))]
    assert areas[0] == pytest.approx(areas[1], abs=0.02)
