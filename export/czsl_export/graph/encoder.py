"""Exports the encoder to ONNX: from uint8 pixels, through the backbone and the heads, to queries."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from torch import Tensor, nn

from czsl_export.graph.passes import TRANSLATIONS, fold_layer_scales, fold_weights, take_shapes_after_cast
from czsl_export.graph.trace import trace
from czsl_runtime.bundle import DATA_SUFFIX
from czsl_train.model import Model

# An ONNX file cannot exceed 2 GiB, so larger weights go into a file of external data.
_SINGLE_FILE_BYTES = 1900 << 20
_FEATURE_NAMES = ("pooled", "tokens")


@dataclass(frozen=True)
class EncoderGraph:
    """The encoder's ONNX model, and which part of it is the backbone.

    Attributes:
        model: Maps `pixels` [B, H, W, 3] to `queries` [B, Q, D].
        backbone_nodes: The nodes before the heads, in order. Only these are converted to fp16, or calibrated.
    """

    model: ir.Model
    backbone_nodes: list[ir.Node]

    def feature_values(self) -> list[ir.Value]:
        """Find those of the backbone's outputs that the heads read."""
        return [value for node in self.model.graph for value in node.outputs if value.name in _FEATURE_NAMES]

    def copy(self) -> "EncoderGraph":
        """Copy the graph to convert it without tracing again. It shares the weights, which conversions only replace."""
        model = self.model.clone()
        in_backbone = set(self.backbone_nodes)
        nodes_and_copies = zip(self.model.graph, model.graph, strict=True)
        return EncoderGraph(model, [copied for node, copied in nodes_and_copies if node in in_backbone])

    def save(self, path: Path) -> None:
        """Strip the exporter's metadata, and write the model to a file."""
        _clear_metadata(self.model)
        tensors = [value.const_value for value in self.model.graph.initializers.values()]
        weight_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        external_data = path.name + DATA_SUFFIX if weight_bytes > _SINGLE_FILE_BYTES else None
        ir.save(self.model, path, external_data=external_data)


def encoder_graph(model: Model) -> EncoderGraph:
    """Trace the image encoder and heads of a model on the CPU into a simplified fp32 graph with a dynamic batch."""
    example = torch.zeros(2, *model.backbone.preprocessing.shape, 3, dtype=torch.uint8)
    traced = trace(_WithFeatures(model).eval(), example, "pixels", ["queries", *_FEATURE_NAMES], TRANSLATIONS)
    graph = traced.graph
    fold_weights(graph)
    fold_layer_scales(graph)
    take_shapes_after_cast(graph)

    features = [graph.outputs.pop() for _ in _FEATURE_NAMES]
    in_backbone = _ancestors(features)
    RemoveUnusedNodesPass()(traced)
    return EncoderGraph(traced, [node for node in graph if node in in_backbone])


class _WithFeatures(nn.Module):
    """Also returns the backbone's features, to mark in the graph where the heads begin."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.heads = model.heads_for_export()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.model.tower(pixels)
        return self.heads(features), *features


def _ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    """Find every node that the values depend on."""
    nodes = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending.extend(value for value in node.inputs if value is not None)
    return nodes


def _clear_metadata(model: ir.Model) -> None:
    """Remove the exporter's metadata, which holds stack traces and so absolute paths."""
    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    node_outputs = [value for node in graph for value in node.outputs]
    for value in [*graph.inputs, *graph.initializers.values(), *node_outputs]:
        value.metadata_props.clear()
