"""From a torch module to an ONNX graph that ONNX Runtime and TensorRT both take."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError, first_line

# From opset 23 torch emits Attention, with which TensorRT does not build an fp32 ViT.
OPSET, IR_VERSION = 19, 9


def trace(
    module: nn.Module,
    example: Tensor,
    input_name: str,
    output_names: list[str],
    translations: dict[Any, Any] | None = None,
) -> ir.Model:
    """The first dimension stays dynamic, for which `example` needs a batch of 2 or more."""
    try:
        with _quiet(), torch.no_grad():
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
        raise CzslError(f"torch cannot export this model to ONNX: {first_line(error.__cause__ or error)}.") from error
    assert program is not None
    model = program.model
    shape = model.graph.inputs[0].shape
    if shape is None or shape.is_static() or model.opset_imports[""] != OPSET:
        raise CzslError(f"This model cannot be exported with a dynamic batch at opset {OPSET}.")
    model.ir_version = IR_VERSION
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals. What it produces is checked against the run."""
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
