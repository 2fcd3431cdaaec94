"""Assembles a bundle from a run, and keeps it only if it agrees with the run."""

import dataclasses
import math
import shutil
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.formatting import portable_name
from czsl_core.images.decoding import ImageSource
from czsl_core.io.tensors import save_arrays
from czsl_core.log import log
from czsl_core.options import Deployment
from czsl_core.types import Array, StrPath
from czsl_export.golden_outputs import expected_outputs, stable_test_images
from czsl_export.gpu_encoder import Reference, add_gpu_encoder
from czsl_export.graph.convolutions import convert_to_convolutions
from czsl_export.graph.encoder import EncoderGraph, encoder_graph
from czsl_export.graph.scorer import SCORER_VERSION, write_scorer_graphs
from czsl_export.inference.deployment import appearance_of, deployed_scorer
from czsl_export.inference.torch_backend import TorchBackend
from czsl_export.parity import Answers, Photos, check_parity, measure_parity, require_passed
from czsl_export.quantization.fp16 import convert_to_fp16
from czsl_export.quantization.int8 import convert_to_int8
from czsl_export.quantization.scorer_compression import compress
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.backends.registry import BACKENDS, backend_spec
from czsl_runtime.bundle import BUNDLE_FORMAT, ENCODER, Bundle, write_arrays
from czsl_runtime.calibration import FOLDS, PHOTOS, Calibration, HeldOut, calibrate, warn_of_weak_points
from czsl_runtime.frame_size import FrameSize
from czsl_runtime.manifest import Int8, Int8Form, Manifest, Precision
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.selfcheck import Check, check_backend
from czsl_runtime.session import Session
from czsl_train.model import Model
from czsl_train.run import Run

# How many photos activation ranges are measured on, at most.
_RANGE_PHOTOS = 64
_ADVICE = {"fp32": "", "fp16": " Try --precision fp32.", "int8": " Try --precision fp16."}


def export_bundle(
    run_folder: StrPath,
    out: StrPath,
    deployment: Deployment,
    precision: Precision | None,
    scorer_form: ScorerForm,
    backend: str | None,
    data: StrPath | None,
    force: bool,
) -> Manifest:
    """Carry out `czsl_export.export`, which documents the arguments, the result and the errors."""
    is_for_any_backend = precision is None and backend is None
    backend = backend or "onnx-cpu"
    int8_form = int8_form_for(backend)
    precision = precision or ("fp16" if backend_spec(backend).on_gpu else "fp32")
    if precision not in get_args(Precision):
        raise CzslError(f"The precision must be one of {', '.join(get_args(Precision))}, not '{precision}'.")
    if precision == "int8" and int8_form is None:
        raise CzslError(f"{backend} has no int8 kernels. Use --precision fp16, or --backend tensorrt.")
    if precision == "int8" and data is None:
        raise CzslError("int8 is calibrated and checked on your photos. Add --data.")
    run = Run.open(run_folder)
    BUNDLE_FORMAT.check_target(Path(out), force)
    parity_photos, range_photos = _choose_photos(run, data)
    if not parity_photos.images and len(run.validation().labels):
        log.warning("The run's photos are not on this machine, so only synthetic images check the bundle. Add --data.")

    model = Model.load(run)
    dense, calibration = deployed_scorer(run, model, deployment)
    writer = BundleWriter(run, model, dense, calibration, deployment, range_photos.images)
    with BUNDLE_FORMAT.staging(Path(out)) as folder:
        bundle = writer.write(folder, precision, scorer_form, int8_form, parity_photos)
        if is_for_any_backend:
            bundle = writer.add_gpu_encoder(bundle, writer.reference)
        warn_of_weak_points(bundle.scorer, bundle.manifest.calibration)
    return bundle.manifest


def int8_form_for(backend: str) -> Int8Form | None:
    """Find which kind of int8 graph a backend runs, or None if it has no int8 kernels."""
    if backend not in BACKENDS:
        raise CzslError(f"There is no backend '{backend}' to make a bundle for. Use {', '.join(BACKENDS)}.")
    return backend_spec(backend).int8_form


class BundleWriter:
    """Writes any number of bundles of one run, whose encoder it traces once.

    `dense` is the uncompressed scorer, to which `calibration` is already applied. Activation ranges for fp16 and int8
    are measured on `range_photos`. With none, fp16 has only the synthetic test images.

    Attributes:
        reference: The run's answers for the photos that parity was last measured on, if any.
    """

    def __init__(
        self,
        run: Run,
        model: Model,
        dense: Scorer,
        calibration: Calibration,
        deployment: Deployment,
        range_photos: Sequence[ImageSource],
    ) -> None:
        self._run = run
        self._model = model
        self._dense = dense
        self._calibration = calibration
        self._world = deployment.world
        self._range_photos = range_photos
        self._frame_size = FrameSize(*deployment.frame_size) if deployment.frame_size else None
        self.reference: Reference | None = None

    def write(
        self,
        folder: Path,
        precision: Precision,
        scorer_form: ScorerForm,
        int8_form: Int8Form | None,
        parity_photos: Photos | None = None,
    ) -> Bundle:
        """Write one bundle into an empty folder, and raise `CheckFailed` if on the CPU it disagrees with the run.

        An `int8_form` of "cpu" also lays fp32 out for a CPU. Parity is checked and recorded on any `parity_photos`.
        """
        scorer, manifest = self._write_graphs_and_arrays(folder, precision, scorer_form, int8_form)
        if parity_photos is None or not parity_photos.images:
            return finish_bundle(folder, manifest)
        return self._finish_with_parity(folder, scorer, manifest, parity_photos)

    def add_gpu_encoder(self, bundle: Bundle, reference: Reference | None) -> Bundle:
        """Give a CPU's bundle of this run, which is still in its staging folder, an encoder for GPUs."""
        if bundle.manifest.int8:
            _, queries = self._test_images
            dataclasses.replace(bundle.expected(), gpu_queries=queries).save(bundle.folder)
        return add_gpu_encoder(bundle, lambda path, precision: self._write_encoder(path, precision, None)[1], reference)

    def _write_graphs_and_arrays(
        self, folder: Path, precision: Precision, scorer_form: ScorerForm, int8_form: Int8Form | None
    ) -> tuple[Scorer, Manifest]:
        """Write every file but the manifest, which is returned with the bundle's scorer."""
        calibration = self._calibration
        scorer, compression = compress(self._dense, scorer_form, self._run.validation().queries)
        if compression:  # it shifts the scores
            scorer, calibration = calibrate(scorer, self._run.calibration_photos(), calibration.goal)

        int8, overflow_layers = self._write_encoder(folder / ENCODER, precision, int8_form)

        pixels, queries = self._test_images
        if int8:
            # The test images lie outside the ranges of real photos, so a device must match this graph's own result.
            encoder = cpu_session(folder / ENCODER, fuse=int8_form == "cpu")
            queries = encoder.run(None, {"pixels": pixels})[0]
            del encoder
        top_k = min(GRAPH_TOP_K, len(scorer.pairs))
        write_arrays(folder, scorer, expected_outputs(pixels, queries, scorer))
        write_scorer_graphs(folder, scorer, top_k)

        record = self._run.record
        save_arrays(folder / PHOTOS, vars(self._run.learned()))
        if self._run.has_folds:
            shutil.copyfile(self._run.folder / FOLDS, folder / FOLDS)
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
            scorer_version=SCORER_VERSION,
            frame_size=self._frame_size,
            listed_pairs=scorer.listed,
            has_folds=self._run.has_folds,
            appearance=appearance_of(self._run),
        )
        return scorer, manifest

    def _write_encoder(
        self, path: Path, precision: Precision, int8_form: Int8Form | None
    ) -> tuple[Int8 | None, tuple[str, ...]]:
        """Convert and save the encoder. Return its int8 record, and the layers that would overflow in fp16."""
        encoder = self._encoder.copy()
        int8 = None
        overflow_layers: tuple[str, ...] = ()
        if precision == "fp16":
            test_pixels, _ = self._test_images
            overflow_layers = convert_to_fp16(encoder, np.stack([*self._range_pixels, *test_pixels]))
        elif precision == "int8":
            assert int8_form is not None
            int8, overflow_layers = convert_to_int8(encoder, np.stack(self._range_pixels), int8_form)
            log.info("%d layers are int8, and %d stay in float", int8.layers, len(int8.float_layers))
        elif int8_form == "cpu":
            convert_to_convolutions(encoder)
        encoder.save(path)
        return int8, overflow_layers

    def _finish_with_parity(self, folder: Path, scorer: Scorer, manifest: Manifest, photos: Photos) -> Bundle:
        """Measure parity, write the manifest that records it, and open and check the finished bundle."""
        # Opening a bundle hashes all its files, so until the manifest is final the scorer in memory is used.
        matrices = {name: np.ascontiguousarray(matrix) for name, matrix in scorer.matrices.items()}
        draft = Bundle(folder.absolute(), manifest, {}, dataclasses.replace(scorer, matrices=matrices))
        with closing(Session.of(draft, "onnx-cpu")) as session:
            _require_passed(check_backend(draft, session.backend), manifest)
            manifest, validation = self._measure_parity(manifest, session, photos)
            bundle = draft.copy_with_manifest(folder, manifest, validation)

            # Check again, with the matrices and the bias as they were read back from the files.
            session.backend.set_offsets(bundle.scorer.offsets())
            _require_passed(check_backend(bundle, session.backend), manifest)
        return bundle

    def _measure_parity(self, manifest: Manifest, session: Session, photos: Photos) -> tuple[Manifest, HeldOut | None]:
        """Check parity with the run. Return the final manifest, and any queries and labels that the bundle keeps."""
        exported = Answers.of(session, photos)
        run_session = Session(manifest.framing, self._dense, TorchBackend(self._model, self._dense))
        reference = Answers.of(run_session, photos)
        self.reference = Reference(photos, reference.queries, reference)

        validation = None
        if manifest.int8 and photos.split:
            # Quantization shifts the scores, so the operating point is set on the int8 encoder's own queries.
            validation = photos.held_out(exported.queries)
            scorer, calibration = calibrate(session.scorer, validation, manifest.calibration.goal)
            exported = Answers.ranked(exported.backend, scorer, exported.queries)
            manifest = dataclasses.replace(manifest, calibration=calibration)

        parity = measure_parity(reference, exported, photos, manifest.world)
        _require_passed(check_parity(parity, manifest), manifest)
        return dataclasses.replace(manifest, parity=parity), validation

    @cached_property
    def _encoder(self) -> EncoderGraph:
        log.info("Exporting the encoder")
        return encoder_graph(self._model)

    @cached_property
    def _test_images(self) -> tuple[Array, Array]:
        return stable_test_images(self._model)

    @cached_property
    def _range_pixels(self) -> list[Array]:
        """Preprocess photos from all through the list, which is often sorted by label."""
        step = math.ceil(len(self._range_photos) / _RANGE_PHOTOS) or 1
        preprocessing = self._run.record.framing
        return [preprocessing.load(image) for image in self._range_photos[::step]]


def finish_bundle(folder: Path, manifest: Manifest) -> Bundle:
    """Write the manifest into a folder that has all other files, open the bundle, and self-check it on the CPU."""
    BUNDLE_FORMAT.write_index(folder, manifest)
    bundle = Bundle.open(folder)
    with closing(Session.of(bundle, "onnx-cpu")) as session:
        _require_passed(check_backend(bundle, session.backend), manifest)
    return bundle


def _choose_photos(run: Run, data: StrPath | None) -> tuple[Photos, Photos]:
    """Choose the photos for parity, and those for activation ranges."""
    if data is None:
        kept = Photos.kept_in(run)
        return kept, kept
    dataset = run.load_data(data)
    val = Photos.of(run.split(dataset, "val"), "val", run)
    if not dataset.splits["train"].paths:
        return val, val
    return val, Photos("train photos", run.split(dataset, "train").paths)


def _require_passed(checks: list[Check], manifest: Manifest) -> None:
    require_passed(checks, "The bundle disagrees with its run, so none was written: {}." + _ADVICE[manifest.precision])
