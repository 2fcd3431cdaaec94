"""How closely a bundle follows its run on real photos."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from czsl_benchmarks.evaluation import protocol_scorer
from czsl_core.dataset import Dataset, Split
from czsl_core.images import ImageSource
from czsl_core.metrics import Metrics
from czsl_core.vocabulary import Array, Vocabulary
from czsl_runtime.bundle import Parity
from czsl_runtime.predictor import LoadedModel
from czsl_runtime.selfcheck import QUERY_TOLERANCE, Check, query_errors
from czsl_train.run import Run

# The share of photos whose top pair may differ, and how far AUC may move.
_LIMITS = {"fp32": (0.001, 0.0005), "fp16": (0.01, 0.003)}
# With fewer photos, a single near tie moves AUC by more than its limit.
_PHOTOS_TO_JUDGE_AUC = 500


@dataclass(frozen=True)
class Photos:
    source: str
    images: Sequence[ImageSource]
    split: Split | None = None

    @classmethod
    def of(cls, dataset: Dataset, name: str, vocabulary: Vocabulary) -> "Photos":
        split = dataset.split(name, vocabulary)
        return cls(f"{name} photos", split.paths, split)

    @classmethod
    def kept_in(cls, run: Run) -> "Photos":
        return cls("photos kept in the run", list(run.validation().pixels))


def measure_parity(run: LoadedModel, bundle: LoadedModel, photos: Photos) -> Parity:
    """Top-1 is compared as deployed, through the backend's own scorer. AUC is the closed world's."""
    run_queries, run_top = _infer(run, photos)
    queries, top = _infer(bundle, photos)
    theirs, ours = _metrics(run, run_queries, photos.split), _metrics(bundle, queries, photos.split)
    areas = [metrics.exact_auc for metrics in (ours, theirs) if metrics and metrics.exact_auc is not None]
    return Parity(
        backend=bundle.backend.name,
        photos=len(top),
        source=photos.source,
        top1_agreement=float((top == run_top).all(axis=1).mean()),
        median_query_error=float(np.median(query_errors(queries, run_queries))),
        run_auc=theirs.auc if theirs else None,
        bundle_auc=ours.auc if ours else None,
        exact_auc_gap=abs(areas[0] - areas[1]) if areas else None,
    )


def judge_parity(parity: Parity, precision: str) -> list[Check]:
    share, auc_limit = _LIMITS[precision]
    differing = round((1 - parity.top1_agreement) * parity.photos)
    allowed = max(int(share * parity.photos), 1)  # any set may hold one near tie
    checks = [
        Check.at_most("queries", parity.median_query_error, QUERY_TOLERANCE[precision]),
        Check("top-1", differing <= allowed, f"{differing} of {parity.photos} photos differ, limit {allowed}"),
    ]
    # By the exact curve, because one photo can shift the whole published grid, and with it that AUC.
    if (gap := parity.exact_auc_gap) is not None and parity.photos >= _PHOTOS_TO_JUDGE_AUC:
        checks.append(Check("AUC", gap <= auc_limit, f"{100 * gap:.3f} points apart, limit {100 * auc_limit:g}"))
    return checks


def _infer(model: LoadedModel, photos: Photos) -> tuple[Array, Array]:
    """Queries [N, Q, D] and top pairs [N, 2]."""
    outputs = model.infer_all(photos.images)
    return outputs.require_queries(), model.scorer.pairs[outputs.columns[:, 0]]


def _metrics(model: LoadedModel, queries: Array, split: Split | None) -> Metrics | None:
    if split is None:
        return None
    return protocol_scorer(model.scorer, "closed", split.pairs).sweep(queries, split.labels).metrics()
