"""Caches the frozen text encoder's embeddings of written prompts, so that each is computed once."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from czsl_core.images.prefetch import batched
from czsl_core.io.eviction import mark_used
from czsl_core.io.files import read_checked, write_checked
from czsl_core.types import Array
from czsl_train.backbones.base import Backbone
from czsl_train.cache_dir import cache_subfolder, make_room
from czsl_train.config import TrainConfig

_BATCH_SIZE = 32
# Enough for the pairs that training and validation read again and again, and not for a large open world.
_MAX_PROMPTS_IN_MEMORY = 16_384
# What `write_checked` adds to each file.
_CHECKSUM_BYTES = 4
_ROOM_FOR_TEXT = 50_000_000  # bytes, which is about as many prompts as are kept in memory


class TextEmbeddings:
    """Encodes written prompts, and caches them in memory and in the feature cache on disk, up to `cache_gb`."""

    def __init__(self, backbone: Backbone, config: TrainConfig) -> None:
        self._encoder = backbone.text
        self._in_memory: dict[str, Array] = {}
        self._limit_gb = config.cache_gb
        self._folder: Path | None = None
        if config.cache_gb:
            key = ("text", backbone.sources[-1].checksum, config.text_layers)
            self._folder = cache_subfolder(repr(key))

    def __call__(self, prompts: Sequence[str]) -> Tensor:
        """Embed N prompts, which may repeat, as unit vectors [N, D] on the text encoder's device, without gradients."""
        new_prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._in_memory]
        loaded = self._read_or_encode(new_prompts)
        rows = [loaded[prompt] if prompt in loaded else self._in_memory[prompt] for prompt in prompts]
        if len(self._in_memory) < _MAX_PROMPTS_IN_MEMORY:
            self._in_memory |= loaded
        device = next(self._encoder.network.parameters()).device
        return torch.from_numpy(np.stack(rows)).to(device)

    def _read_or_encode(self, prompts: Sequence[str]) -> dict[str, Array]:
        embeddings: dict[str, Array] = {}
        missing_by_length = defaultdict[int, list[tuple[str, Tensor]]](list)  # only equal lengths stack into a batch
        for prompt in prompts:
            tokens = self._encoder.embed(prompt)
            stored = self._read(tokens)
            if stored is None:
                missing_by_length[len(tokens)].append((prompt, tokens))
            else:
                embeddings[prompt] = stored

        for missing in missing_by_length.values():
            for batch in batched(missing, _BATCH_SIZE):
                vectors = self._encode(torch.stack([tokens for _, tokens in batch]))
                for (prompt, tokens), vector in zip(batch, vectors, strict=True):
                    embeddings[prompt] = vector
                    self._write(tokens, vector)
        return embeddings

    def _encode(self, tokens: Tensor) -> Array:
        # In fp32 even within a training step on a GPU, since export reads the same embeddings.
        with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
            vectors = self._encoder.encode(tokens).float()
            return functional.normalize(vectors, dim=-1).cpu().numpy()

    def _read(self, tokens: Tensor) -> Array | None:
        if self._folder is None:
            return None
        path = self._folder / _file_name(tokens)
        mark_used(path)
        stored = read_checked(path)
        return None if stored is None else np.frombuffer(stored, dtype=np.float32)

    def _write(self, tokens: Tensor, vector: Array) -> None:
        if self._folder is None:
            return
        self._free_bytes -= vector.nbytes + _CHECKSUM_BYTES
        if self._free_bytes >= 0:
            with contextlib.suppress(OSError):  # it is then encoded again next time
                write_checked(self._folder / _file_name(tokens), vector.tobytes())

    @cached_property
    def _free_bytes(self) -> int:
        """Measured at the first write, since that lists the whole cache, and counted down from there."""
        return make_room(self._limit_gb, _ROOM_FOR_TEXT)


def _file_name(tokens: Tensor) -> str:
    """Name a prompt by its tokens and not by its text, since an encoder's checksum does not cover its tokenizer."""
    return hashlib.sha256(tokens.cpu().numpy().tobytes()).hexdigest()
