"""Builds the scorer that a run is deployed with: its candidate pairs, its operating point and its rejection."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from czsl_core.data.csv_reader import read_pairs
from czsl_core.errors import CzslError
from czsl_core.formatting import shortened_list
from czsl_core.images.discovery import find_photos
from czsl_core.images.prefetch import batched
from czsl_core.images.preprocess import Preprocessing
from czsl_core.log import log, track
from czsl_core.types import Array, StrPath, World
from czsl_core.vocabulary import Vocabulary, check_world, union
from czsl_runtime.scoring.calibration import Calibration, Goal, calibrate
from czsl_runtime.scoring.held_out import HeldOut
from czsl_runtime.scoring.rejection import Background, Rejection
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.inference.feasibility import keep_feasible
from czsl_train.run import Run

if TYPE_CHECKING:
    from czsl_train.model import Model

# A mean embedding gains little from more, and a run stores them.
_MAX_BACKGROUND_PHOTOS = 100
_BATCH = 8


@dataclass(frozen=True)
class Deployment:
    """What the user asked of a bundle. What is left out comes from the run.

    Attributes:
        world: "closed" for the pairs of the data set, or "open" for all that can exist.
        feasible: Whether to drop implausible pairs from the open world.
        pairs: A CSV of the pairs that can exist.
        background: A folder of photos of nothing relevant.
    """

    world: World = "open"
    feasible: bool = False
    pairs: StrPath | None = None
    background: StrPath | None = None
    goal: Goal = field(default_factory=Goal)

    def __post_init__(self) -> None:
        check_world(self.world, self.feasible)
        if self.pairs is not None and (self.world == "closed" or self.feasible):
            raise CzslError("--pairs says which pairs can exist, so it rules out --world closed and --feasible.")


def deployed_scorer(run: Run, model: "Model", deployment: Deployment) -> tuple[Scorer, Calibration]:
    """Choose a run's pairs, and calibrate their scorer on its stored held-out queries."""
    task = model.task
    pairs = model.candidates(deployment.world)
    is_listed = deployment.world == "open" and len(task.listed_pairs) > 0
    if deployment.pairs is not None:
        pairs = read_possible_pairs(Path(deployment.pairs), model.vocabulary, task.known_pairs)
        is_listed = True
    scorer = replace(model.build_scorer(pairs), listed=is_listed)

    held_out = run.calibration_photos()
    if deployment.feasible:
        scorer = keep_feasible(scorer, task, held_out, protected=union(task.known_pairs, task.listed_pairs))

    background = background_of(run, deployment)
    scorer = with_background(scorer, model, held_out, background)
    is_wanted = bool(run.record.config.reject_poor_fit) or (len(background) > 0 and model.method.setup.aligned)
    # A softmax says only how a pair compares with the others, and a pair's logit how well it fits.
    has_logits = scorer.fusion.space == "log" and scorer.fusion.pair_queries > 0
    goal = replace(deployment.goal, reject_poor_fit=is_wanted and has_logits)
    return calibrate(scorer, held_out, goal)


def background_of(run: Run, deployment: Deployment) -> Array:
    """Give the background photos [n, H, W, 3] that were asked for, or else those that the run keeps."""
    if deployment.background is None:
        return run.task().background
    return read_background(Path(deployment.background), run.record.framing)


def with_background(scorer: Scorer, model: "Model", held_out: HeldOut, background: Array) -> Scorer:
    """Teach a scorer to reject `background` photos [n, H, W, 3] of any size, if there are any.

    `held_out` has the same model's queries of relevant photos. The scorer must be calibrated afterwards.
    """
    if not len(background):
        return scorer
    if not len(held_out.labels):
        raise CzslError("Rejection is learned by comparing --background with labelled photos, and this run has none.")
    preprocessing = model.backbone.preprocessing
    batches = list(batched(background, _BATCH))
    queries = []
    for batch in track(batches, "Embedding the background", len(batches)):
        queries.append(model.encode(np.stack([preprocessing.load(image) for image in batch])))
    return replace(scorer, rejection=Rejection(background=Background.fit(held_out.queries, np.concatenate(queries))))


def read_background(folder: Path, preprocessing: Preprocessing) -> Array:
    """Load a folder's photos of nothing relevant as [n, H, W, 3], or an evenly spaced sample if there are many."""
    paths = find_photos(folder) if folder.is_dir() else []
    if not paths:
        raise CzslError(f"No photos were found in {folder}. Give --background a folder of photos.")
    if len(paths) > _MAX_BACKGROUND_PHOTOS:
        log.info("Using %d of the %d background photos", _MAX_BACKGROUND_PHOTOS, len(paths))
        paths = [paths[index] for index in np.linspace(0, len(paths) - 1, _MAX_BACKGROUND_PHOTOS).astype(int)]
    return np.stack([preprocessing.load(path) for path in paths])


def read_possible_pairs(path: Path, vocabulary: Vocabulary, known_pairs: Array) -> Array:
    """Read the pairs [C, 2] that can exist from a CSV of `state,object`, which must include `known_pairs` [n, 2]."""
    listing = read_pairs(path)
    named_pairs = listing.listed["test"]
    new_words = Vocabulary.of(named_pairs).beyond(vocabulary)
    if new_words.states or new_words.objects:
        names = shortened_list([*new_words.states, *new_words.objects])
        raise CzslError(f"{path} has words that the data lacks: {names}. Correct them, or add them later with relabel.")
    if listing.descriptions.states or listing.descriptions.objects:
        log.warning("The descriptions in %s are not used. Give them with the data, or as settings.", path)

    pairs = union(vocabulary.index(named_pairs))
    missing = known_pairs[vocabulary.locate(known_pairs, pairs) < 0]
    if len(missing):
        names = shortened_list([" ".join(vocabulary.name(pair)) for pair in missing])
        raise CzslError(f"{path} lacks pairs that the data has: {names}. Add them, or drop them later with relabel.")
    return pairs
