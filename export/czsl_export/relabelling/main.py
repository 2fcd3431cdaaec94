"""Gives a bundle another label set. Its encoder is copied unchanged, so its cached engine stays valid."""

import dataclasses
import math
import shutil
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from czsl_core.data import load_dataset, load_for_folds
from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.options import Goal
from czsl_core.types import Array, NamedPair, StrPath
from czsl_core.vocabulary import Vocabulary, label_key
from czsl_export.bundle_writer import finish_bundle
from czsl_export.golden_outputs import expected_outputs
from czsl_export.graph.scorer import SCORER_VERSION, write_scorer_graphs
from czsl_export.inference.extend_vocabulary import build_extended_scorer, load_with_vocabulary
from czsl_export.inference.load_model import open_source
from czsl_export.inference.torch_backend import TorchBackend
from czsl_export.quantization.scorer_compression import compress
from czsl_export.relabelling.label_set import read_label_set
from czsl_export.relabelling.new_words import calibrate_new_words, warn_of_new_words
from czsl_export.relabelling.recalibration import Recalibration
from czsl_export.verify import require_origin
from czsl_runtime.bundle import BUNDLE_FORMAT, ENCODER_FILES, FRONT, VALIDATION, Bundle, write_arrays
from czsl_runtime.calibration import FOLDS, PHOTOS, HeldOut
from czsl_runtime.calibration.distance import fit_distance
from czsl_runtime.calibration.operating_point import check_recall_photos
from czsl_runtime.manifest import AddedWords, Manifest, Relabelled
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.rejection import Rejection
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.session import Session
from czsl_train.label_text import descriptions_in
from czsl_train.model import Model
from czsl_train.run import Run

# How many of the bundle's pairs are encoded again to check that it comes from the run, at most.
_COMPARED_PAIRS = 64
_COPIED_FILES = {*ENCODER_FILES, VALIDATION, FRONT, FOLDS, PHOTOS}


def relabel_bundle(
    bundle: Bundle,
    run_folder: StrPath,
    named_pairs: StrPath | Iterable[NamedPair],
    out: Path,
    data: StrPath | None,
    scorer_form: ScorerForm | None,
    goal: Goal,
    force: bool,
) -> Manifest:
    """Carry out `czsl_export.relabel`, which documents the arguments, the result and the errors."""
    run = open_source(run_folder, bundle)
    BUNDLE_FORMAT.check_target(out, force)
    vocabulary, pairs, descriptions = read_label_set(named_pairs, run, bundle.manifest)
    trained = run.record.vocabulary
    all_words = trained.joined(bundle.manifest.vocabulary).joined(vocabulary)
    model = load_with_vocabulary(run, all_words, descriptions)
    _check_origin(bundle, run, model)

    new_words = vocabulary.beyond(trained)
    setup = model.method.setup
    understands_new_words = setup.aligned or setup.uses_offsets
    warn_of_new_words(new_words, understands_new_words)

    if data is None:
        held_out = _stored_validation(bundle, run, vocabulary)
    else:
        held_out = _encode_validation(bundle, run, vocabulary, data)
    goal = _inherited_goal(bundle, vocabulary, pairs).changed(goal)
    recalibration = Recalibration(model, vocabulary, pairs, held_out, goal)
    rejection = _inherited_rejection(bundle, run, has_new_words=bool(new_words.states or new_words.objects))
    scorer = dataclasses.replace(build_extended_scorer(model, vocabulary, pairs), rejection=rejection)
    scorer, calibration = recalibration.calibrate(scorer)

    # Word biases and compression each shift the scores, so the scorer is calibrated again after either.
    added_words = None
    if new_words.states or new_words.objects:
        word_biases = (0.0, 0.0)
        if understands_new_words and model.method.trains and scorer.fusion.space == "log":
            word_biases = calibrate_new_words(scorer, trained, held_out)
        if any(word_biases) or descriptions != descriptions_in(run.record.config):
            added_words = AddedWords(*word_biases, descriptions)
            scorer = dataclasses.replace(scorer, word_biases=added_words.biases(vocabulary, trained))
            scorer, calibration = recalibration.calibrate(scorer)
    scorer, compression = compress(scorer, scorer_form or bundle.scorer.form, recalibration.held_out.queries)
    if compression:
        scorer, calibration = recalibration.calibrate(scorer)
    check_recall_photos(calibration)
    goal = dataclasses.replace(goal, reject_distant=bundle.manifest.calibration.goal.reject_distant)
    calibration = dataclasses.replace(calibration, goal=goal)
    recalibration.warn(scorer, calibration)

    gpu_encoder = bundle.manifest.gpu_encoder
    has_every_pair = len(pairs) == len(vocabulary.states) * len(vocabulary.objects)
    manifest = dataclasses.replace(
        bundle.manifest,
        world="open" if has_every_pair else "closed",
        feasibility=None,
        listed_pairs=False,
        top_k=min(GRAPH_TOP_K, len(pairs)),
        calibration=calibration,
        parity=None,
        gpu_encoder=gpu_encoder and dataclasses.replace(gpu_encoder, parity=None),
        vocabulary=vocabulary,
        compression=compression,
        relabelled=Relabelled(trained, recalibration.held_out.photo_count, recalibration.is_borrowed),
        added_words=added_words,
        scorer_version=SCORER_VERSION,
    )
    return _write_with_same_encoder(bundle, scorer, manifest, out)


def _check_origin(bundle: Bundle, run: Run, model: Model) -> None:
    """Check, on a sample of the bundle's pairs, that it was exported from the run."""
    pairs = bundle.scorer.pairs
    step = math.ceil(len(pairs) / _COMPARED_PAIRS)
    scorer = build_extended_scorer(model, bundle.manifest.vocabulary, pairs[::step])
    require_origin(bundle, run, Session(run.record.framing, scorer, TorchBackend(model, scorer)))


def _inherited_goal(bundle: Bundle, vocabulary: Vocabulary, pairs: Array) -> Goal:
    """Take what the bundle's operating point was set for, but for the recall of a state that was dropped."""
    goal = bundle.manifest.calibration.goal
    states = {label_key(vocabulary.states[state]) for state in pairs[:, 0]}
    recall = {state: share for state, share in goal.recall.items() if label_key(state) in states}
    new_states = vocabulary.beyond(bundle.manifest.vocabulary).states
    for state in goal.recall.keys() - recall.keys():
        if new_states:
            raise CzslError(
                f"The bundle guarantees the recall of '{state}', which the pairs lack, and '{new_states[0]}' is new. "
                "If that is a misspelling, correct it. If not, drop the one state first, and then add the other."
            )
        log.info("No pair has the state '%s' now, so its recall is no longer required", state)
    return dataclasses.replace(goal, recall=recall, reject_distant=False)  # see _inherited_rejection


def _inherited_rejection(bundle: Bundle, run: Run, has_new_words: bool) -> Rejection:
    """Take the bundle's background, and the distance from all stored photos, since a few pairs' would reject others.

    What a new word names is far from every one of those, so then no distance counts.
    """
    rejection = bundle.scorer.rejection or Rejection()
    if not bundle.manifest.calibration.goal.reject_distant:
        return rejection
    distance = None if has_new_words else fit_distance(bundle.validation() or run.calibration_photos())
    return dataclasses.replace(rejection, distance=distance, marks_unsure=True)


def _stored_validation(bundle: Bundle, run: Run, vocabulary: Vocabulary) -> HeldOut:
    """Read the held-out queries that the bundle or else the run keeps, with their labels in `vocabulary`."""
    stored = bundle.validation()
    if stored is None and bundle.manifest.has_own_queries:
        raise CzslError("This bundle's encoder is not the run's, and it keeps no queries to calibrate on. Add --data.")
    return (stored or run.calibration_photos()).translated(vocabulary, run.record.vocabulary)


def _encode_validation(bundle: Bundle, run: Run, vocabulary: Vocabulary, data: StrPath) -> HeldOut:
    """Run the bundle on the validation photos of `data`, or with folds on all but its test photos."""
    dataset = load_for_folds(data) if run.has_folds else load_dataset(data)
    split = dataset.split("train") if run.has_folds else run.checked(dataset.split("val"), "val")
    with closing(Session.of(bundle, "onnx-cpu")) as session:
        queries = session.infer_all(split.paths).require_queries()
    return bundle.held_out(split, queries).translated(vocabulary, dataset.vocabulary)


def _write_with_same_encoder(bundle: Bundle, scorer: Scorer, manifest: Manifest, out: Path) -> Manifest:
    with BUNDLE_FORMAT.staging(out) as folder:
        for name in bundle.checksums.keys() & _COPIED_FILES:
            shutil.copyfile(bundle.folder / name, folder / name)
        expected = bundle.expected()
        scores = expected_outputs(expected.pixels, expected.queries, scorer).scores
        write_arrays(folder, scorer, dataclasses.replace(expected, scores=scores))
        write_scorer_graphs(folder, scorer, manifest.top_k)
        return finish_bundle(folder, manifest).manifest
