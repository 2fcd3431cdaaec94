"""Bias correction (Nagel et al., 2019): removes the mean quantization error of each layer, and of the backbone.

The heads read averages over the image, in which noise cancels but a shift does not.
"""

import onnx_ir as ir
import torch
from torch.nn import functional

from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, add_constant, constant_array, find_bias, update_bias, value_like
from czsl_export.quantization.int8.scheme import QuantizationScheme


def correct_convolution_bias(graph: ir.Graph, layer: Layer, mean_input: Array, scheme: QuantizationScheme) -> None:
    """Add to a 2D convolution's bias what its output will lose, on average, when its weights are quantized.

    `mean_input` [1, C, H, W] is averaged over the calibration photos. Other convolutions are left as they are.
    """
    if layer.weight.ndim != 4:
        return
    node = layer.node
    attributes = node.attributes
    weight_error = layer.weight - scheme.fake_quantize_weights(layer.weight, axis=0)
    top, left, bottom, right = attributes.get_ints("pads", (0, 0, 0, 0))
    output_error = functional.conv2d(
        functional.pad(torch.from_numpy(mean_input), (left, right, top, bottom)),
        torch.from_numpy(weight_error),
        stride=tuple(attributes.get_ints("strides", (1, 1))),
        dilation=tuple(attributes.get_ints("dilations", (1, 1))),
        groups=attributes.get_int("group", 1),
    )
    correction = output_error.mean(dim=(0, 2, 3)).numpy()

    node.resize_inputs(3)
    bias = constant_array(node.inputs[2])
    corrected_bias = correction + (0 if bias is None else bias)
    node.replace_input_with(2, add_constant(graph, "bias", corrected_bias))


def correct_linear_bias(graph: ir.Graph, layer: Layer, mean_input: Array, scheme: QuantizationScheme) -> None:
    """Add to a linear layer's bias, if any, what quantizing its weights will lose for its mean input token [C]."""
    _, bias = find_bias(layer)
    if bias is not None:
        weight_error = layer.weight - scheme.fake_quantize_weights(layer.weight, axis=1)
        update_bias(graph, layer, shift=mean_input @ weight_error)


def correct_feature_means(
    encoder: EncoderGraph, float_means: dict[str, Array], quantized_means: dict[ir.Value, Array]
) -> None:
    """Shift the quantized backbone's outputs back to the means that the heads were trained on.

    Both sets of means [C] are from the same photos, and `float_means` are by the output's name.
    """
    graph = encoder.model.graph
    for value in encoder.feature_values():
        producer = value.producer()
        uses = list(value.uses())  # before the Add becomes one of them
        assert producer is not None and value.dtype is not None

        shift = (float_means[str(value.name)] - quantized_means[value]).astype(value.dtype.numpy())
        shifted = value_like(value, "shifted")
        add = ir.node("Add", [value, add_constant(graph, "shift", shift)], outputs=[shifted])
        graph.insert_after(producer, add)
        for consumer, index in uses:
            consumer.replace_input_with(index, shifted)
