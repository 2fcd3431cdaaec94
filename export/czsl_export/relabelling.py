"""Gives a bundle other pairs. Its encoder is copied as it is, so the encoder's engine is found again."""

import dataclasses
import os
import shutil
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from czsl_benchmarks.models import open_source
from czsl_benchmarks.verification import same_text
from czsl_core.errors import CzslError
from czsl_core.files import StrPath
from czsl_core.progress import log
from czsl_core.readers import load_dataset
from czsl_core.readers.table import read_pairs
from czsl_core.vocabulary import Array, NamedPair, Vocabulary, checked_pair, union
from czsl_export.bundling import sealed
from czsl_export.compression import compress
from czsl_export.expected import expected_outputs
from czsl_export.scorer_graph import write_scorer_graphs
from czsl_runtime.bundle import (
    BUNDLE_FORMAT,
    ENCODER,
    ENCODER_DATA,
    FRONT,
    VALIDATION,
    Bundle,
    Manifest,
    Relabelled,
    write_arrays,
)
from czsl_runtime.confidence import GRAPH_TOP_K
from czsl_runtime.loaded import LoadedModel
from czsl_runtime.pair_matrix import ScorerForm
from czsl_runtime.selfcheck import QUERY_TOLERANCE, query_errors
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.widening import freeze_as, load_widened

_COMPARED_PAIRS, _FEW_PHOTOS, _NAMES_SHOWN = 64, 100, 20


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
    vocabulary, pairs = _label_set(named)
    trained = run.record.vocabulary
    model = load_widened(run, trained.joined(old.vocabulary).joined(vocabulary))
    _check_origin(bundle, run, model)
    _warn_of_new_words(vocabulary.beyond(trained), model.backbone.aligned)
    queries, labels = (
        _stored(bundle, run, vocabulary, pairs) if data is None else _measured(bundle, run, vocabulary, pairs, data)
    )

    scorer, calibration = freeze_as(model, vocabulary, pairs).calibrated(queries, labels)
    scorer, compression = compress(scorer, form or bundle.scorer.form, queries)
    if compression:
        scorer, calibration = scorer.calibrated(queries, labels)
    if not len(labels):
        log.warning("No validation photo shows these pairs, so the bias is 0 and there is no confidence. Add --data.")
    elif calibration.uncalibrated and 0 < scorer.seen.sum() < len(pairs):
        log.warning("The bias stays at 0, because in validation %s. Add some with --data.", calibration.uncalibrated)
    if 0 < len(labels) < _FEW_PHOTOS:
        log.warning("Only %d validation photos show these pairs, so the calibration is rough.", len(labels))

    manifest = dataclasses.replace(
        old,
        world="open" if len(pairs) == len(vocabulary.states) * len(vocabulary.objects) else "closed",
        feasibility=None,
        top_k=min(GRAPH_TOP_K, len(pairs)),
        calibration=calibration,
        parity=None,
        vocabulary=vocabulary,
        compression=compression,
        relabelled=Relabelled(trained, len(labels)),
    )
    with BUNDLE_FORMAT.staging(out) as folder:
        for name in bundle.checksums.keys() & {ENCODER, ENCODER_DATA, VALIDATION, FRONT}:
            shutil.copyfile(bundle.folder / name, folder / name)
        expected = bundle.expected()
        write_arrays(folder, scorer, expected_outputs(expected.pixels, expected.queries, scorer))
        write_scorer_graphs(folder, scorer, manifest.top_k)
        return sealed(folder, manifest).manifest


def _label_set(named: StrPath | Iterable[NamedPair]) -> tuple[Vocabulary, Array]:
    listed = (
        read_pairs(Path(named)).listed["test"]
        if isinstance(named, (str, os.PathLike))
        else [checked_pair(pair) for pair in named]
    )
    if not listed:
        raise CzslError("A bundle needs at least one pair.")
    vocabulary = Vocabulary.of(listed)
    return vocabulary, union(vocabulary.index(listed))


def _check_origin(bundle: Bundle, run: Run, model: Model) -> None:
    """Another run's text would not fit this encoder, and another's queries would miscalibrate it."""
    pairs = bundle.scorer.pairs[:: -(-len(bundle.scorer.pairs) // _COMPARED_PAIRS)]
    fits = same_text(freeze_as(model, bundle.scorer.vocabulary, pairs), bundle.scorer.narrowed(pairs)).passed
    if fits and not bundle.manifest.has_own_queries:
        expected = bundle.expected()
        fits = run.record.framing == bundle.manifest.framing and bool(
            query_errors(model.encode(expected.pixels), expected.queries).max() <= QUERY_TOLERANCE["fp32"]
        )
    if not fits:
        raise CzslError(f"{bundle.folder} was not exported from {run.folder}. Give --run the one that it was.")


def _warn_of_new_words(new: Vocabulary, aligned: bool) -> None:
    advice = "evaluate on photos of them before you rely on them"
    if not aligned:
        advice = "train with photos of them: with any backbone but CLIP, such words are hardly ever named rightly"
    for kind, names in (("states", new.states), ("objects", new.objects)):
        if names:
            log.warning(
                "These %s were not trained, and have only the text tower's reading of their names: %s. "
                "Check their spelling, and %s.",
                kind,
                ", ".join(names[:_NAMES_SHOWN]) + (f", ... ({len(names)})" if len(names) > _NAMES_SHOWN else ""),
                advice,
            )


def _stored(bundle: Bundle, run: Run, vocabulary: Vocabulary, pairs: Array) -> tuple[Array, Array]:
    """The kept validation queries that show one of `pairs`, and their labels in `vocabulary`."""
    kept = bundle.validation()
    if kept is None and bundle.manifest.has_own_queries:
        raise CzslError("This bundle's encoder is not the run's, and it keeps no queries to calibrate on. Add --data.")
    if kept is None:
        validation = run.validation()
        kept = validation.queries, validation.labels
    labels = vocabulary.translated(kept[1], run.record.vocabulary)
    rows = np.flatnonzero(vocabulary.locate(labels, pairs) >= 0)
    return kept[0][rows], labels[rows]


def _measured(bundle: Bundle, run: Run, vocabulary: Vocabulary, pairs: Array, data: StrPath) -> tuple[Array, Array]:
    photos = run.checked(load_dataset(data).split_within("val", vocabulary, pairs), "val")
    with closing(LoadedModel.of(bundle, "onnx-cpu")) as loaded:
        return loaded.infer_all(photos.paths).require_queries(), photos.labels
