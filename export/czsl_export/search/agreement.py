"""Estimates what a candidate loses from where it disagrees with the run, which needs no labels.

A measured drop is the small difference between the answers that a candidate spoils and those that it mends by luck.
The run's calibrated confidence says what each changed answer costs on average, without that luck.
"""

from czsl_core.metrics import Metrics
from czsl_core.types import Array
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Scorer

# A candidate that only adds noise to the run loses all that the run's confidence says. One that is as good as the run,
# and merely errs elsewhere, loses nothing. A distilled one lies between.
_SHARE_LOST = 0.5


def expected_drop(scorer: Scorer, metrics: Metrics, run_queries: Array, queries: Array) -> float:
    """Estimate a candidate's drop in `Metrics.merit`, as a fraction that is never negative.

    `scorer`, whose confidence must be calibrated, and the validation `metrics` are the run's. Both sets of queries
    [N, Q, D] are of photos that the candidate did not train on.
    """
    assert scorer.confidence is not None
    scores, columns = scorer.rank(run_queries, GRAPH_TOP_K)
    confidences = scorer.confidence.of(scores)
    _, chosen = scorer.rank(queries, 1)
    accuracy_kept = float(confidences[columns == chosen].sum() / confidences[:, 0].sum())

    # AUC is an area whose two sides are both accuracies.
    merit_kept = accuracy_kept if metrics.exact_auc is None else accuracy_kept**2
    return _SHARE_LOST * metrics.merit * (1 - merit_kept)
