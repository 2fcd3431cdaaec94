"""Assembles a bundle from a run, and keeps it only if it agrees with the run."""

import dataclasses
from contextlib import closing
from pathlib import Path
from typing import get_args

import numpy as np
import onnx

from czsl_benchmarks.parity import Photos, judge_parity, measure_parity
from czsl_core.errors import CheckFailed, CzslError
from czsl_core.files import StrPath
from czsl_core.progress import log
from czsl_core.readers import load_dataset
from czsl_core.vocabulary import Array, World, check_world
from czsl_export.encoder_graph import encoder_graph
from czsl_export.expected import expected_outputs
from czsl_export.half import convert_to_half
from czsl_export.scorer_graph import scorer_graph
from czsl_runtime.bundle import BUNDLE_FORMAT, SCORER, Bundle, Manifest, Parity, Precision, write_arrays
from czsl_runtime.predictor import LoadedModel
from czsl_runtime.selfcheck import check_backend
from czsl_train.eager import Eager, deployed_scorer
from czsl_train.model import Model
from czsl_train.run import Run

_TOP_K = 16
_RANGE_PHOTOS = 128


def export_bundle(
    run_folder: StrPath,
    out: StrPath,
    world: World,
    precision: Precision,
    data: StrPath | None,
    feasible: bool,
    force: bool,
) -> Manifest:
    check_world(world, feasible)
    if precision not in get_args(Precision):
        raise CzslError(f"The precision must be one of {', '.join(get_args(Precision))}, not '{precision}'.")
    run = Run.open(run_folder)
    BUNDLE_FORMAT.check_target(Path(out), force)
    record = run.record
    photos = Photos.kept_in(run) if data is None else Photos.of(load_dataset(data), "val", record.vocabulary)
    if precision == "fp16" and not photos.images:
        raise CzslError("fp16 measures activations on real photos, and this run keeps none. Add --data.")

    model = Model.load(run)
    scorer, calibration = deployed_scorer(run, model.freeze(model.candidates(world)), feasible)
    if calibration.uncalibrated:
        log.warning("The bias stays at 0, because in validation %s.", calibration.uncalibrated)
    reference = LoadedModel(record.framing, scorer, Eager(model, scorer))
    top_k = min(_TOP_K, len(scorer.pairs))

    with BUNDLE_FORMAT.staging(Path(out)) as folder:
        expected = expected_outputs(model, scorer)
        log.info("Exporting the encoder")
        encoder, overflow_layers = encoder_graph(model), tuple[str, ...]()
        if precision == "fp16":
            pixels = np.concatenate([_spread(photos, reference), expected.pixels])
            overflow_layers = convert_to_half(encoder, pixels)
            log.info("%d layers come near overflow and stay in fp32", len(overflow_layers))
        encoder.save(folder)
        del encoder
        onnx.save(scorer_graph(scorer, top_k), folder / SCORER)
        write_arrays(folder, scorer, expected)
        manifest = Manifest(
            method=Path(record.config.method).name,
            backbone=_portable(record.config.backbone),
            world=world,
            feasibility=scorer.feasibility,
            precision=precision,
            framing=record.framing,
            fusion=scorer.fusion,
            top_k=top_k,
            calibration=calibration,
            overflow_layers=overflow_layers,
            parity=None,
            vocabulary=record.vocabulary,
        )
        BUNDLE_FORMAT.seal(folder, manifest)
        manifest = dataclasses.replace(manifest, parity=_check(Bundle.open(folder), reference, photos))
        BUNDLE_FORMAT.seal(folder, manifest)
    return manifest


def _portable(backbone: str) -> str:
    return Path(backbone).name if Path(backbone).is_absolute() else backbone


def _spread(photos: Photos, model: LoadedModel) -> Array:
    """Photos from all through the list, which is often sorted by label."""
    step = -(-len(photos.images) // _RANGE_PHOTOS)
    return np.stack([model.framing.load(image) for image in photos.images[::step]])


def _check(bundle: Bundle, reference: LoadedModel, photos: Photos) -> Parity | None:
    with closing(LoadedModel.of(bundle, "onnx-cpu")) as exported:
        checks, parity = check_backend(bundle, exported.backend), None
        if photos.images:
            parity = measure_parity(reference, exported, photos)
            checks += judge_parity(parity, bundle.manifest.precision)
    if failed := [f"{check.name} ({check.detail})" for check in checks if not check.passed]:
        advice = " Try --precision fp32." if bundle.manifest.precision != "fp32" else ""
        raise CheckFailed(f"The bundle disagrees with its run, so none was written: {'; '.join(failed)}.{advice}")
    return parity
