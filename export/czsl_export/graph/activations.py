"""Captures the intermediate activations of an encoder's graph while it runs on photos."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from czsl_core.errors import CzslError
from czsl_core.log import track
from czsl_core.types import Array
from czsl_runtime.backends.onnx_cpu import cpu_session


@contextlib.contextmanager
def session_with_outputs(model: ir.Model, values: Sequence[ir.Value], fuse: bool = True) -> Iterator[Any]:
    """Open an ONNX Runtime CPU session that returns `values` in place of the outputs. The model is left as it was.

    Turn `fuse` off to run QDQ nodes as written.
    """
    graph = model.graph
    original_outputs = list(graph.outputs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "probe.onnx"
        graph.outputs[:] = values
        try:
            ir.save(model, path, external_data="probe.data")
        finally:
            graph.outputs[:] = original_outputs
        yield cpu_session(path, fuse=fuse)


def capture_activations(
    model: ir.Model, values: Sequence[ir.Value], photos: Array, fuse: bool = True
) -> Iterator[list[Array]]:
    """Run the encoder on each of the preprocessed `photos` [N, H, W, 3], and yield its `values` with a batch of 1."""
    with session_with_outputs(model, values, fuse) as session:
        for pixels in track(photos, "Measuring ranges", len(photos)):
            activations = session.run(None, {"pixels": pixels[None]})
            if not all(np.isfinite(array).all() for array in activations):
                raise CzslError(
                    "The image encoder's activations are not finite even in fp32. Check the backbone's weights."
                )
            yield activations
