import dataclasses

import numpy as np
import onnx
import pytest

from czsl import evaluate, verify
from czsl_core import CheckFailed, CzslError
from czsl_core.io.tensors import save_arrays
from czsl_export import export
from czsl_export.graph.scorer import scorer_graph, write_scorer_graphs
from czsl_export.quantization import scorer_compression
from czsl_export.quantization.scorer_compression import compress, factorised
from czsl_runtime import EngineOptions, Predictor
from czsl_runtime.backends.onnx_cpu import CpuScorer, cpu_session
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import MATRICES, Bundle
from tests.support.scorers import FUSIONS, random_queries, random_scorer, run_scorer_graph

FORMS = [
    ("fp16", "probability"),
    ("int8", "probability"),
    ("int8", "pairs"),
    ("shortlist", "log"),
    ("shortlist", "pairs"),
]


def compositional_scorer(fusion, residual=0.1, all_pairs=True):
    """40 x 50 pairs whose embeddings are mostly a state's part and an object's, as a text encoder's are."""
    scorer = random_scorer(FUSIONS[fusion], states=40, objects=50, width=64)
    random = np.random.default_rng(2)
    states = random.normal(size=(40, 64))[scorer.pairs[:, 0]]
    objects = random.normal(size=(50, 64))[scorer.pairs[:, 1]]
    matrix = (states + objects + residual * scorer.matrices["pairs"]) / 4
    scorer = dataclasses.replace(scorer, matrices={**scorer.matrices, "pairs": matrix.astype(np.float32)})
    if all_pairs:
        return scorer
    is_kept = random.random(len(matrix)) < 0.7
    return scorer.narrowed(scorer.pairs[is_kept])


def top_scores(bundle, photos):
    with Predictor(bundle, "onnx-cpu") as predictor:
        results = predictor.predict(photos, top_k=30)
    return [[prediction.score for prediction in result] for result in results]


@pytest.mark.parametrize("all_pairs", [True, False])
@pytest.mark.parametrize(("form", "fusion"), FORMS)
def test_both_graphs_rank_as_the_dense_scorer_does(tmp_path, form, fusion, all_pairs):
    dense = compositional_scorer(fusion, all_pairs=all_pairs)
    queries = random_queries(dense, 200)
    scorer, record = compress(dense, form, queries)
    assert record.form == form
    assert record.shortlist == (256 if form == "shortlist" else None)

    save_arrays(tmp_path / MATRICES, scorer.matrices)
    write_scorer_graphs(tmp_path, scorer, 3)
    from_cpu_graph = CpuScorer(tmp_path, scorer)(queries)
    gpu_graph = cpu_session(tmp_path / "scorer.onnx", fuse=False)
    from_gpu_graph = run_scorer_graph(gpu_graph, scorer, queries)

    dense_scores, dense_columns = dense.rank(queries, 3)
    numpy_scores, _ = scorer.rank(queries, 3)
    for scores, columns in (from_cpu_graph, from_gpu_graph):
        assert (columns[:, 0] == dense_columns[:, 0]).mean() >= 0.99
        assert np.abs(scores - dense_scores).max() < (1e-4 if form == "shortlist" else 3e-2)
        assert np.abs(scores - numpy_scores).max() < 2e-3


@pytest.mark.parametrize(("form", "fusion"), [("fp16", "probability"), ("int8", "probability"), ("shortlist", "log")])
def test_each_form_builds_for_tensorrt(tmp_path, form, fusion):
    scorer = dataclasses.replace(factorised(compositional_scorer(fusion), form), shortlist=256)
    onnx.save(scorer_graph(scorer, 16), tmp_path / "scorer.onnx")
    trt = TensorRT.load("tensorrt-rtx", needs_gpu=False)
    assert build_plan(trt, tmp_path / "scorer.onnx", EngineOptions(max_batch=4), tmp_path / "timings")


def test_int8_holds_a_quarter_and_a_little_more():
    dense = compositional_scorer("pairs")
    size = sum(matrix.nbytes for matrix in factorised(dense, "int8").matrices.values())
    assert size < 0.32 * dense.matrices["pairs"].nbytes


def test_the_shortlist_grows_until_it_holds_the_top_pairs_or_is_refused(monkeypatch):
    dense = compositional_scorer("pairs", residual=20)
    queries = random_queries(dense, 200)
    _, record = compress(dense, "shortlist", queries)
    assert record.shortlist > 256

    monkeypatch.setattr(scorer_compression, "_SHORTLIST_SIZES", (16,))
    with pytest.raises(CheckFailed, match="changes the top pair"):
        compress(dense, "shortlist", queries)


@pytest.mark.parametrize(
    ("fusion", "form", "message"),
    [("probability", "shortlist", "fusion = log"), ("primitives", "int8", "no matrix"), ("log", "int4", "one of")],
)
def test_a_form_that_does_not_suit_the_method_is_refused(fusion, form, message):
    scorer = random_scorer(FUSIONS[fusion])
    with pytest.raises(CzslError, match=message):
        compress(scorer, form, random_queries(scorer))


@pytest.mark.parametrize("form", ["int8", "shortlist"])
def test_a_compressed_bundle_does_all_that_a_dense_one_does(runs, bundles, shapes, pictures, tmp_path, gpu, form):
    compressed = tmp_path / "bundle"
    export(runs("clip"), compressed, scorer=form)
    assert Bundle.open(compressed).scorer.form == form
    for backend in ("onnx-cpu", "tensorrt"):
        assert verify(compressed, run=runs("clip"), backend=backend).passed

    dense = bundles("clip")
    assert np.allclose(top_scores(compressed, pictures[:4]), top_scores(dense, pictures[:4]), atol=0.05)
    compressed_auc = evaluate(compressed, shapes, backend="onnx-cpu").metrics.exact_auc
    dense_auc = evaluate(dense, shapes, backend="onnx-cpu").metrics.exact_auc
    assert compressed_auc == pytest.approx(dense_auc, abs=0.02)
