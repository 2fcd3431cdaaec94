"""Calibrated int8 for the tower, in one form for CPUs and another for TensorRT."""

from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.quantization.fp16 import convert_to_fp16
from czsl_export.quantization.int8.bias_correction import correct_features, feature_means
from czsl_export.quantization.int8.calibration import calibrate_int8
from czsl_export.quantization.int8.rewrite import apply_plan
from czsl_export.quantization.int8.scheme import GRIDS
from czsl_runtime.bundle import Int8, Int8Form


def convert_to_int8(encoder: EncoderGraph, photos: Array, form: Int8Form) -> tuple[Int8, tuple[str, ...]]:
    """Convert in place, with ranges from `photos` [N, H, W, 3]. Also names the layers near fp16's overflow."""
    means = feature_means(encoder, photos)
    plan = calibrate_int8(encoder, photos, GRIDS[form])
    # Beside fp32, int8 can be slower on a GPU than plain fp16.
    overflow_layers = convert_to_fp16(encoder, photos) if form == "tensorrt" else ()
    apply_plan(encoder.model, plan)
    correct_features(encoder, photos, means, plan.grid)
    return Int8(form, len(plan.layers), plan.float_layers), overflow_layers
