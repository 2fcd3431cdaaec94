"""What training and export need from a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from czsl_core.vocabulary import Vocabulary
from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features, TextEncoder
from czsl_train.backbones.text_cache import TextEmbeddings
from czsl_train.config import TrainConfig
from czsl_train.run import Task


@dataclass(frozen=True)
class Setup:
    """What a method is built from. `width` is D, and `aligned` says that `pooled` is already in text space.

    `phrases` are what the text tower is to read for the vocabulary's names, and `embeddings` encodes written prompts.
    """

    config: TrainConfig
    vocabulary: Vocabulary
    task: Task
    text: TextEncoder
    aligned: bool
    pooled_width: int
    token_width: int
    width: int
    temperature: float
    phrases: Vocabulary
    embeddings: TextEmbeddings
    distilled: bool = False

    @property
    def uses_offsets(self) -> bool:
        return self.config.text_tuning == "residual"


@dataclass(frozen=True)
class Labels:
    """Indices, each [B]. `pair` is a row of the seen pairs."""

    state: Tensor
    object: Tensor
    pair: Tensor


def zero_shot_defaults(aligned: bool) -> dict[str, Any]:
    """For the methods that can start from an aligned backbone's zero-shot model."""
    if not aligned:
        return {}
    return {"text_tuning": "residual", "zero_shot_start": True, "min_epoch_steps": 40, "temperature": 0.02}


def choose_best(buffer: Tensor, values: Iterable[float], merit: Callable[[], float]) -> None:
    """Fill `buffer` with the first of `values` at which `merit` is highest."""

    def merit_at(value: float) -> float:
        buffer.fill_(value)
        return merit()

    buffer.fill_(max(values, key=merit_at))


class Method(nn.Module, ABC):
    """Built as `Method(setup)`. It freezes to queries, text matrices and the `fusion` of their products."""

    fusion: Fusion
    seen_pairs: Tensor
    trains: ClassVar[bool] = True
    tunes_queries: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.register_buffer("seen_pairs", torch.from_numpy(setup.task.seen_pairs).long(), persistent=False)

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        """Values for the settings that were left as None."""
        return {
            "learning_rate": 5e-4,
            "word_vectors": "text-tower",
            "text_tuning": "soft",
            "tidy_labels": True,
            "zero_shot_start": False,
            "word_dropout": 0.0,
            "min_epoch_steps": 0,
            "token_grid": 4 if aligned else None,
        }

    def announce(self) -> None:
        """Log what the user should know before training starts."""

    def tune(self, merit: Callable[[], float]) -> None:
        """After each epoch, set buffers to maximise `merit`, which scores them on validation.

        They may be those of the text side, and with `tunes_queries` those of the heads too.
        """

    def settle(self) -> None:
        """Prepare for inference, once the trained weights are in place."""

    @abstractmethod
    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Named terms, already weighted. Training minimises their sum."""

    @abstractmethod
    def queries(self, features: Features) -> Tensor:
        """[B, Q, D], divided by the temperature. This is exported, so no shape may depend on the data."""

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """[C, 2] to [C, D]. Needed where the fusion has pair queries."""
        raise NotImplementedError

    def primitive_vectors(self) -> tuple[Tensor, Tensor]:
        """States [S, groups, D] and objects [O, groups, D]. Needed where the fusion has primitives."""
        raise NotImplementedError
