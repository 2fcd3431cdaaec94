"""Assembles a bundle from a run, and keeps it only if it agrees with the run."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np

from czsl_core.data import load_dataset
from czsl_core.errors import CheckFailed, CzslError
from czsl_core.formatting import portable_name
from czsl_core.images.preprocess import ImageSource
from czsl_core.log import log
from czsl_core.types import Array, StrPath, World
from czsl_core.vocabulary import check_world
from czsl_export.golden_outputs import expected_outputs, steady_pictures
from czsl_export.graph.encoder import EncoderGraph, encoder_graph
from czsl_export.graph.scorer import write_scorer_graphs
from czsl_export.parity import Answers, Photos, check_parity, measure_parity
from czsl_export.quantization.fp16 import convert_to_fp16
from czsl_export.quantization.int8 import convert_to_int8
from czsl_export.quantization.scorer_compression import compress
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.backends.registry import BACKENDS
from czsl_runtime.bundle import BUNDLE_FORMAT, ENCODER, Bundle, Int8Form, Manifest, Precision, write_arrays
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.selfcheck import Check, check_backend
from czsl_runtime.session import Session
from czsl_train.inference.torch_backend import TorchBackend, deployed_scorer
from czsl_train.model import Model
from czsl_train.run import Run

_RANGE_PHOTOS = 64


def export_bundle(
    run_folder: StrPath,
    out: StrPath,
    world: World,
    precision: Precision,
    scorer_form: ScorerForm,
    backend: str,
    data: StrPath | None,
    feasible: bool,
    force: bool,
) -> Manifest:
    check_world(world, feasible)
    if precision not in get_args(Precision):
        raise CzslError(f"The precision must be one of {', '.join(get_args(Precision))}, not '{precision}'.")
    form = int8_form(backend)
    if precision == "int8" and form is None:
        raise CzslError(f"{backend} has no int8 kernels. Use --precision fp16, or --backend tensorrt.")
    if precision == "int8" and data is None:
        raise CzslError("int8 is calibrated and checked on your photos. Add --data.")
    run = Run.open(run_folder)
    BUNDLE_FORMAT.check_target(Path(out), force)
    photos = examples = Photos.kept_in(run)
    if data is not None:
        dataset = load_dataset(data)
        photos = Photos.of(run.held_out(dataset, "val"), "val")
        examples = Photos.of(run.held_out(dataset, "train"), "train") if dataset.splits["train"].paths else photos
    if precision == "fp16" and not photos.images:
        raise CzslError("fp16 measures activations on real photos, and this run keeps none. Add --data.")

    model = Model.load(run)
    dense = deployed_scorer(run, model.build_scorer(model.candidates(world)), feasible)[0]
    bundler = Bundler(run, model, dense, world, examples.images)
    with BUNDLE_FORMAT.staging(Path(out)) as folder:
        bundle = bundler.write(folder, precision, scorer_form, form)
        return bundler.measure(bundle, photos).manifest if photos.images else bundle.manifest


def int8_form(backend: str) -> Int8Form | None:
    if backend not in BACKENDS:
        raise CzslError(f"There is no backend '{backend}' to make a bundle for. Use {', '.join(BACKENDS)}.")
    return "cpu" if backend == "onnx-cpu" else None if backend == "onnx-cuda" else "tensorrt"


class Bundler:
    """Writes any number of bundles of one run, which it traces once. Ranges are measured on `examples`."""

    def __init__(self, run: Run, model: Model, dense: Scorer, world: World, examples: Sequence[ImageSource]) -> None:
        self._run, self._model, self._world, self._examples = run, model, world, examples
        self._validation = run.validation()
        self._dense, self._calibration = dense.calibrated(self._validation.queries, self._validation.labels)

    def write(self, folder: Path, precision: Precision, scorer_form: ScorerForm, form: Int8Form | None) -> Bundle:
        """Into an empty folder."""
        record, validation, calibration = self._run.record, self._validation, self._calibration
        scorer, compression = compress(self._dense, scorer_form, validation.queries)
        if compression:
            scorer, calibration = scorer.calibrated(validation.queries, validation.labels)
        if calibration.uncalibrated:
            log.warning("The bias stays at 0, because in validation %s.", calibration.uncalibrated)

        encoder, overflow_layers, int8 = self._encoder.copy(), tuple[str, ...](), None
        if precision == "fp16":
            overflow_layers = convert_to_fp16(encoder, np.concatenate([self._spread, self._pictures[0]]))
            log.info("%d layers come near overflow and stay in fp32", len(overflow_layers))
        elif precision == "int8":
            assert form is not None
            int8, overflow_layers = convert_to_int8(encoder, self._spread, form)
            log.info("%d layers are int8, and %d are too sensitive", int8.layers, len(int8.float_layers))
        encoder.save(folder)
        del encoder

        top_k, (pixels, queries) = min(GRAPH_TOP_K, len(scorer.pairs)), self._pictures
        if int8:  # the pictures lie outside the ranges of real photos, so a device is held to this graph's own result
            queries = cpu_session(folder / ENCODER, fuse=form == "cpu").run(None, {"pixels": pixels})[0]
        write_arrays(folder, scorer, expected_outputs(pixels, queries, scorer))
        write_scorer_graphs(folder, scorer, top_k)
        manifest = Manifest(
            method=Path(record.config.method).name,
            backbone=portable_name(record.config.backbone),
            world=self._world,
            feasibility=scorer.feasibility,
            precision=precision,
            framing=record.framing,
            fusion=scorer.fusion,
            top_k=top_k,
            calibration=calibration,
            overflow_layers=overflow_layers,
            parity=None,
            vocabulary=record.vocabulary,
            int8=int8,
            compression=compression,
        )
        return sealed(folder, manifest)

    def measure(self, bundle: Bundle, photos: Photos) -> Bundle:
        """Record parity with the run, which must hold. int8 shifts scores, so its bias is calibrated anew."""
        dense, manifest, own = self._dense, bundle.manifest, None
        with closing(Session.of(bundle, "onnx-cpu")) as exported:
            ours = Answers.of(exported, photos)
        theirs = Answers.of(Session(manifest.framing, dense, TorchBackend(self._model, dense)), photos)
        if manifest.int8 and photos.split:
            own = ours.queries, photos.split.labels
            scorer, calibration = bundle.scorer.calibrated(*own)
            ours = Answers.ranked(ours.backend, scorer, ours.queries)
            manifest = dataclasses.replace(manifest, calibration=calibration)
        parity = measure_parity(theirs, ours, photos)
        _require(check_parity(parity, manifest), manifest)
        return bundle.copy_with_manifest(bundle.folder, dataclasses.replace(manifest, parity=parity), own)

    @cached_property
    def _encoder(self) -> EncoderGraph:
        log.info("Exporting the encoder")
        return encoder_graph(self._model)

    @cached_property
    def _pictures(self) -> tuple[Array, Array]:
        return steady_pictures(self._model)

    @cached_property
    def _spread(self) -> Array:
        """Photos from all through the list, which is often sorted by label."""
        step = -(-len(self._examples) // _RANGE_PHOTOS)
        return np.stack([self._run.record.framing.load(image) for image in self._examples[::step]])


def sealed(folder: Path, manifest: Manifest) -> Bundle:
    """Finish a bundle, which must give its expected outputs on the CPU."""
    BUNDLE_FORMAT.write_index(folder, manifest)
    bundle = Bundle.open(folder)
    with closing(Session.of(bundle, "onnx-cpu")) as exported:
        _require(check_backend(bundle, exported.backend), manifest)
    return bundle


def _require(checks: list[Check], manifest: Manifest) -> None:
    if failed := [f"{check.name} ({check.detail})" for check in checks if not check.passed]:
        advice = {"fp32": "", "fp16": " Try --precision fp32.", "int8": " Try --precision fp16."}[manifest.precision]
        raise CheckFailed(f"The bundle disagrees with its run, so none was written: {'; '.join(failed)}.{advice}")
