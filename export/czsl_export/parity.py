"""Measures how closely a bundle agrees with its run on real photos, and checks that against limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from czsl_core.data.dataset import Split
from czsl_core.errors import CheckFailed
from czsl_core.images.decoding import ImageSource
from czsl_core.metrics import BiasSweep
from czsl_core.metrics.bootstrap import AucDrop
from czsl_core.metrics.intervals import wilson_interval
from czsl_core.types import Array, World
from czsl_runtime.calibration import HeldOut, StoredModel
from czsl_runtime.manifest import Manifest, Optimized, Parity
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
        split: Their labels, if they have any.
        model: The run or bundle that knows which of them it trained on.
    """

    source: str
    images: Sequence[ImageSource]
    split: Split | None = None
    model: StoredModel | None = None

    @classmethod
    def of(cls, split: Split, name: str, model: StoredModel) -> "Photos":
        """Take the photos and labels of the split called `name`."""
        kind = "out-of-fold" if model.is_out_of_fold(split) else name
        return cls(f"{kind} photos", split.paths, split, model)

    @classmethod
    def kept_in(cls, run: Run) -> "Photos":
        """Take the validation photos that a run keeps or can still find, without labels. There may be none."""
        return cls("of the run's photos", run.sample_photos())

    def held_out(self, queries: Array) -> HeldOut:
        """Join the labels with a model's `queries` [N, Q, D] of these photos, to calibrate or evaluate on."""
        assert self.split is not None
        return self.model.held_out(self.split, queries) if self.model else HeldOut.of(queries, self.split.labels)


@dataclass(frozen=True, eq=False)
class Answers:
    """A model's predictions for some photos: their `queries` [N, Q, D] and their `top` pairs [N, 2]."""

    backend: str
    scorer: Scorer
    queries: Array
    top: Array

    @classmethod
    def of(cls, session: Session, photos: Photos) -> "Answers":
        """Predict as in deployment, through the backend's own scorer."""
        outputs = session.infer_all(photos.images)
        top_pairs = session.scorer.pairs[outputs.columns[:, 0]]
        return cls(session.backend.name, session.scorer, outputs.require_queries(), top_pairs)

    @classmethod
    def ranked(cls, backend: str, scorer: Scorer, queries: Array) -> "Answers":
        """Predict from `queries` [N, Q, D] that `backend` has already computed."""
        _, columns = scorer.rank(queries, 1)
        return cls(backend, scorer, queries, scorer.pairs[columns[:, 0]])

    def first(self, count: int) -> "Answers":
        """Keep the predictions for the first `count` photos."""
        return Answers(self.backend, self.scorer, self.queries[:count], self.top[:count])

    def agreement(self, other: "Answers") -> float:
        """Compute the share of photos for which another model has the same top pair."""
        return float((self.top == other.top).all(axis=1).mean())

    def sweep(self, photos: Photos, world: World) -> BiasSweep:
        """Evaluate the queries by the standard protocol, on the labelled `photos` that they are from."""
        assert photos.split is not None
        return photos.held_out(self.queries).sweep(protocol_scorer(self.scorer, world, photos.split.pairs))


def measure_parity(run: Answers, bundle: Answers, photos: Photos, world: World) -> Parity:
    """Compare a bundle's top pairs and queries with its run's, and its AUC if the photos have labels.

    AUC is compared in the closed world, and in the open one too if that is the bundle's `world`.
    """
    run_auc = None
    bundle_auc = None
    drop = None
    open_drop = None
    if photos.split is not None:
        run_sweep = run.sweep(photos, "closed")
        bundle_sweep = bundle.sweep(photos, "closed")
        run_auc = run_sweep.metrics().auc
        bundle_auc = bundle_sweep.metrics().auc
        drop = AucDrop.between(run_sweep, bundle_sweep)
        if world == "open":
            open_drop = AucDrop.between(run.sweep(photos, world), bundle.sweep(photos, world))
    return Parity(
        backend=bundle.backend,
        photos=len(bundle.top),
        source=photos.source,
        top1_agreement=bundle.agreement(run),
        median_query_error=float(np.median(query_errors(bundle.queries, run.queries))),
        run_auc=run_auc,
        bundle_auc=bundle_auc,
        exact_auc_gap=abs(drop.value) if drop and run_auc is not None else None,
        auc_drop=drop,
        open_auc_drop=open_drop,
    )


def check_parity(parity: Parity, manifest: Manifest) -> list[Check]:
    """Check measured parity against the limits for a bundle's precision, or an optimized bundle's budget."""
    if manifest.optimized:
        return _check_budget(parity, manifest.optimized)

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


def require_passed(checks: Sequence[Check], message: str) -> None:
    """Raise CheckFailed if any check failed. Those that did take the place of `{}` in the message."""
    failed = [f"{check.name} ({check.detail})" for check in checks if not check.passed]
    if failed:
        raise CheckFailed(message.format("; ".join(failed)))


def _check_budget(parity: Parity, optimized: Optimized) -> list[Check]:
    """An optimized bundle is another model than its run, and only has to keep to the budget."""
    checks = []
    if optimized.min_agreement is not None:
        low, high = wilson_interval(parity.top1_agreement, parity.photos)
        least = optimized.min_agreement
        measured = f"{100 * parity.top1_agreement:.1f}% agree ({100 * low:.1f} to {100 * high:.1f})"
        is_within = parity.top1_agreement >= least
        checks.append(_verdict("agreement", is_within, low >= least, f"{measured}, budget {100 * least:g}"))
    if optimized.auc_drop is None:  # it was chosen without labels, so it had no budget of AUC
        return checks

    # A relabelled bundle may have no open world any more.
    drop = (optimized.world == "open" and parity.open_auc_drop) or parity.auc_drop
    if drop is None:
        return [*checks, Check("budget", True, "inconclusive: add --data, to measure the loss", conclusive=False)]
    budget = optimized.max_auc_drop
    loss = f"{100 * drop.value:.2f} points lost ({100 * drop.low:.2f} to {100 * drop.high:.2f})"
    detail = f"{loss}, budget {100 * budget:g}"
    return [*checks, _verdict("budget", drop.value <= budget, drop.high <= budget, detail)]


def check_recalls(answers: Answers, photos: Photos, required: Mapping[str, float]) -> list[Check]:
    """Check each state's required recall, as deployed, on those of the labelled photos that show it."""
    rows = photos.held_out(answers.queries).as_deployed(answers.scorer)
    _, columns = rows.rank(answers.scorer, 1)
    checks = []
    for name, least in required.items():
        state = answers.scorer.vocabulary.find("state", name)
        is_recalled = answers.scorer.pairs[columns[rows.labels[:, 0] == state, 0], 0] == state
        if not len(is_recalled):
            checks.append(Check(f"recall of {name}", True, "inconclusive: no photo shows it", conclusive=False))
            continue
        recall = float(is_recalled.mean())
        low, high = wilson_interval(recall, len(is_recalled))
        detail = f"{100 * recall:.1f}% recalled ({100 * low:.1f} to {100 * high:.1f}), required {100 * least:g}"
        checks.append(_verdict(f"recall of {name}", recall >= least, low >= least, detail))
    return checks


def _verdict(name: str, is_within: bool, is_surely_within: bool, detail: str) -> Check:
    """Judge by what was measured. A pass is inconclusive while its interval reaches past the limit."""
    if not is_within:
        return Check(name, False, f"over budget: {detail}")
    return Check(name, True, f"{'within budget' if is_surely_within else 'inconclusive'}: {detail}", is_surely_within)
