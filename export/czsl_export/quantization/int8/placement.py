"""Decides where QDQ nodes go around convolutions, so that each runtime fuses them into integer kernels."""

import onnx_ir as ir

from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, constant_array, only_consumer
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme

# The node inputs that get QDQ nodes, each as a node and the input's index.
QuantizedInputs = dict[tuple[ir.Node, int], QuantizationParameters]


def find_feature_maps(encoder: EncoderGraph, convolutions: list[Layer], scheme: QuantizationScheme) -> list[ir.Value]:
    """Find the activations that must be quantized for some convolutions to run in int8.

    These are their inputs. A CPU's integer convolution also writes integers, so there they include the outputs, and
    those of the sums and max pools that read only such activations.
    """
    feature_maps = dict.fromkeys(layer.input for layer in convolutions)  # an ordered set
    if scheme.symmetric:
        return list(feature_maps)
    for layer in convolutions:
        feature_maps[_output_after_relu(layer.node)] = None
    for node in encoder.backbone_nodes:
        if node.op_type in ("Add", "MaxPool") and all(value in feature_maps for value in node.inputs):
            feature_maps[_output_after_relu(node)] = None
    return list(feature_maps)


def place_qdq(
    encoder: EncoderGraph,
    convolutions: list[Layer],
    parameters: dict[ir.Value, QuantizationParameters],
    scheme: QuantizationScheme,
) -> QuantizedInputs:
    """Choose which consumers of the int8 convolutions' feature maps read them quantized. The graph is not changed."""
    feature_maps = find_feature_maps(encoder, convolutions, scheme)
    parameters = dict(parameters)
    for node in encoder.backbone_nodes:
        # Max pooling runs on integers only if its input and its output share their scale and zero point.
        if node.op_type == "MaxPool" and node.outputs[0] in feature_maps and node.inputs[0] in feature_maps:
            parameters[node.outputs[0]] = parameters[node.inputs[0]]

    # ONNX Runtime fuses only if every consumer takes the integers. TensorRT wants them at convolutions and shortcuts.
    every_consumer = not scheme.symmetric
    convolution_nodes = {layer.node for layer in convolutions}
    inputs: QuantizedInputs = {}
    for value in feature_maps:
        for node, index in value.uses():
            is_shortcut = node.op_type == "Add" and constant_array(node.inputs[1 - index]) is None
            if every_consumer or node in convolution_nodes or is_shortcut:
                inputs[node, index] = parameters[value]
    return inputs


def _output_after_relu(node: ir.Node) -> ir.Value:
    """Return a node's output, or that of a ReLU after it, which quantization's clipping makes free."""
    relu = only_consumer(node, "Relu", "Clip")
    return node.outputs[0] if relu is None else relu.outputs[0]
