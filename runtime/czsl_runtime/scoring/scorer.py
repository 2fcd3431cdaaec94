"""The scoring rule that every method shares, and its numpy implementation, which is the reference for all others."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.metrics import BiasSweep
from czsl_core.types import Array, NamedPair, World
from czsl_core.vocabulary import Vocabulary, union
from czsl_runtime.scoring import pair_matrix
from czsl_runtime.scoring.confidence import Confidence
from czsl_runtime.scoring.rejection import Rejection

_CHUNK_SCORES = 1 << 23  # bounds the size of temporary arrays
# Up to this many times k, sorting a whole row is as fast as selecting its top k first.
_FULL_SORT_FACTOR = 32


@dataclass(frozen=True)
class Fusion:
    """The scoring rule: how an image's embeddings and the text embeddings give one score for each candidate pair.

    A method gives each image Q embeddings of width D, its *queries*. They are already divided by the temperature, and
    nothing here normalises or scales them or the text embeddings, so a dot product is a logit. Their order is:

        q[0], ..., q[pair_queries - 1]    the pair queries
        q_state, q_object                 only with `primitives`

    Each pair query is multiplied by the same matrix `pairs` [C, D], which is the method's `pair_vectors` for the C
    candidates:

        logit[i, c] = q[i] . pairs[c]

    With `primitives`, the method's `primitive_vectors` are `states` [S, groups, D] and `objects` [O, groups, D]. A word
    may have several embeddings, one in each group, and the two matrices may differ in their number of groups. One
    softmax runs over all words and groups, and a word's probability is the sum over its groups (HGRL's Eq. 21):

        p(s) = sum_g exp(q_state . states[s, g]) / sum_t sum_g exp(q_state . states[t, g])

    and likewise p(o). With one group, that is a plain softmax. The score of the candidate c = (s, o) is then:

        in `probability` space:   sum_i softmax(logit[i])[c] + p(s) * p(o)
        in `log` space:           sum_i logit[i, c] + log p(s) + log p(o)

    Without `primitives`, the terms in p are left out. With no pair queries, the sum over i is. At least one of the two
    must be there. The softmax runs over the C candidates, so in `probability` space a pair's score depends on which
    others are candidates. In `log` space it does not.

    `Scorer` then adds the unseen bias to each pair that had no training photos, the word biases to each pair with a
    word that was added after training, and the offset of a state whose recall is required. The highest total is the
    prediction.

    For example, `Fusion("log", 1, primitives=False)` is CLIP's rule: one dot product with each pair's embedding.

    Attributes:
        space: Whether probabilities or logits are summed.
        pair_queries: How many queries are multiplied by `pairs`.
        primitives: Whether two more queries score the state and the object separately.
    """

    space: Literal["probability", "log"]
    pair_queries: int
    primitives: bool

    @property
    def queries(self) -> int:
        """Q, the number of embeddings for each image."""
        primitive_queries = 2 if self.primitives else 0
        return self.pair_queries + primitive_queries


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores image embeddings against a set of candidate pairs. A candidate's index is called its column.

    Attributes:
        pairs: [C, 2], each candidate's state and object index.
        seen: [C], whether each had training photos.
        matrices: The text embeddings by name. See `Fusion`, and `pair_matrix` for the compressed forms.
        bias: The unseen bias, which is added to the scores of the candidates that are not `seen`.
        feasibility: The threshold under which pairs were dropped as infeasible, if any were.
        shortlist: How many candidates the scorer graph scores exactly, if not all. This class always scores all.
        confidence: Turns scores into probabilities, if it was calibrated.
        word_biases: What is added to a pair's score for its state [S] and for its object [O], besides `bias`.
        state_offsets: [S], what is added for its state to reach a required recall.
        rejection: Lowers the confidence of irrelevant images, if the model can tell them.
        listed: Whether the user listed the pairs that can exist, and the others were dropped.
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
    state_offsets: Array | None = None
    rejection: Rejection | None = None
    listed: bool = False

    @property
    def width(self) -> int:
        """D, the width of the embeddings."""
        # The residual's matrices are the only ones whose last axis may not be D.
        matrix = next(matrix for name, matrix in self.matrices.items() if not name.startswith("rest"))
        return int(matrix.shape[-1])

    @property
    def form(self) -> pair_matrix.ScorerForm:
        """How the pair matrix is stored."""
        return pair_matrix.form_of(self.matrices)

    @property
    def is_filtered(self) -> bool:
        """Whether pairs were dropped from the open world as impossible. A photo of one then counts as wrong."""
        return self.listed or self.feasibility is not None

    def scores(self, queries: Array, rough: bool = False) -> Array:
        """Apply the scoring rule to `queries` [B, Q, D], giving scores [B, C] without any bias.

        With `rough`, they are the approximate scores that a shortlist is picked by.
        """
        batch = len(queries)
        pair_queries = self.fusion.pair_queries
        in_log_space = self.fusion.space == "log"
        total = np.zeros((batch, len(self.pairs)), dtype=np.float32)

        if pair_queries:
            stacked = queries[:, :pair_queries].reshape(-1, self.width)  # so that the matrix is read once
            multiply = pair_matrix.rough_products if rough else pair_matrix.products
            logits = multiply(self.matrices, self.pairs, stacked).reshape(batch, pair_queries, len(self.pairs))
            terms = logits if in_log_space else np.exp(logits - _logsumexp(logits))
            total += terms.sum(axis=1)

        if self.fusion.primitives:
            states = _log_probabilities(queries[:, -2], self.matrices["states"])
            objects = _log_probabilities(queries[:, -1], self.matrices["objects"])
            joint = states[:, self.pairs[:, 0]] + objects[:, self.pairs[:, 1]]
            total += joint if in_log_space else np.exp(joint)
        return total

    def offsets(self) -> Array:
        """Return what is added to each candidate's score [C]: the unseen bias, and the offsets of its words."""
        return np.where(self.seen, 0.0, self.bias) + self._word_offsets()

    def confidences(self, scores: Array, queries: Array | None) -> Array:
        """Turn top `scores` [B, K], best first, into the probability [B, K] that each of those pairs is right.

        Each row sums to at most 1. This needs a `confidence`, and also `queries` [B, Q, D] if the rejection reads them.
        """
        assert self.confidence is not None
        confidences = self.confidence.of(scores)
        if self.rejection is None:
            return confidences
        return confidences * self.rejection.relevance(scores, queries)[:, None]

    def rank(
        self, queries: Array, top_k: int, offsets: Array | None = None, changes: Array | None = None
    ) -> tuple[Array, Array]:
        """Find the best scores of `queries` [N, Q, D] and their columns, each [N, min(top_k, C)] and best first.

        The scores include `offsets` [C], which are by default `self.offsets()`, and any `changes` [N, C].
        """
        if offsets is None:
            offsets = self.offsets()
        chunk_rows = max(_CHUNK_SCORES // len(self.pairs), 1)
        best_scores = []
        best_columns = []
        for start in range(0, max(len(queries), 1), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            scores = self.scores(queries[chunk]) + offsets
            if changes is not None:
                scores += changes[chunk]
            columns = scores.argmax(axis=1)[:, None] if top_k == 1 else _best_columns(scores, top_k)
            best_scores.append(np.take_along_axis(scores, columns, axis=1))
            best_columns.append(columns)
        return np.concatenate(best_scores), np.concatenate(best_columns)

    def graph_inputs(self, for_cpu: bool = False) -> dict[str, Array]:
        """Collect by name, as contiguous arrays, all that the scorer's graph may take besides the image embeddings.

        The residual is laid out for the GPU's graph, unless `for_cpu` is set.
        """
        inputs = {**self.matrices, "offsets": self.offsets().astype(np.float32)}
        if "rest" in inputs and not for_cpu:  # tensor cores read each candidate's values side by side
            inputs["rest"] = inputs["rest"].T
        if self.fusion.primitives or self.form != "dense":
            inputs["state_index"], inputs["object_index"] = self.pairs.T.astype(np.int32)
        return {name: np.ascontiguousarray(value) for name, value in inputs.items()}

    def columns(self, pairs: Array) -> Array:
        """Find the columns [n] of `pairs` [n, 2], which must all be candidates."""
        columns = self.vocabulary.locate(pairs, self.pairs)
        if (columns < 0).any():
            missing = pairs[columns.argmin()]
            example = " ".join(self.vocabulary.name(missing))
            raise CzslError(
                f"The bundle's {len(self.pairs)} candidates do not include '{example}'. "
                "Export the run with --world open, or add the pair with relabel."
            )
        return columns

    def narrowed(self, pairs: Array) -> "Scorer":
        """Keep only the candidates `pairs` [n, 2]. Unlike a restriction, this makes the softmaxes run over those alone.

        Any that were dropped as impossible stay dropped. If the scorer is not filtered, all must be candidates.
        """
        if self.is_filtered:
            pairs = pairs[self._is_candidate(pairs)]
        if np.array_equal(pairs, self.pairs):
            return self
        columns = self.columns(pairs)
        matrices = pair_matrix.select(self.matrices, columns)
        return dataclasses.replace(self, pairs=self.pairs[columns], seen=self.seen[columns], matrices=matrices)

    def sweep(self, queries: Array, labels: Array, max_k: int = 1, changes: Array | None = None) -> BiasSweep:
        """Evaluate `queries` [N, Q, D] against `labels` [N, 2] at every unseen bias, without holding all N x C scores.

        `max_k` is the largest k that top-k accuracy will be asked for, and `changes` [N, C] are added to the scores.
        """
        # A photo of a dropped pair still counts, as wrong: its pair gets a column that can never win.
        dropped = union(labels[~self._is_candidate(labels)])
        if not self.is_filtered:
            self.columns(dropped)  # raises if there are any
        pairs = np.concatenate([self.pairs, dropped])
        padding = (0, len(dropped))
        sweep = BiasSweep(pairs, np.pad(self.seen, padding), max_k)
        true_columns = self.vocabulary.locate(labels, pairs)

        chunk_rows = max(_CHUNK_SCORES // len(pairs), 1)
        for start in range(0, len(true_columns), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            scores = self.scores(queries[chunk])
            scores += self._word_offsets()
            if changes is not None:
                scores += changes[chunk]
            if len(dropped):
                scores = np.pad(scores, ((0, 0), padding), constant_values=-np.inf)
            sweep.add(scores, true_columns[chunk])
        return sweep

    def dropped(self) -> list[NamedPair]:
        """List the pairs that were dropped as infeasible, or for not being listed."""
        if not self.is_filtered:
            return []
        all_pairs = self.vocabulary.all_pairs()
        dropped = all_pairs[~self._is_candidate(all_pairs)]
        return [self.vocabulary.name(pair) for pair in dropped.tolist()]

    def _word_offsets(self) -> Array:
        offsets = np.zeros(len(self.pairs))
        if self.word_biases is not None:
            states, objects = self.word_biases
            offsets += states[self.pairs[:, 0]] + objects[self.pairs[:, 1]]
        if self.state_offsets is not None:
            offsets += self.state_offsets[self.pairs[:, 0]]
        return offsets

    def _is_candidate(self, pairs: Array) -> Array:
        return self.vocabulary.locate(pairs, self.pairs) >= 0


def _best_columns(scores: Array, top_k: int) -> Array:
    if scores.shape[1] <= _FULL_SORT_FACTOR * top_k:
        return np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    unordered = np.argpartition(-scores, top_k, axis=1)[:, :top_k]
    columns = np.sort(unordered, axis=1)  # so that ties keep the order of their columns
    order = _best_columns(np.take_along_axis(scores, columns, axis=1), top_k)
    return np.take_along_axis(columns, order, axis=1)


def _logsumexp(logits: Array) -> Array:
    peak = logits.max(axis=-1, keepdims=True)
    return peak + np.log(np.exp(logits - peak).sum(axis=-1, keepdims=True))


def _log_probabilities(query: Array, matrix: Array) -> Array:
    """Compute log p(word) [B, N] from embeddings [B, D] and a matrix [N, groups, D], as `Fusion` defines it."""
    words, groups, width = matrix.shape
    group_logits = query @ matrix.reshape(-1, width).T
    word_logits = _logsumexp(group_logits.reshape(-1, words, groups))[..., 0]
    return word_logits - _logsumexp(word_logits)


def protocol_scorer(scorer: Scorer, world: World, split_pairs: Array) -> Scorer:
    """Give a scorer the candidates that the standard evaluation protocol prescribes.

    The closed world is the training pairs and the evaluated split's, `split_pairs` [n, 2]. The open world is every
    pair.
    """
    if world == "closed":
        seen_pairs = scorer.pairs[scorer.seen]
        if scorer.feasibility is not None:  # a photo of a pair that it dropped counts as wrong
            split_pairs = split_pairs[scorer.vocabulary.locate(split_pairs, scorer.pairs) >= 0]
        return scorer.narrowed(union(seen_pairs, split_pairs))
    open_world_size = len(scorer.vocabulary.states) * len(scorer.vocabulary.objects)
    if not scorer.is_filtered and len(scorer.pairs) < open_world_size:
        raise CzslError(
            "This bundle holds a closed world. Leave out --world open, and read the figures as deployed, "
            "which cover all of its pairs. Or export the run with --world open."
        )
    return scorer
