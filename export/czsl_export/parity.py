"""How closely a bundle follows its run on real photos."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from czsl_core.data.dataset import Split
from czsl_core.images.preprocess import ImageSource
from czsl_core.metrics import BiasSweep
from czsl_core.metrics.bootstrap import AucDrop
from czsl_core.types import Array
from czsl_runtime.bundle import Manifest, Parity
from czsl_runtime.scoring.scorer import Scorer, protocol_scorer
from czsl_runtime.selfcheck import QUERY_TOLERANCE, Check, query_errors
from czsl_runtime.session import Session
from czsl_train.run import Run

# The share of photos whose top pair may differ, and how far AUC may move.
_LIMITS = {"fp32": (0.001, 0.0005), "fp16": (0.01, 0.003), "int8": (0.2, 0.02)}
# With fewer photos, a single near tie moves AUC by more than its limit.
_PHOTOS_TO_JUDGE_AUC = 500


@dataclass(frozen=True)
class Photos:
    source: str
    images: Sequence[ImageSource]
    split: Split | None = None

    @classmethod
    def of(cls, split: Split, name: str) -> "Photos":
        return cls(f"{name} photos", split.paths, split)

    @classmethod
    def kept_in(cls, run: Run) -> "Photos":
        return cls("photos kept in the run", list(run.validation().pixels))


@dataclass(frozen=True, eq=False)
class Answers:
    """A model's queries [N, Q, D] and top pairs [N, 2] for some photos."""

    backend: str
    scorer: Scorer
    queries: Array
    top: Array

    @classmethod
    def of(cls, model: Session, photos: Photos) -> "Answers":
        """As deployed, through the backend's own scorer."""
        outputs, scorer = model.infer_all(photos.images), model.scorer
        return cls(model.backend.name, scorer, outputs.require_queries(), scorer.pairs[outputs.columns[:, 0]])

    @classmethod
    def ranked(cls, backend: str, scorer: Scorer, queries: Array) -> "Answers":
        return cls(backend, scorer, queries, scorer.pairs[scorer.rank(queries, 1)[1][:, 0]])

    def closed_sweep(self, split: Split) -> BiasSweep:
        return protocol_scorer(self.scorer, "closed", split.pairs).sweep(self.queries, split.labels)


def measure_parity(run: Answers, bundle: Answers, photos: Photos) -> Parity:
    """AUC is the closed world's."""
    run_auc = bundle_auc = drop = None
    if photos.split is not None:
        theirs, ours = run.closed_sweep(photos.split), bundle.closed_sweep(photos.split)
        run_auc, bundle_auc = theirs.metrics().auc, ours.metrics().auc
        drop = AucDrop.between(theirs, ours)
    return Parity(
        backend=bundle.backend,
        photos=len(bundle.top),
        source=photos.source,
        top1_agreement=float((bundle.top == run.top).all(axis=1).mean()),
        median_query_error=float(np.median(query_errors(bundle.queries, run.queries))),
        run_auc=run_auc,
        bundle_auc=bundle_auc,
        exact_auc_gap=abs(drop.value) if drop and run_auc is not None else None,
        auc_drop=drop,
    )


def check_parity(parity: Parity, manifest: Manifest) -> list[Check]:
    drop = parity.auc_drop
    if manifest.optimized:
        # It is another model than the run, and owes it only the budget. Other photos may miss that by chance.
        budget = manifest.optimized.max_auc_drop
        detail = f"{100 * drop.value:.2f} points lost, at least {100 * drop.low:.2f}" if drop else ""
        return [Check("budget", drop.low <= budget, f"{detail}, budget {100 * budget:g}")] if drop else []
    share, auc_limit = _LIMITS["fp16" if manifest.compression and manifest.precision == "fp32" else manifest.precision]
    differing = round((1 - parity.top1_agreement) * parity.photos)
    allowed = max(int(share * parity.photos), 1)  # any set may hold one near tie
    checks = [
        Check.at_most("queries", parity.median_query_error, QUERY_TOLERANCE[manifest.precision]),
        Check("top-1", differing <= allowed, f"{differing} of {parity.photos} photos differ, limit {allowed}"),
    ]
    # By the exact curve, because one photo can shift the whole published grid, and with it that AUC.
    if (gap := parity.exact_auc_gap) is not None and parity.photos >= _PHOTOS_TO_JUDGE_AUC:
        checks.append(Check("AUC", gap <= auc_limit, f"{100 * gap:.3f} points apart, limit {100 * auc_limit:g}"))
    return checks
