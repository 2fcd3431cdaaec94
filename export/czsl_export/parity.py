"""Measures how closely a bundle agrees with its run on real photos, and checks that against limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from czsl_core.data.dataset import Split
from czsl_core.images.decoding import ImageSource
from czsl_core.metrics import BiasSweep
from czsl_core.metrics.bootstrap import AucDrop
from czsl_core.types import Array
from czsl_runtime.bundle import Manifest, Parity
from czsl_runtime.scoring.scorer import Scorer, protocol_scorer
from czsl_runtime.selfcheck import QUERY_TOLERANCE, Check, query_errors
from czsl_runtime.session import Session
from czsl_train.run import Run


class _Limits(NamedTuple):
    """The share of photos whose top pair may differ, and how far AUC may move."""

    differing_share: float
    auc_gap: float


_LIMITS = {"fp32": _Limits(0.001, 0.0005), "fp16": _Limits(0.01, 0.003), "int8": _Limits(0.2, 0.02)}
# With fewer photos, a single near tie moves AUC by more than its limit.
_MIN_PHOTOS_FOR_AUC = 500


@dataclass(frozen=True)
class Photos:
    """The photos on which two models are compared.

    Attributes:
        source: Where they come from, in words.
        images: Their paths or pixels.
        split: Their labels, if they have any.
    """

    source: str
    images: Sequence[ImageSource]
    split: Split | None = None

    @classmethod
    def of(cls, split: Split, name: str) -> "Photos":
        """Take the photos of a split.

        Args:
            split: The split.
            name: Its name, such as "val".

        Returns:
            Its photos, with their labels.
        """
        return cls(f"{name} photos", split.paths, split)

    @classmethod
    def kept_in(cls, run: Run) -> "Photos":
        """Take the validation photos that a run keeps.

        Args:
            run: The run.

        Returns:
            The photos, without labels. There may be none.
        """
        return cls("photos kept in the run", list(run.validation().pixels))


@dataclass(frozen=True, eq=False)
class Answers:
    """A model's predictions for some photos.

    Attributes:
        backend: The name of the backend that computed them.
        scorer: The model's scorer.
        queries: The photos' queries [N, Q, D].
        top: Their top pairs [N, 2].
    """

    backend: str
    scorer: Scorer
    queries: Array
    top: Array

    @classmethod
    def of(cls, session: Session, photos: Photos) -> "Answers":
        """Predict as in deployment, through the backend's own scorer.

        Args:
            session: The loaded model.
            photos: The photos to run it on.

        Returns:
            Its predictions.

        Raises:
            ImageError: If a photo cannot be read.
        """
        outputs = session.infer_all(photos.images)
        top_pairs = session.scorer.pairs[outputs.columns[:, 0]]
        return cls(session.backend.name, session.scorer, outputs.require_queries(), top_pairs)

    @classmethod
    def ranked(cls, backend: str, scorer: Scorer, queries: Array) -> "Answers":
        """Predict from queries that are already computed.

        Args:
            backend: The name of the backend that computed them.
            scorer: The scorer that ranks the pairs.
            queries: The photos' queries [N, Q, D].

        Returns:
            The predictions.
        """
        _, columns = scorer.rank(queries, 1)
        return cls(backend, scorer, queries, scorer.pairs[columns[:, 0]])

    def closed_sweep(self, split: Split) -> BiasSweep:
        """Evaluate the queries in the closed world.

        Args:
            split: The labelled photos that the queries are from.

        Returns:
            The sweep over the unseen bias.
        """
        return protocol_scorer(self.scorer, "closed", split.pairs).sweep(self.queries, split.labels)


def measure_parity(run: Answers, bundle: Answers, photos: Photos) -> Parity:
    """Compare a bundle's predictions with its run's.

    Args:
        run: The run's predictions.
        bundle: The bundle's predictions.
        photos: The photos that both are for.

    Returns:
        The agreement of top pairs and of queries and, if the photos have labels, of closed-world AUC.
    """
    run_auc = None
    bundle_auc = None
    drop = None
    if photos.split is not None:
        run_sweep = run.closed_sweep(photos.split)
        bundle_sweep = bundle.closed_sweep(photos.split)
        run_auc = run_sweep.metrics().auc
        bundle_auc = bundle_sweep.metrics().auc
        drop = AucDrop.between(run_sweep, bundle_sweep)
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
    """Check measured parity against the limits for a bundle's precision, or an optimized bundle's budget.

    Args:
        parity: The measurements.
        manifest: The bundle's manifest.

    Returns:
        Each check that applies, passed or not.
    """
    if manifest.optimized:
        return _check_budget(parity.auc_drop, manifest.optimized.max_auc_drop)

    limits = _LIMITS[manifest.precision]
    if manifest.compression and manifest.precision == "fp32":
        limits = _LIMITS["fp16"]
    differing = round((1 - parity.top1_agreement) * parity.photos)
    allowed = max(int(limits.differing_share * parity.photos), 1)  # any set may hold one near tie
    checks = [
        Check.at_most("queries", parity.median_query_error, QUERY_TOLERANCE[manifest.precision]),
        Check("top-1", differing <= allowed, f"{differing} of {parity.photos} photos differ, limit {allowed}"),
    ]
    # By the exact curve, because one photo can shift the whole published grid, and with it that AUC.
    gap = parity.exact_auc_gap
    if gap is not None and parity.photos >= _MIN_PHOTOS_FOR_AUC:
        detail = f"{100 * gap:.3f} points apart, limit {100 * limits.auc_gap:g}"
        checks.append(Check("AUC", gap <= limits.auc_gap, detail))
    return checks


def _check_budget(drop: AucDrop | None, budget: float) -> list[Check]:
    """An optimized bundle is another model than its run, and only has to keep to the budget.

    Other photos may miss or meet the budget by chance, so a verdict needs the whole interval on one side of it.
    """
    if drop is None:
        return [Check("budget", True, "inconclusive: add --data, to measure the loss", conclusive=False)]
    is_over = drop.low > budget
    is_within = drop.high <= budget
    verdict = "over budget" if is_over else "within budget" if is_within else "inconclusive"
    loss = f"{100 * drop.value:.2f} points lost ({100 * drop.low:.2f} to {100 * drop.high:.2f})"
    return [Check("budget", not is_over, f"{verdict}: {loss}, budget {100 * budget:g}", is_over or is_within)]
