"""Records where a run's heads look, and which experts they choose, for any method that is built of those layers."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor, nn

from czsl_core.types import Array
from czsl_runtime.session import Session
from czsl_train.inference.torch_backend import TorchBackend
from czsl_train.methods.layers import AttentionPool, Experts


class Recording:
    """By branch, for the images in the order that they were run."""

    def __init__(self) -> None:
        self._batches: dict[tuple[type, str], list[Array]] = {}

    def routing(self) -> dict[str, Array]:
        """The router's probabilities [N, G]."""
        return self._joined(Experts)

    def attention(self) -> dict[str, Array]:
        """The mean over heads [N, side, side]. A method that pools anything but a square of tokens is left out."""
        maps = ((name, values, math.isqrt(values.shape[1])) for name, values in self._joined(AttentionPool).items())
        return {name: values.reshape(-1, side, side) for name, values, side in maps if side**2 == values.shape[1]}

    def note(self, branch: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        kind = AttentionPool if isinstance(layer, AttentionPool) else Experts
        values = layer.weights(*inputs).mean(dim=1) if isinstance(layer, AttentionPool) else inputs[1]
        self._batches.setdefault((kind, branch), []).append(values.cpu().numpy())

    def _joined(self, kind: type) -> dict[str, Array]:
        return {branch: np.concatenate(parts) for (other, branch), parts in self._batches.items() if other is kind}


@contextlib.contextmanager
def watching(run: Session) -> Iterator[Recording]:
    assert isinstance(run.backend, TorchBackend)
    recording = Recording()
    with contextlib.ExitStack() as hooks:
        for name, layer in run.backend.model.method.named_modules():
            if isinstance(layer, (AttentionPool, Experts)):
                branch = name.removesuffix(".attention").removesuffix(".experts")
                hooks.enter_context(layer.register_forward_pre_hook(partial(recording.note, branch)))
        yield recording
