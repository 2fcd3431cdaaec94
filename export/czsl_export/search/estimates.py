"""Estimates what a candidate loses with less noise than its measured drop has.

That drop is the small difference between the answers that a candidate spoils and those that it mends by luck.
Calibrated confidence says what they are worth on average, without that luck.
"""

import numpy as np

from czsl_core.metrics import Metrics
from czsl_core.types import Array
from czsl_runtime.calibration import HeldOut
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Scorer

# A candidate that only adds noise to the run loses all that the run's confidence says. One that is as good as the run,
# and merely errs elsewhere, loses nothing. A distilled one lies between.
_SHARE_LOST = 0.5


def expected_drop(scorer: Scorer, metrics: Metrics, run_queries: Array, queries: Array) -> float:
    """Estimate a candidate's drop in `Metrics.merit` from its changed answers, as a fraction that is never negative.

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


def soft_merit(scorer: Scorer, held_out: HeldOut) -> float:
    """Multiply the mean confidence in the true pair among photos of seen pairs by that among those of unseen ones.

    Like AUC, this is an area, and it judges a candidate by the labels alone. Unlike AUC, it hardly moves when a near
    tie flips. The scorer must be calibrated.
    """
    assert scorer.confidence is not None
    scores, columns = held_out.rank(scorer, GRAPH_TOP_K)
    is_true = (scorer.pairs[columns] == held_out.labels[:, None]).all(axis=2)
    confidences = (scorer.confidence.of(scores) * is_true).sum(axis=1)
    is_seen = held_out.is_seen(scorer)
    return float(np.prod([confidences[rows].mean() for rows in (is_seen, ~is_seen) if rows.any()]))
