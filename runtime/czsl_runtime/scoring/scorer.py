"""The frozen form that every method shares, and the plain numpy scorer that all others are held to."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.metrics import BiasSweep, OperatingPoint
from czsl_core.types import Array, NamedPair, World
from czsl_core.vocabulary import Vocabulary, union
from czsl_runtime.scoring import pair_matrix
from czsl_runtime.scoring.confidence import GRAPH_TOP_K, CalibrationErrors, Confidence

_CHUNK_SCORES = 1 << 23
# Up to this many times the top k, sorting is as quick as selecting first.
_SORTED_WHOLE = 32


@dataclass(frozen=True)
class Fusion:
    """How an image's queries [Q, D] meet the text matrices. The queries already carry 1 / temperature.

    The first `pair_queries` meet `pairs` [C, D]. With `primitives`, the last two meet `states`
    [S, groups, D] and `objects` [O, groups, D]. In `probability` space, the score is the sum of each
    pair query's softmax, plus p(s) p(o). In `log` space, it is the sum of their products, plus
    log p(s) + log p(o).
    """

    space: Literal["probability", "log"]
    pair_queries: int
    primitives: bool

    @property
    def queries(self) -> int:
        return self.pair_queries + 2 * self.primitives


@dataclass(frozen=True)
class Calibration:
    """The chosen bias and its accuracy on validation. If none could be chosen, `uncalibrated` says why.

    `confidence` was fitted to the same photos, if there were any, and `errors` are what it leaves on them.
    """

    validation: OperatingPoint
    uncalibrated: str | None
    confidence: Confidence | None = None
    errors: CalibrationErrors | None = None


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores the candidates `pairs` [C, 2]. `bias` is added to those that are not `seen` [C].

    `feasibility` is the threshold under which pairs were dropped on purpose, if any were.
    The graph of a scorer with a `shortlist` scores only that many candidates exactly. This class scores all.
    `word_biases` are what a pair gains for its state [S] and for its object [O], whatever `bias` is.
    """

    fusion: Fusion
    vocabulary: Vocabulary
    pairs: Array
    seen: Array
    matrices: Mapping[str, Array]
    bias: float = 0.0
    feasibility: float | None = None
    shortlist: int | None = None
    confidence: Confidence | None = None
    word_biases: tuple[Array, Array] | None = None

    @property
    def width(self) -> int:
        return int(next(m for name, m in self.matrices.items() if not name.startswith("rest")).shape[-1])

    @property
    def form(self) -> pair_matrix.ScorerForm:
        return pair_matrix.form_of(self.matrices)

    def scores(self, queries: Array, rough: bool = False) -> Array:
        """[B, Q, D] to [B, C], before the bias. `rough` scores are those that draw up the shortlist."""
        batch, count, in_log_space = len(queries), self.fusion.pair_queries, self.fusion.space == "log"
        total = np.zeros((batch, len(self.pairs)), dtype=np.float32)
        if count:
            # Stacked, so that the matrix is read once.
            stacked = queries[:, :count].reshape(-1, self.width)
            products = pair_matrix.rough_products if rough else pair_matrix.products
            logits = products(self.matrices, self.pairs, stacked).reshape(batch, count, len(self.pairs))
            total += (logits if in_log_space else np.exp(logits - _logsumexp(logits))).sum(axis=1)
        if self.fusion.primitives:
            states = _log_probabilities(queries[:, -2], self.matrices["states"])
            objects = _log_probabilities(queries[:, -1], self.matrices["objects"])
            joint = states[:, self.pairs[:, 0]] + objects[:, self.pairs[:, 1]]
            total += joint if in_log_space else np.exp(joint)
        return total

    def offsets(self) -> Array:
        """What each candidate's score gains [C]."""
        return np.where(self.seen, 0.0, self.bias) + self._word_offsets()

    def _word_offsets(self) -> Array | float:
        if self.word_biases is None:
            return 0.0
        states, objects = self.word_biases
        return states[self.pairs[:, 0]] + objects[self.pairs[:, 1]]

    def rank(self, queries: Array, top_k: int, offsets: Array | None = None) -> tuple[Array, Array]:
        """The best scores with the bias, or with other `offsets`, and their columns, each [N, min(top_k, C)]."""
        offsets, rows = self.offsets() if offsets is None else offsets, max(_CHUNK_SCORES // len(self.pairs), 1)
        best, found = [], []
        for chunk in np.split(queries, range(rows, len(queries), rows)):
            scores = self.scores(chunk) + offsets
            found.append(scores.argmax(axis=1)[:, None] if top_k == 1 else _best_columns(scores, top_k))
            best.append(np.take_along_axis(scores, found[-1], axis=1))
        return np.concatenate(best), np.concatenate(found)

    def graph_inputs(self, for_cpu: bool = False) -> dict[str, Array]:
        """Everything that the scorer's ONNX graph takes besides the queries."""
        inputs = {**self.matrices, "offsets": self.offsets().astype(np.float32)}
        if "rest" in inputs and not for_cpu:  # tensor cores read each candidate's values side by side
            inputs["rest"] = inputs["rest"].T
        if self.fusion.primitives or self.form != "dense":
            inputs["state_index"], inputs["object_index"] = self.pairs.T.astype(np.int32)
        return {name: np.ascontiguousarray(value) for name, value in inputs.items()}

    def columns(self, pairs: Array) -> Array:
        columns = self.vocabulary.locate(pairs, self.pairs)
        if (columns < 0).any():
            example = " ".join(self.vocabulary.name(pairs[columns.argmin()]))
            raise CzslError(
                f"The bundle's {len(self.pairs)} candidates do not include '{example}'. "
                "Export the run with --world open, or add the pair with relabel."
            )
        return columns

    def narrowed(self, pairs: Array) -> "Scorer":
        """The same model over fewer candidates, whose softmaxes then run over those alone."""
        if self.feasibility is not None:
            pairs = pairs[self.vocabulary.locate(pairs, self.pairs) >= 0]
        if np.array_equal(pairs, self.pairs):
            return self
        columns = self.columns(pairs)
        matrices = pair_matrix.select(self.matrices, columns)
        return dataclasses.replace(self, pairs=self.pairs[columns], seen=self.seen[columns], matrices=matrices)

    def sweep(self, queries: Array, labels: Array, max_k: int = 1) -> BiasSweep:
        """Evaluate queries [N, Q, D] against labels [N, 2], never holding all N x C scores."""
        # A photo of a dropped pair still counts, as wrong: its pair gets a column that can never win.
        dropped = union(labels[self.vocabulary.locate(labels, self.pairs) < 0])
        if self.feasibility is None:
            self.columns(dropped)
        pairs, padding = np.concatenate([self.pairs, dropped]), (0, len(dropped))
        sweep, truth = BiasSweep(pairs, np.pad(self.seen, padding), max_k), self.vocabulary.locate(labels, pairs)
        rows = max(_CHUNK_SCORES // len(pairs), 1)
        for start in range(0, len(truth), rows):
            scores = self.scores(queries[start : start + rows])
            scores += self._word_offsets()
            if len(dropped):
                scores = np.pad(scores, ((0, 0), padding), constant_values=-np.inf)
            sweep.add(scores, truth[start : start + rows])
        return sweep

    def dropped(self) -> list[NamedPair]:
        """The pairs that were found infeasible."""
        if self.feasibility is None:
            return []
        every = self.vocabulary.all_pairs()
        return [self.vocabulary.name(pair) for pair in every[self.vocabulary.locate(every, self.pairs) < 0].tolist()]

    def calibrated(self, queries: Array, labels: Array, others: Array | None = None) -> tuple["Scorer", Calibration]:
        """A copy with the bias that gives the best harmonic mean on these validation queries, and its confidence.

        `others` are the queries of photos that show no candidate, which it is to be unsure of.
        """
        if not len(labels):
            uncalibrated = Calibration(OperatingPoint(0.0, None, None, None), "there are no photos")
            return dataclasses.replace(self, bias=0.0, confidence=None), uncalibrated
        curve = self.sweep(queries, labels).curve()
        scorer, errors = dataclasses.replace(self, bias=curve.best_bias()).with_confidence(queries, labels, others)
        return scorer, Calibration(curve.at(scorer.bias), curve.undefined_because(), scorer.confidence, errors)

    def with_confidence(
        self, queries: Array, labels: Array, others: Array | None
    ) -> tuple["Scorer", CalibrationErrors]:
        """A copy with a confidence that is fitted at the present bias."""
        scores, columns = self.rank(queries, GRAPH_TOP_K)
        hits = columns == self.vocabulary.locate(labels, self.pairs)[:, None]
        # In probability space, a pair with no evidence at all scores 0 or the bias.
        floors = () if self.fusion.space == "log" else sorted({0.0, self.bias})
        confidence = Confidence.fit(scores, hits, floors, None if others is None else self.rank(others, GRAPH_TOP_K)[0])
        errors = CalibrationErrors.of(confidence.of(scores), self.pairs[columns], labels)
        return dataclasses.replace(self, confidence=confidence), errors


def _best_columns(scores: Array, top_k: int) -> Array:
    if scores.shape[1] <= _SORTED_WHOLE * top_k:
        return np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    columns = np.sort(np.argpartition(-scores, top_k, axis=1)[:, :top_k], axis=1)
    return np.take_along_axis(columns, _best_columns(np.take_along_axis(scores, columns, axis=1), top_k), axis=1)


def _logsumexp(logits: Array) -> Array:
    peak = logits.max(axis=-1, keepdims=True)
    return peak + np.log(np.exp(logits - peak).sum(axis=-1, keepdims=True))


def _log_probabilities(query: Array, matrix: Array) -> Array:
    """HGRL's Eq. 21: [B, D] and [N, groups, D] to [B, N]."""
    names, groups, width = matrix.shape
    logits = _logsumexp((query @ matrix.reshape(-1, width).T).reshape(-1, names, groups))[..., 0]
    return logits - _logsumexp(logits)


def protocol_scorer(scorer: Scorer, world: World, split_pairs: Array) -> Scorer:
    """The closed world is the training pairs and the split's. The open world is every pair."""
    if world == "closed":
        return scorer.narrowed(union(scorer.pairs[scorer.seen], split_pairs))
    if scorer.feasibility is None and len(scorer.pairs) < len(scorer.vocabulary.states) * len(
        scorer.vocabulary.objects
    ):
        raise CzslError(
            "This bundle holds a closed world. Leave out --world open, and read the figures as deployed, "
            "which cover all of its pairs. Or export the run with --world open."
        )
    return scorer
