"""Calibrated int8 for the tower, in one form for CPUs and another for TensorRT."""

from czsl_core.vocabulary import Array
from czsl_export.encoder_graph import EncoderGraph
from czsl_export.half import convert_to_half
from czsl_export.int8.correction import correct_features, feature_means
from czsl_export.int8.grids import GRIDS
from czsl_export.int8.planning import plan_int8
from czsl_export.int8.rewriting import apply_plan
from czsl_runtime.bundle import Int8, Int8Form


def convert_to_int8(encoder: EncoderGraph, photos: Array, form: Int8Form) -> tuple[Int8, tuple[str, ...]]:
    """Convert in place, with ranges from `photos` [N, H, W, 3]. Also names the layers near fp16's overflow."""
    means = feature_means(encoder, photos)
    plan = plan_int8(encoder, photos, GRIDS[form])
    # Beside fp32, int8 can be slower on a GPU than plain fp16.
    overflow_layers = convert_to_half(encoder, photos) if form == "tensorrt" else ()
    apply_plan(encoder.model, plan)
    correct_features(encoder, photos, means, plan.grid)
    return Int8(form, len(plan.layers), plan.float_layers), overflow_layers
