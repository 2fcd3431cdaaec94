import numpy as np
import pytest

from czsl_export.graph.scorer import scorer_graph
from czsl_runtime.backends.onnx_cpu import cpu_session
from tests.support.scorers import FUSIONS, random_queries, random_scorer, run_scorer_graph


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(("batch", "scale"), [(1, 1), (5, 1), (5, 100)])
def test_the_graph_equals_the_numpy_scorer(fusion, batch, scale):
    scorer = random_scorer(FUSIONS[fusion])
    queries = scale * random_queries(scorer, batch)  # CLIP's scale of 100 overflows a naive exp
    session = cpu_session(scorer_graph(scorer, 6).SerializeToString())
    scores, columns = run_scorer_graph(session, scorer, queries)
    expected_scores, _ = scorer.rank(queries, 6)
    assert np.allclose(scores, expected_scores, rtol=1e-4, atol=1e-4)
    scores_of_columns = np.take_along_axis(scorer.scores(queries) + scorer.offsets(), columns, axis=1)
    assert np.allclose(scores, scores_of_columns, rtol=1e-4, atol=1e-4)


def test_no_logarithm_is_taken_of_a_softmax():
    """TensorRT computes LogSoftmax so, and at an image-text model's scale that gives minus infinity."""
    nodes = scorer_graph(random_scorer(FUSIONS["log"]), 6).graph.node
    assert not {node.op_type for node in nodes} & {"LogSoftmax", "Softmax", "ReduceLogSumExp"}
