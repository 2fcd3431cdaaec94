"""Exports a torch module to an ONNX graph that both ONNX Runtime and TensorRT accept."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError, first_line
from czsl_export.graph.opset import IR_VERSION, OPSET


def trace(
    module: nn.Module,
    example: Tensor,
    input_name: str,
    output_names: list[str],
    translations: dict[Any, Any] | None = None,
) -> ir.Model:
    """Export a module that has one input, with a dynamic batch.

    `example` needs a batch of at least 2, or torch would fix the batch size. `translations` replace the exporter's own
    translations of torch operators.
    """
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[input_name],
                output_names=output_names,
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                custom_translation_table=translations,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise CzslError(f"torch cannot export this model to ONNX: {reason}.") from error

    assert program is not None
    model = program.model
    shape = model.graph.inputs[0].shape
    if shape is None or shape.is_static() or model.opset_imports[""] != OPSET:
        raise CzslError(f"This model cannot be exported with a dynamic batch at opset {OPSET}.")
    model.ir_version = IR_VERSION
    return model


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings, which are about its own internals. Its result is checked against the run."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
