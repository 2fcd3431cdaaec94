"""The encoder as ONNX: uint8 pixels to queries, with a dynamic batch."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from torch import Tensor, nn

from czsl_export.graph.passes import TRANSLATIONS, fold_layer_scales, fold_weights
from czsl_export.graph.trace import trace
from czsl_runtime.bundle import ENCODER, ENCODER_DATA
from czsl_train.model import Model

# An ONNX file cannot pass 2 GiB.
_SINGLE_FILE_BYTES = 1900 << 20
_FEATURES = ("pooled", "tokens")


@dataclass(frozen=True)
class EncoderGraph:
    """`tower` lists the nodes before the heads, in order."""

    model: ir.Model
    tower: list[ir.Node]

    def feature_values(self) -> list[ir.Value]:
        """The tower's outputs that the heads read."""
        return [value for node in self.model.graph for value in node.outputs if value.name in _FEATURES]

    def copy(self) -> "EncoderGraph":
        """One to convert. It shares the weights, which are replaced and never changed."""
        model, tower = self.model.clone(), set(self.tower)
        twins = zip(self.model.graph, model.graph, strict=True)
        return EncoderGraph(model, [twin for node, twin in twins if node in tower])

    def save(self, folder: Path) -> None:
        # The exporter's notes hold stack traces, and so absolute paths.
        ClearMetadataAndDocStringPass()(self.model)
        graph = self.model.graph
        for value in [
            *graph.inputs,
            *graph.initializers.values(),
            *(v for node in graph for v in node.outputs),
        ]:
            value.metadata_props.clear()
        size = sum(v.const_value.nbytes for v in graph.initializers.values() if v.const_value is not None)
        ir.save(self.model, folder / ENCODER, external_data=ENCODER_DATA if size > _SINGLE_FILE_BYTES else None)


class _WithFeatures(nn.Module):
    """Also returns the tower's features, to mark in the graph where the heads begin."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.model.tower(pixels)
        return self.model.heads(features), *features


def encoder_graph(model: Model) -> EncoderGraph:
    size = model.backbone.preprocessing.size
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    traced = trace(_WithFeatures(model).eval(), example, "pixels", ["queries", *_FEATURES], TRANSLATIONS)
    graph = traced.graph
    fold_weights(graph)
    fold_layer_scales(graph)
    pending: list[ir.Value | None] = [graph.outputs.pop(), graph.outputs.pop()]
    tower = set()
    while pending:
        value = pending.pop()
        node = value.producer() if value is not None else None
        if node is not None and node not in tower:
            tower.add(node)
            pending.extend(node.inputs)
    RemoveUnusedNodesPass()(traced)
    return EncoderGraph(traced, [node for node in graph if node in tower])
