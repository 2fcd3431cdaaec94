"""Static post-training quantization of the encoder to int8, for ONNX Runtime's CPU kernels or for TensorRT.

Weights get a scale for each output channel. Each activation gets one scale and zero point. The steps are:

1. Calibration (`calibration.py`) runs the fp32 graph on photos (`statistics.py`), and finds each activation's scale
   and zero point under the device's scheme (`scheme.py`).
2. SmoothQuant (`smoothquant.py`) moves the outlier channels of each linear layer's input into its weights.
3. A layer needs more than 8 bits if its own error is large (`calibration.py`), or if sensitivity analysis finds that
   it moves the queries too far (`sensitivity.py`). On a CPU, a linear layer then gets a second int8 pass, on what the
   first rounded away. Any other stays in float.
4. For TensorRT, the backbone is converted to fp16, so that what stays in float is fast too.
5. QDQ nodes, pairs of QuantizeLinear and DequantizeLinear, are inserted and the weights are quantized (`placement.py`,
   `qdq.py`, `rewrite.py`). For a CPU, linear layers and attention become integer kernels (`fuse_attention.py`).
6. For a CPU, the heads' large matrices are quantized too (`heads.py`).
7. Bias correction (`bias_correction.py`) removes the mean error of the backbone's features. That of each layer is
   removed as soon as the layer is selected.

Where to add a quantization rule:

- Which layers become int8: add a condition to `_select_convolutions` or `_select_linear_layers` in `calibration.py`.
  A layer that it rejects stays in float, and the manifest lists it under `float_layers`. They see only what
  `czsl_export.graph.ir_utils.find_layers` returns, which already leaves out a ViT's patch embedding.
- Which range an activation is calibrated to: `_min_error_parameters` in `calibration.py` for convolutions, and
  `choose_smoothing` in `smoothquant.py` for linear layers.
- How a range becomes a scale and a zero point, or how weights are rounded: `QuantizationScheme` in `scheme.py`.
  A new kind of device needs an entry in `SCHEMES`, a name in `czsl_runtime.manifest.Int8Form`, and a backend
  whose `BackendSpec.int8_form` is that name. It also needs an entry in `czsl_export.search.generate._FAST_PRECISIONS`.
  Only the form "tensorrt" gets fp16 around its int8, and only "cpu" is fused by ONNX Runtime.
- Which inputs around a convolution get QDQ nodes: `placement.py`.
"""

from onnx_ir.passes.common import RemoveUnusedNodesPass

from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.opset import FP16_QUANTIZATION_OPSET
from czsl_export.quantization.fp16 import convert_to_fp16
from czsl_export.quantization.int8.bias_correction import correct_feature_means
from czsl_export.quantization.int8.calibration import calibrate_int8
from czsl_export.quantization.int8.heads import find_head_layers, quantize_head_layer
from czsl_export.quantization.int8.rewrite import quantize_graph
from czsl_export.quantization.int8.scheme import SCHEMES
from czsl_export.quantization.int8.statistics import measure_means
from czsl_runtime.manifest import Int8, Int8Form


def convert_to_int8(encoder: EncoderGraph, photos: Array, form: Int8Form) -> tuple[Int8, tuple[str, ...]]:
    """Quantize the fp32 backbone to int8 in place, and for a CPU also the heads' large matrices.

    It calibrates on the preprocessed `photos` [N, H, W, 3]. It returns the manifest's record, and the names of the
    layers that stay in fp32 because they come near fp16's overflow. A CPU's graph has no fp16, and so none of those.
    """
    scheme = SCHEMES[form]
    head_layers = find_head_layers(encoder) if form == "cpu" else []
    calibration = calibrate_int8(encoder, photos, scheme)
    # If the other layers stayed in fp32, an int8 engine could be slower than a plain fp16 one.
    overflow_layers: tuple[str, ...] = ()
    if form == "tensorrt":
        overflow_layers = convert_to_fp16(encoder, photos)
        encoder.model.opset_imports[""] = FP16_QUANTIZATION_OPSET
    quantize_graph(encoder.model, calibration)

    head_inputs = [layer.input for layer in head_layers]
    means = measure_means(encoder.model, [*encoder.feature_values(), *head_inputs], photos, fuse=form == "cpu")
    for layer, value in zip(head_layers, head_inputs, strict=True):
        quantize_head_layer(encoder.model, layer, means[value], scheme)
    correct_feature_means(encoder, calibration.feature_means, means)
    RemoveUnusedNodesPass()(encoder.model)
    return Int8(form, len(calibration.layers) + len(head_layers), calibration.float_layers), overflow_layers
