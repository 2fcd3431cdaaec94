"""Takes out the mean error that rounding causes (Nagel et al., 2019): of each convolution, and of the whole tower.

The heads read averages over the image, in which noise cancels but a shift does not.
"""

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from czsl_core.types import Array
from czsl_export.graph.activations import observe
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, add_constant, constant, like
from czsl_export.quantization.int8.scheme import QuantizationScheme


def correct_bias(graph: ir.Graph, layer: Layer, mean: Array, grid: QuantizationScheme) -> None:
    """`mean` [1, C, H, W] is the layer's input, averaged over photos."""
    node, attributes = layer.node, layer.node.attributes
    if layer.weight.ndim != 4:
        return
    lost = layer.weight - np.multiply(*grid.weights(layer.weight, axis=0))
    top, left, bottom, right = attributes.get_ints("pads", (0, 0, 0, 0))
    shift = functional.conv2d(
        functional.pad(torch.from_numpy(mean), (left, right, top, bottom)),
        torch.from_numpy(lost),
        stride=tuple(attributes.get_ints("strides", (1, 1))),
        dilation=tuple(attributes.get_ints("dilations", (1, 1))),
        groups=attributes.get_int("group", 1),
    ).mean(dim=(0, 2, 3))
    node.resize_inputs(3)
    bias = constant(node.inputs[2])
    node.replace_input_with(2, add_constant(graph, "bias", shift.numpy() + (0 if bias is None else bias)))


def feature_means(encoder: EncoderGraph, photos: Array, fuse: bool = True) -> dict[str, Array]:
    """Each channel's mean, for each of the tower's outputs."""
    values = encoder.feature_values()
    found = observe(encoder.model, values, photos, fuse)
    means = [
        [array.reshape(-1, array.shape[-1]).astype(np.float32).mean(axis=0) for array in arrays] for arrays in found
    ]
    return {str(value.name): np.mean([row[i] for row in means], axis=0) for i, value in enumerate(values)}


def correct_features(encoder: EncoderGraph, photos: Array, wanted: dict[str, Array], grid: QuantizationScheme) -> None:
    """Give the rounded tower's outputs the means that the heads were trained on."""
    graph, actual = encoder.model.graph, feature_means(encoder, photos, fuse=not grid.symmetric)
    for value in encoder.feature_values():
        name, producer, readers = str(value.name), value.producer(), list(value.uses())
        assert producer is not None and value.dtype is not None
        shift = add_constant(graph, "shift", (wanted[name] - actual[name]).astype(value.dtype.numpy()))
        add = ir.node("Add", [value, shift], outputs=[like(value, "shifted")])
        graph.insert_after(producer, add)
        for reader, index in readers:
            reader.replace_input_with(index, add.outputs[0])
