"""What training minimises: a weighted sum of terms, which the setting `losses` names.

To add a term, subclass `Term` and list it in `_TERMS`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_train.adaptation.spec import EncoderSpec
from czsl_train.backbones.base import Features
from czsl_train.config import TrainConfig
from czsl_train.methods.base import Labels
from czsl_train.model import Model
from czsl_train.training.examples import Batch, Examples
from czsl_train.training.features import FeatureSource
from czsl_train.training.text_side import DISTILLATION_TEMPERATURE, Logits, TextSide

_UNLABELLED = -1


class Term(ABC):
    """One term of the loss, for a model that is on its device. Its constructor computes any targets.

    Attributes:
        needs_teacher: Whether it reads `examples.teacher`.
    """

    needs_teacher: ClassVar[bool] = False

    def __init__(self, model: Model, examples: Examples, text: TextSide) -> None:
        self.model = model
        self.text = text

    @abstractmethod
    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Compute its parts for a batch, as scalars by name. Each is a mean over all the batch's photos."""


class _Labels(Term):
    """The method's own losses, or cross-entropies against a teacher's text side. An unlabelled photo counts as 0."""

    def __init__(self, model: Model, examples: Examples, text: TextSide) -> None:
        super().__init__(model, examples, text)
        self._has_teachers_text = examples.teacher is not None and model.record.config.freeze_text
        labels = examples.labelled.labels
        # A state, an object and a row of the seen pairs. A student's photo of any other pair is unlabelled.
        self._indices = np.full((len(examples.paths), 3), _UNLABELLED)
        self._indices[: len(labels)] = np.column_stack([labels, model.vocabulary.locate(labels, model.task.seen_pairs)])
        self._indices[self._indices[:, 2] < 0] = _UNLABELLED

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        indices = self._indices[batch.rows]
        if self._has_teachers_text:
            return {"labels": self._cross_entropy(self.text.logits(batch.queries), self._labels(indices))}
        rows = np.flatnonzero(indices[:, 2] != _UNLABELLED).tolist()
        if not rows:
            return {}
        share = len(rows) / len(indices)
        features = batch.features if share == 1 else Features(batch.features.pooled[rows], batch.features.tokens[rows])
        losses = self.model.method.losses(features, self._labels(indices[rows]))
        return {name: share * loss for name, loss in losses.items()}

    def _labels(self, indices: Array) -> Labels:
        return Labels(*torch.from_numpy(indices).long().to(self.model.device).T)

    def _cross_entropy(self, scores: Logits, labels: Labels) -> Tensor:
        seen_count = len(self.model.task.seen_pairs)
        tasks = [(pair_logits[:, :seen_count], labels.pair) for pair_logits in scores.pairs if seen_count]
        tasks += zip(scores.primitives, (labels.state, labels.object), strict=False)
        total = torch.zeros((), device=labels.pair.device)
        for task_logits, target in tasks:
            total = total + functional.cross_entropy(task_logits, target, ignore_index=_UNLABELLED, reduction="sum")
        return total / len(labels.pair)


class _Scores(Term):
    """The KL divergences from the teacher's softened predictions (Hinton et al., 2015)."""

    needs_teacher = True

    def __init__(self, model: Model, examples: Examples, text: TextSide) -> None:
        super().__init__(model, examples, text)
        assert examples.teacher
        self._queries = examples.teacher.queries(examples.paths)
        shares_text = model.record.config.freeze_text
        self._teacher_text = text if shares_text else TextSide(examples.teacher.model, model.device, fixed=True)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        student = self.text.logits(batch.queries)
        teacher = self._teacher_text.logits(batch.targets(self._queries))
        divergences = []
        for own, target in zip(student.pairs + student.primitives, teacher.pairs + teacher.primitives, strict=True):
            log_probabilities = (own / DISTILLATION_TEMPERATURE).log_softmax(dim=1)
            probabilities = (target / DISTILLATION_TEMPERATURE).softmax(dim=1)
            divergences.append(functional.kl_div(log_probabilities, probabilities, reduction="batchmean"))
        return {"scores": DISTILLATION_TEMPERATURE**2 * torch.stack(divergences).sum()}


class _Queries(Term):
    """The distance from the teacher's queries, which keeps new words valid."""

    needs_teacher = True

    def __init__(self, model: Model, examples: Examples, text: TextSide) -> None:
        super().__init__(model, examples, text)
        assert examples.teacher
        self._queries = examples.teacher.queries(examples.paths)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        return {"queries": _relative_errors(batch.queries, batch.targets(self._queries)).sum(dim=1).mean()}


class _Embedding(Term):
    """The distance from the embedding of the whole, frozen backbone: a teacher that has seen no label."""

    def __init__(self, model: Model, examples: Examples, text: TextSide) -> None:
        super().__init__(model, examples, text)
        teacher = model.pretrained(EncoderSpec(model.record.config.backbone))
        if teacher.example.pooled.shape != model.example.pooled.shape:
            raise CzslError("With so few blocks, the loss embedding has nothing to compare. Remove one of the two.")
        teacher.place(model.device)
        features = FeatureSource(teacher, teacher.record.config)
        features.prepare((), examples.paths)
        self._embeddings = np.concatenate([each.pooled.cpu() for each in features.for_evaluation(examples.paths)])

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        targets = self.model.pooled_standardiser(batch.targets(self._embeddings))
        return {"embedding": _relative_errors(batch.features.pooled, targets).mean()}


_TERMS: dict[str, type[Term]] = {"labels": _Labels, "scores": _Scores, "queries": _Queries, "embedding": _Embedding}


class Objective:
    """The loss of a model that is on its device. Building it runs any teacher on the photos, which can take long."""

    def __init__(self, model: Model, examples: Examples) -> None:
        config = model.record.config
        text = TextSide(model, model.device, fixed=config.freeze_text)
        if text.is_stuck_at_zero:
            raise CzslError("This method's text side starts at zero, so it must train. Remove the setting freeze_text.")
        self._model = model
        self._terms = [(weight, _TERMS[name](model, examples, text)) for name, weight in config.losses.items()]

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        """Compute the weighted losses, by name, of the standardised features of the photos at `rows`."""
        batch = Batch(self._model, features, rows)
        return {name: weight * loss for weight, term in self._terms for name, loss in term(batch).items()}


def check_losses(config: TrainConfig, has_teacher: bool, has_unlabelled: bool) -> None:
    """Refuse losses that do not exist, that cannot be computed, or that would leave photos unused."""
    for name in config.losses:
        if name not in _TERMS:
            raise CzslError(f"There is no loss '{name}'. Use {', '.join(_TERMS)}.")
        if _TERMS[name].needs_teacher and not has_teacher:
            raise CzslError(f"The loss {name} needs a run to learn from. Use distill, or the loss embedding.")
    if "embedding" in config.losses and config.adapt == "none":
        raise CzslError("The loss embedding trains the image encoder, which is frozen. Set adapt to lora-all.")
    if has_unlabelled and config.losses.keys() == {"labels"}:
        raise CzslError(
            "The loss labels learns nothing from unlabelled photos. Add another, as in "
            "--set adapt=lora-all --set 'losses={labels=1, embedding=1}'."
        )


def _relative_errors(vectors: Tensor, targets: Tensor) -> Tensor:
    """Divide the squared distance between vectors [..., D] by the targets' squared length."""
    return (vectors - targets).square().sum(dim=-1) / targets.square().sum(dim=-1)
