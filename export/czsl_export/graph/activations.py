"""Looks at the values inside an encoder's graph while it runs on photos."""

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
def probe_session(model: ir.Model, values: Sequence[ir.Value], fuse: bool = True) -> Iterator[Any]:
    """A session whose outputs are `values`."""
    graph, outputs = model.graph, list(model.graph.outputs)
    with tempfile.TemporaryDirectory() as folder:
        graph.outputs[:] = values
        try:
            ir.save(model, Path(folder) / "probe.onnx", external_data="probe.data")
        finally:
            graph.outputs[:] = outputs
        yield cpu_session(Path(folder) / "probe.onnx", fuse=fuse)


def observe(model: ir.Model, values: Sequence[ir.Value], photos: Array, fuse: bool = True) -> Iterator[list[Array]]:
    """For each of `photos` [N, H, W, 3], what `values` hold."""
    with probe_session(model, values, fuse) as session:
        for pixels in track(photos, "Measuring ranges", len(photos)):
            found = session.run(None, {"pixels": pixels[None]})
            if not all(np.isfinite(array).all() for array in found):
                raise CzslError("The tower's activations are not finite even in fp32. Check the backbone's weights.")
            yield found


def layer_name(node: ir.Node) -> str:
    """The module that torch traced the node from, where the exporter still knows it."""
    scopes = node.metadata_props.get("namespace", "").split("/")
    module = scopes[-2].partition(":")[0] if len(scopes) > 1 else ""
    return module.removeprefix("model.tower.network.") or str(node.name)
