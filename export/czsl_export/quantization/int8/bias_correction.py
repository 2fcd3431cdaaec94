"""Bias correction (Nagel et al., 2019): removes the mean quantization error of each convolution, and of the backbone.

The heads read averages over the image, in which noise cancels but a shift does not.
"""

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from czsl_core.types import Array
from czsl_export.graph.activations import capture_activations
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, add_constant, constant_array, value_like
from czsl_export.quantization.int8.scheme import QuantizationScheme


def correct_convolution_bias(graph: ir.Graph, layer: Layer, mean_input: Array, scheme: QuantizationScheme) -> None:
    """Add to a convolution's bias what its output will lose, on average, when its weights are quantized.

    Args:
        graph: The graph, which is changed in place.
        layer: The convolution. One that is not 2D is left as it is.
        mean_input: Its input [1, C, H, W], averaged over the calibration photos.
        scheme: How the weights will be quantized.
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


def feature_means(encoder: EncoderGraph, photos: Array, fuse: bool = True) -> dict[str, Array]:
    """Measure the mean of each channel of the backbone's outputs.

    Args:
        encoder: The graph, in any precision.
        photos: Preprocessed pixels [N, H, W, 3].
        fuse: As in `capture_activations`.

    Returns:
        The means [C], by the output's name.
    """
    features = encoder.feature_values()
    means_by_photo: dict[str, list[Array]] = {str(value.name): [] for value in features}
    for arrays in capture_activations(encoder.model, features, photos, fuse):
        for value, array in zip(features, arrays, strict=True):
            tokens = array.reshape(-1, array.shape[-1]).astype(np.float32)
            means_by_photo[str(value.name)].append(tokens.mean(axis=0))
    return {name: np.mean(means, axis=0) for name, means in means_by_photo.items()}


def correct_feature_means(
    encoder: EncoderGraph, photos: Array, float_means: dict[str, Array], scheme: QuantizationScheme
) -> None:
    """Shift the quantized backbone's outputs back to the means that the heads were trained on.

    Args:
        encoder: The quantized graph, which is changed in place.
        photos: The photos that `float_means` were measured on.
        float_means: The `feature_means` from before quantization.
        scheme: How the graph was quantized.
    """
    graph = encoder.model.graph
    quantized_means = feature_means(encoder, photos, fuse=not scheme.symmetric)
    for value in encoder.feature_values():
        name = str(value.name)
        producer = value.producer()
        uses = list(value.uses())  # before the Add becomes one of them
        assert producer is not None and value.dtype is not None

        shift = (float_means[name] - quantized_means[name]).astype(value.dtype.numpy())
        shifted = value_like(value, "shifted")
        add = ir.node("Add", [value, add_constant(graph, "shift", shift)], outputs=[shifted])
        graph.insert_after(producer, add)
        for consumer, index in uses:
            consumer.replace_input_with(index, shifted)
