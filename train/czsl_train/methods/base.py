"""The interface that training and export need from a method. docs/own-method.md has a complete example.

Shapes use B for the batch, Q for an image's queries, D for the embedding width, S for states, O for objects, and C for
candidate pairs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from czsl_core.vocabulary import Vocabulary
from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features, TextEncoder
from czsl_train.backbones.text_cache import TextEmbeddings
from czsl_train.config import TrainConfig
from czsl_train.label_text import phrases_of
from czsl_train.run import Task


@dataclass(frozen=True)
class Setup:
    """Everything that a method is built from. It also has the properties `phrases` and `uses_offsets`.

    Attributes:
        config: The settings, with the backbone's and the method's defaults filled in.
        vocabulary: The names of the `states` and `objects`, as the data spells them. Labels and pairs index these.
        task: The data set's seen and known pairs, and the similarities between its words.
        text: The frozen text encoder. `words(names)` gives one token embedding for each name, `embed(text)` gives a
            text's token embeddings, and `encode(prompts)` turns token embeddings into vectors, with gradients.
        aligned: Whether `features.pooled` is already in the text encoder's space, as with CLIP and SigLIP.
        pooled_width: The width of `features.pooled`.
        token_width: The width of `features.tokens`.
        width: D, the width in which images and text are compared.
        temperature: What cosine similarities are divided by. `queries` applies it.
        distilled: Whether the model is a student whose heads must make up for another image encoder than its teacher's.
        embeddings: `embeddings(prompts)` encodes written prompts as unit vectors, each only once and without gradients.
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
    distilled: bool
    embeddings: TextEmbeddings

    @cached_property
    def phrases(self) -> Vocabulary:
        """The text to encode for each name in `vocabulary`: its description, or else the name in plain words."""
        return phrases_of(self.vocabulary, self.config)

    @property
    def uses_offsets(self) -> bool:
        """Whether the text side is to learn offsets on fixed embeddings, and not soft prompts."""
        return self.config.text_tuning == "residual"


@dataclass(frozen=True)
class Labels:
    """The true labels of a batch.

    Attributes:
        state: [B] indices of states.
        object: [B] indices of objects.
        pair: [B] rows of the method's `seen_pairs`.
    """

    state: Tensor
    object: Tensor
    pair: Tensor


class Method(nn.Module, ABC):
    """The trainable part of a model, between the frozen backbone and the scores.

    Every method is exported in the same form. The image side, `queries`, goes into the encoder's graph. The text side,
    `pair_vectors` and `primitive_vectors`, is computed once and stored as matrices. `fusion` says how their products
    add up to scores. So training, evaluation, export, TensorRT and `verify` work with any subclass.

    A subclass sets `fusion`, and defines `queries`, `losses` and the text vectors that its fusion needs. `defaults`,
    `announce`, `tune` and `settle` are optional. For soft prompts, derive from `PromptedMethod` and define only
    `pair_vectors`. Three helpers are exported beside this class: `learned` makes a parameter from a starting value,
    `lookup` indexes with repeatable gradients, and `unit` applies L2 normalisation.

    The `features` that a method is given hold `pooled` [B, pooled_width] and `tokens` [B, N, token_width]. Both are
    standardised, except that an aligned backbone's `pooled` is its own embedding, unchanged.

    A run stores the state dict, and builds the method again to load it. `relabel` builds it with more names, and fills
    the first rows of each larger parameter from the run. So a method can take new words if their rows start from the
    text encoder, as with `learned(setup.text.words(names))`.

    Args:
        setup: What the method is built from. A subclass's constructor takes this alone, and passes it on first.

    Attributes:
        fusion: `Fusion(space, pair_queries, primitives)`. The first `pair_queries` queries are multiplied by the pair
            vectors. With `primitives`, two more are multiplied by the states' and the objects' vectors. `space` is
            "log" or "probability", and says how the results are combined.
        setup: As it was given.
        seen_pairs: [number of seen pairs, 2] state and object indices of the training pairs, on the method's device.
        trains: Set it to False if the method learns nothing, and so needs no photos.
        tunes_queries: Set it to True if `tune` changes the queries. Otherwise it may change only the text side.
    """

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
        """Choose values for the settings that the user left as None, such as `learning_rate` and `word_vectors`.

        An override need only return those in which it differs from these.

        Args:
            aligned: Whether the backbone's encoders were trained together.

        Returns:
            Values by the name of their setting.
        """
        return {
            "learning_rate": 5e-4,
            "word_vectors": "text-tower",
            "text_tuning": "soft",
            "tidy_labels": True,
            "zero_shot_start": False,
            "word_dropout": 0.0,
            "min_epoch_steps": 0,
            "token_grid": 4 if aligned else None,
            "reject_poor_fit": aligned,
            "reject_distant": True,
            "nearest_positions": True,
            "feature_precision": "auto",
        }

    def announce(self) -> None:
        """Log what the user should know before training starts."""

    def tune(self, merit: Callable[[], float]) -> None:
        """Choose hyperparameters on the validation photos. It is called after each epoch.

        Keep them in buffers, so that the run stores them. `choose_best` does the search for one buffer. With folds, it
        must try the same values in the same order each time.

        Args:
            merit: Scores the buffers' current values on validation, and higher is better. Each call recomputes the
                text side, or with `tunes_queries` the queries instead.
        """

    def settle(self) -> None:
        """Prepare for inference and export. It is called once the trained weights are in place."""

    @abstractmethod
    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Compute the training losses of a batch.

        Args:
            features: The image encoder's output.
            labels: The true labels.

        Returns:
            Scalars by name, already weighted. Training minimises their sum.
        """

    @abstractmethod
    def queries(self, features: Features) -> Tensor:
        """Compute the image embeddings that are multiplied by the text vectors.

        This is exported, so no shape may depend on the data.

        Args:
            features: The image encoder's output.

        Returns:
            [B, Q, D] queries, divided by the temperature, in the order that `fusion` expects.
        """

    def fused_heads(self, scales: Features, shifts: Features) -> nn.Module | None:
        """Build a faster equivalent of the standardisers and `queries`, for export. Defining this is optional.

        Args:
            scales: What the standardisers multiply each channel by, [P] and [C].
            shifts: What they then add.

        Returns:
            A module from features that are not yet standardised to queries, or None to export `queries` as it is.
        """
        return None

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Compute the text vectors of pairs. Define it if `fusion` has pair queries.

        Args:
            pairs: [C, 2] state and object indices, of seen or unseen pairs.

        Returns:
            [C, D] vectors, which are used as they are.
        """
        raise NotImplementedError

    def primitive_vectors(self) -> tuple[Tensor, Tensor]:
        """Compute the text vectors of all states and all objects. Define it if `fusion` has primitives.

        Returns:
            States [S, groups, D] and objects [O, groups, D]. A word's score is the log-sum-exp over its groups, of
            which there may be just one.
        """
        raise NotImplementedError


def zero_shot_defaults(aligned: bool) -> dict[str, Any]:
    """Choose the settings with which training starts from the zero-shot model, which only an aligned backbone has."""
    if not aligned:
        return {}
    return {"text_tuning": "residual", "zero_shot_start": True, "min_epoch_steps": 40, "temperature": 0.02}


def choose_best(buffer: Tensor, values: Iterable[float], merit: Callable[[], float]) -> None:
    """Set `buffer`, in place, to the first of `values` at which the validation score `merit()` is highest."""

    def merit_at(value: float) -> float:
        buffer.fill_(value)
        return merit()

    best = max(values, key=merit_at)
    buffer.fill_(best)
