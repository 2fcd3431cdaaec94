"""Checks a backend against the golden outputs that a bundle stores."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from czsl_core.types import Array
from czsl_runtime.backends.base import Backend, Outputs
from czsl_runtime.bundle import Bundle
from czsl_runtime.frame_size import FrameSize
from czsl_runtime.scoring.scorer import Scorer

# The allowed error of an image embedding, relative to its length. 0.05 is a cosine of 0.9987.
QUERY_TOLERANCE = {"fp32": 2e-3, "fp16": 5e-2, "int8": 0.25}
_SCORE_TOLERANCE = 1e-3
_QUANTIZED_SCORE_TOLERANCE = 2e-2
# The mean difference from Pillow's resize, in levels of 255.
_RESIZER_TOLERANCE = 0.5
_TEST_FRAME = FrameSize(640, 360)


@dataclass(frozen=True)
class Check:
    """The outcome of one check, with a `detail` to show to the user. An inconclusive check does not fail."""

    name: str
    passed: bool
    detail: str
    conclusive: bool = True

    @classmethod
    def at_most(cls, name: str, error: float, limit: float) -> "Check":
        """Compare an error with the largest that passes. NaN fails."""
        detail = f"error {error:.1e}, limit {limit:.2g}" if np.isfinite(error) else "the result is not finite"
        return cls(name, bool(error <= limit), detail)


def query_errors(actual: Array, expected: Array) -> Array:
    """Find each image's largest relative L2 error [N] between `actual` and `expected` embeddings [N, Q, D]."""
    distances = np.linalg.norm(actual - expected, axis=2)
    lengths = np.linalg.norm(expected, axis=2).clip(1e-12)
    return (distances / lengths).max(axis=1)


def check_backend(bundle: Bundle, backend: Backend) -> list[Check]:
    """Run a bundle's synthetic images on a backend that has it loaded, and check the outputs and any resizer.

    For a GPU, `bundle` is the view that `for_gpu` gives.
    """
    pixels = bundle.expected().pixels
    # An engine may use other kernels for one image. Preparing for a second size may also damage the first.
    runs = [backend.infer(batch, with_queries=True) for batch in (pixels, pixels[:1], pixels)]
    checks = check_outputs(bundle, runs)
    if gpu := backend.preprocessor:
        checks.append(check_resizer(bundle, _TEST_FRAME, lambda frame: gpu.download(*gpu.preprocess(frame, bgr=False))))
    return checks


def check_resizer(bundle: Bundle, size: FrameSize, resize: Callable[[Array], Array]) -> Check:
    """Compare a `resize` of one frame with Pillow's, on noise that only antialiasing averages out."""
    enlarged = Image.fromarray(bundle.expected().pixels[0]).resize((size.width, size.height))
    frame = np.asarray(enlarged) ^ np.random.default_rng(0).integers(0, 32, size.shape, dtype=np.uint8)
    difference = resize(frame).astype(float) - bundle.manifest.framing.load(frame)
    return Check.at_most("resizer", np.abs(difference).mean(), _RESIZER_TOLERANCE)


def check_outputs(bundle: Bundle, runs: list[Outputs]) -> list[Check]:
    """Check the image encoder, the scorer graph and the text matrices against the outputs that a bundle expects.

    Each of `runs` has embeddings, and is for the bundle's synthetic images or for the first few of them.
    """
    expected = bundle.expected()
    scorer = bundle.scorer
    encoder_errors = []
    ranking_errors = []
    for run in runs:
        expected_queries = expected.queries_of(bundle.encoder)[: len(run.scores)]
        encoder_errors.append(query_errors(run.require_queries(), expected_queries).max())
        ranking_errors.append(_ranking_error(run, scorer))
    numpy_scores = scorer.scores(expected.queries) + scorer.offsets()
    matrix_error = _score_error(numpy_scores, expected.scores)

    score_limit = _QUANTIZED_SCORE_TOLERANCE if scorer.form in ("fp16", "int8") else _SCORE_TOLERANCE
    return [
        Check.at_most("encoder", np.max(encoder_errors), QUERY_TOLERANCE[bundle.manifest.precision]),
        Check.at_most("scorer", np.max(ranking_errors), score_limit),
        Check.at_most("matrices", matrix_error, score_limit),
    ]


def _ranking_error(outputs: Outputs, scorer: Scorer) -> float:
    """Compare with numpy on the same embeddings: the scores must be the best ones, and belong to their columns."""
    if outputs.columns.min() < 0 or outputs.columns.max() >= len(scorer.pairs):
        return np.inf
    queries = outputs.require_queries()
    with np.errstate(invalid="ignore"):
        scores = scorer.scores(queries) + scorer.offsets()
        scores_of_columns = np.take_along_axis(scores, outputs.columns, axis=1)
        if scorer.shortlist is None:
            top_k = outputs.columns.shape[1]
            best_scores = -np.sort(-scores, axis=1)[:, :top_k]
            return _score_error(outputs.scores, np.stack([best_scores, scores_of_columns]))

        # Rounding errors decide what is last on a shortlist, so only its first half must have been scored.
        rough_scores = scorer.scores(queries, rough=True) + scorer.offsets()
        half = max(scorer.shortlist // 2, 1)
        first_half = np.argsort(-rough_scores, axis=1)[:, :half]
        first_half_scores = np.take_along_axis(scores, first_half, axis=1)
    best_score = np.maximum(first_half_scores.max(axis=1), scores_of_columns[:, 0])
    column_error = _score_error(outputs.scores, scores_of_columns)
    top1_error = _score_error(outputs.scores[:, 0], best_score)
    return max(column_error, top1_error)


def _score_error(actual: Array, expected: Array) -> float:
    """Find the largest error, which is relative for scores above 1 in size and absolute for the others."""
    errors = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
    return float(errors.max())
