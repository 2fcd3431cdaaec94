"""Forward hooks that record attention maps and expert routing, for any method that is built of those layers."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor, nn

from czsl_core.types import Array
from czsl_export.inference.torch_backend import TorchBackend
from czsl_runtime.session import Session
from czsl_train.methods.layers import AttentionPool, Experts


class Recording:
    """What the hooks captured in each branch of a method, for N images in the order that they were run."""

    def __init__(self) -> None:
        self._routing = defaultdict[str, list[Array]](list)
        self._attention = defaultdict[str, list[Array]](list)

    def routing(self) -> dict[str, Array]:
        """Collect the router's probabilities [N, G] for the G experts of each branch, by the branch's name."""
        return {branch: np.concatenate(batches) for branch, batches in self._routing.items()}

    def attention(self) -> dict[str, Array]:
        """Collect each branch's attention maps [N, side, side], averaged over heads, if its tokens form a square."""
        maps = {}
        for branch, batches in self._attention.items():
            weights = np.concatenate(batches)
            token_count = weights.shape[1]
            side = math.isqrt(token_count)
            if side**2 == token_count:
                maps[branch] = weights.reshape(-1, side, side)
        return maps

    def record(self, branch: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Capture one batch of an `AttentionPool` or an `Experts`. With `branch` bound, this is a forward pre-hook."""
        if isinstance(layer, AttentionPool):
            weights = layer.weights(*inputs).mean(dim=1)
            self._attention[branch].append(weights.cpu().numpy())
        else:
            _, probabilities = inputs
            self._routing[branch].append(probabilities.cpu().numpy())


@contextlib.contextmanager
def watching(run: Session) -> Iterator[Recording]:
    """Record attention and routing for every image that a run's session sees in the block. A bundle has no layers."""
    assert isinstance(run.backend, TorchBackend)
    recording = Recording()
    with contextlib.ExitStack() as hooks:
        for name, layer in run.backend.model.method.named_modules():
            if isinstance(layer, (AttentionPool, Experts)):
                branch = name.removesuffix(".attention").removesuffix(".experts")
                handle = layer.register_forward_pre_hook(partial(recording.record, branch))
                hooks.enter_context(handle)
        yield recording
