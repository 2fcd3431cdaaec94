"""Gives a bundle other pairs. Its encoder is copied as it is, so the encoder's engine is found again."""

import dataclasses
import os
import shutil
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from czsl_core.data import load_dataset
from czsl_core.data.csv_reader import read_pairs
from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.types import Array, NamedPair, StrPath
from czsl_core.vocabulary import Descriptions, Vocabulary, checked_pair, union
from czsl_export.bundle_writer import sealed
from czsl_export.golden_outputs import expected_outputs
from czsl_export.graph.scorer import write_scorer_graphs
from czsl_export.quantization.scorer_compression import compress
from czsl_export.relabelling.new_words import calibrate_new_words
from czsl_export.relabelling.recalibration import Recalibration
from czsl_export.verify import require_origin
from czsl_runtime.bundle import (
    BUNDLE_FORMAT,
    ENCODER,
    ENCODER_DATA,
    FRONT,
    VALIDATION,
    AddedWords,
    Bundle,
    Manifest,
    Relabelled,
    write_arrays,
)
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.session import Session
from czsl_train.inference.extend_vocabulary import build_extended_scorer, load_with_vocabulary
from czsl_train.inference.load_model import open_source
from czsl_train.inference.torch_backend import TorchBackend
from czsl_train.label_text import check_descriptions, descriptions_in, phrases_of, with_descriptions
from czsl_train.run import Run

_COMPARED_PAIRS, _NAMES_SHOWN = 64, 20


def relabel_bundle(
    bundle: Bundle,
    run_folder: StrPath,
    named: StrPath | Iterable[NamedPair],
    out: Path,
    data: StrPath | None,
    form: ScorerForm | None,
    force: bool,
) -> Manifest:
    run, old = open_source(run_folder, bundle), bundle.manifest
    BUNDLE_FORMAT.check_target(out, force)
    vocabulary, pairs, descriptions = _label_set(named, run, old)
    trained = run.record.vocabulary
    new_words = vocabulary.beyond(trained)
    model = load_with_vocabulary(run, trained.joined(old.vocabulary).joined(vocabulary), descriptions)
    sample = build_extended_scorer(
        model, old.vocabulary, bundle.scorer.pairs[:: -(-len(bundle.scorer.pairs) // _COMPARED_PAIRS)]
    )
    require_origin(bundle, run, Session(run.record.framing, sample, TorchBackend(model, sample)))
    setup = model.method.setup
    reads_new_words = setup.aligned or setup.uses_offsets
    _warn_of_new_words(new_words, reads_new_words)
    queries, labels = _stored(bundle, run, vocabulary) if data is None else _measured(bundle, run, vocabulary, data)

    photos = Recalibration(model, vocabulary, pairs, queries, labels)
    scorer, calibration = photos.calibrated(build_extended_scorer(model, vocabulary, pairs))
    added = None
    if new_words.states or new_words.objects:
        biases = (0.0, 0.0)
        if reads_new_words and model.method.trains and scorer.fusion.space == "log":
            biases = calibrate_new_words(scorer, trained, queries, labels)
        if any(biases) or descriptions != descriptions_in(run.record.config):
            added = AddedWords(*biases, descriptions)
            scorer = dataclasses.replace(scorer, word_biases=added.biases(vocabulary, trained))
            scorer, calibration = photos.calibrated(scorer)
    scorer, compression = compress(scorer, form or bundle.scorer.form, photos.queries)
    if compression:
        scorer, calibration = photos.calibrated(scorer)
    photos.warn(calibration)

    manifest = dataclasses.replace(
        old,
        world="open" if len(pairs) == len(vocabulary.states) * len(vocabulary.objects) else "closed",
        feasibility=None,
        top_k=min(GRAPH_TOP_K, len(pairs)),
        calibration=calibration,
        parity=None,
        vocabulary=vocabulary,
        compression=compression,
        relabelled=Relabelled(trained, len(photos.labels), photos.is_borrowed),
        added_words=added,
    )
    with BUNDLE_FORMAT.staging(out) as folder:
        for name in bundle.checksums.keys() & {ENCODER, ENCODER_DATA, VALIDATION, FRONT}:
            shutil.copyfile(bundle.folder / name, folder / name)
        expected = bundle.expected()
        write_arrays(folder, scorer, expected_outputs(expected.pixels, expected.queries, scorer))
        write_scorer_graphs(folder, scorer, manifest.top_k)
        return sealed(folder, manifest).manifest


def _label_set(named: StrPath | Iterable[NamedPair], run: Run, old: Manifest) -> tuple[Vocabulary, Array, Descriptions]:
    """The run's other names stay in the vocabulary. Their share of each softmax is what marks a photo of them."""
    if isinstance(named, (str, os.PathLike)):
        listing = read_pairs(Path(named))
        listed, given = listing.listed["test"], listing.descriptions
    else:
        listed, given = [checked_pair(pair) for pair in named], Descriptions()
    if not listed:
        raise CzslError("A bundle needs at least one pair.")
    vocabulary = Vocabulary.of([*listed, *map(run.record.vocabulary.name, run.task().known_pairs.tolist())])
    check_descriptions(vocabulary, given)
    return vocabulary, union(vocabulary.index(listed)), _all_descriptions(given, run, old)


def _all_descriptions(given: Descriptions, run: Run, old: Manifest) -> Descriptions:
    """Those of the run, of the bundle and `given`, which may not change the reading of a word that the bundle has."""
    before = with_descriptions(run.record.config, old.added_words.descriptions if old.added_words else Descriptions())
    after = with_descriptions(before, given)
    phrases = [phrases_of(old.vocabulary, config) for config in (before, after)]
    names = (words.states + words.objects for words in (old.vocabulary, *phrases))
    for name, was, would_be in zip(*names, strict=True):
        if was != would_be:
            raise CzslError(
                f"The bundle already reads {name!r} as {was!r}, and only new words can be described. "
                "Remove its description, or train again with it."
            )
    return descriptions_in(after)


def _warn_of_new_words(new: Vocabulary, reads_new_words: bool) -> None:
    advice = "evaluate on photos of them before you rely on them"
    if not reads_new_words:
        advice = "train with photos of them: without an image-text backbone, such words are hardly ever named rightly"
    for kind, names in (("states", new.states), ("objects", new.objects)):
        if names:
            log.warning(
                "These %s were not trained, and have only the text tower's reading of their names: %s. "
                "Check their spelling, and %s.",
                kind,
                ", ".join(names[:_NAMES_SHOWN]) + (f", ... ({len(names)})" if len(names) > _NAMES_SHOWN else ""),
                advice,
            )


def _stored(bundle: Bundle, run: Run, vocabulary: Vocabulary) -> tuple[Array, Array]:
    """The kept validation queries, and their labels in `vocabulary`."""
    kept = bundle.validation()
    if kept is None and bundle.manifest.has_own_queries:
        raise CzslError("This bundle's encoder is not the run's, and it keeps no queries to calibrate on. Add --data.")
    if kept is None:
        validation = run.validation()
        kept = validation.queries, validation.labels
    return kept[0], vocabulary.translated(kept[1], run.record.vocabulary)


def _measured(bundle: Bundle, run: Run, vocabulary: Vocabulary, data: StrPath) -> tuple[Array, Array]:
    dataset = load_dataset(data)
    photos = run.checked(dataset.split("val"), "val")
    with closing(Session.of(bundle, "onnx-cpu")) as loaded:
        queries = loaded.infer_all(photos.paths).require_queries()
    return queries, vocabulary.translated(photos.labels, dataset.vocabulary)
