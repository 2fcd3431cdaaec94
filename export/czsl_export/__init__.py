"""Turns a run into a bundle."""

from czsl_core.errors import require, require_training
from czsl_core.files import StrPath
from czsl_core.vocabulary import World
from czsl_runtime.bundle import Manifest, Precision

__all__ = ["export"]


def export(
    run: StrPath,
    out: StrPath,
    *,
    world: World = "open",
    precision: Precision = "fp32",
    data: StrPath | None = None,
    feasible: bool = False,
    force: bool = False,
) -> Manifest:
    """Write the bundle `out` and return its manifest. One that disagrees with the run raises CheckFailed.

    Parity and fp16's ranges are measured on the validation photos of `data`, or else on those the run keeps.
    `feasible` leaves implausible pairs out of the open world.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.bundling import export_bundle

    return export_bundle(run, out, world, precision, data, feasible, force)
