"""A frozen text tower's embeddings of written prompts, each computed once."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from czsl_core.images.prefetch import batched
from czsl_core.io.files import read_checked, write_checked
from czsl_core.types import Array
from czsl_train.backbones.base import Backbone
from czsl_train.cache_dir import cache_room, cache_subfolder
from czsl_train.config import TrainConfig
from czsl_train.methods.layers import unit

_TOWER_BATCH = 32
# Enough for the pairs that training and validation read again and again, and not for a large open world.
_KEPT_IN_MEMORY = 1 << 14


class TextEmbeddings:
    """They are kept in memory, and on disk beside the photos' tokens while that cache has room."""

    def __init__(self, backbone: Backbone, config: TrainConfig) -> None:
        self._tower = backbone.text
        self._folder = cache_subfolder(repr(("text", backbone.sources[-1].checksum, config.text_layers)))
        self._limit_gb = config.cache_gb
        self._kept: dict[str, Array] = {}

    def __call__(self, prompts: Sequence[str]) -> Tensor:
        """Unit vectors [N, D], on the tower's device."""
        found = self._load([prompt for prompt in dict.fromkeys(prompts) if prompt not in self._kept])
        rows = np.stack([found[prompt] if prompt in found else self._kept[prompt] for prompt in prompts])
        if len(self._kept) < _KEPT_IN_MEMORY:
            self._kept |= found
        return torch.from_numpy(rows).to(next(self._tower.network.parameters()).device)

    def _load(self, prompts: Sequence[str]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        missing = defaultdict[int, list[tuple[str, Tensor]]](list)  # by length, so that they stack
        for prompt in prompts:
            tokens = self._tower.embed(prompt)
            stored = read_checked(self._file(tokens)) if self._limit_gb else None
            if stored is None:
                missing[len(tokens)].append((prompt, tokens))
            else:
                found[prompt] = np.frombuffer(stored, dtype=np.float32)
        for alike in missing.values():
            for batch in batched(alike, _TOWER_BATCH):
                vectors = self._encode(torch.stack([tokens for _, tokens in batch]))
                for (prompt, tokens), vector in zip(batch, vectors, strict=True):
                    found[prompt] = vector
                    self._store(tokens, vector)
        return found

    def _encode(self, tokens: Tensor) -> Array:
        # In fp32 even within a training step on a GPU, since export reads the same embeddings.
        with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
            return unit(self._tower.encode(tokens)).cpu().numpy()

    def _store(self, tokens: Tensor, vector: Array) -> None:
        self._room -= vector.nbytes + 4
        if self._room >= 0:
            with contextlib.suppress(OSError):  # it is then encoded again next time
                write_checked(self._file(tokens), vector.tobytes())

    def _file(self, tokens: Tensor) -> Path:
        """Named by the tokens and not by the text, since a tower's checksum does not cover its tokenizer."""
        return self._folder / hashlib.sha256(tokens.cpu().numpy().tobytes()).hexdigest()

    @cached_property
    def _room(self) -> int:
        return cache_room(self._limit_gb)
