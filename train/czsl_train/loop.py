"""One epoch of optimisation, and one of validation."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from czsl_core.dataset import Split
from czsl_core.errors import CzslError
from czsl_core.loading import batched
from czsl_core.metrics import Metrics
from czsl_core.progress import track
from czsl_core.vocabulary import Array, union
from czsl_train.config import TrainConfig
from czsl_train.devices import half_type, mixed_precision
from czsl_train.methods.base import Labels
from czsl_train.model import Model
from czsl_train.tokens import TokenCache

_STATISTICS_PHOTOS = 1024
_EVALUATION_BATCH = 64


class Trainer:
    def __init__(self, model: Model, config: TrainConfig, train: Split, val: Split) -> None:
        self._model, self._config, self._train, self._val = model, config, train, val
        self._tokens = TokenCache(model.backbone, model.example, config.cache_gb, model.device)
        self._tokens.fill(train.paths + val.paths)
        columns = model.vocabulary.locate(train.labels, model.task.seen_pairs)
        self._labels = torch.from_numpy(np.column_stack([train.labels, columns])).to(model.device)
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._optimiser = torch.optim.Adam(
            self._parameters.values(), config.learning_rate, weight_decay=config.weight_decay, fused=True
        )
        self._scaler = torch.GradScaler(model.device.type, enabled=half_type(model.device) == torch.float16)

    def fit_standardisers(self) -> None:
        chosen = np.random.default_rng(0).permutation(len(self._train.paths))[:_STATISTICS_PHOTOS]
        photos = [self._train.paths[i] for i in chosen]
        self._model.fit_standardisers(self._tokens.batches(photos, _EVALUATION_BATCH))

    def train_epoch(self, epoch: int) -> dict[str, float]:
        """Return each loss's mean. All randomness follows from the seed and `epoch`, so resuming is exact."""
        model, config = self._model.train(), self._config
        random = np.random.default_rng([config.seed, epoch])
        torch.manual_seed(int(random.integers(2**63)))
        order = random.permutation(len(self._train.paths))
        steps = list(batched(order.tolist(), config.batch_size))
        batches = self._tokens.batches([self._train.paths[i] for i in order], config.batch_size)
        totals: dict[str, float] = defaultdict(float)
        for step, (rows, features) in enumerate(zip(track(steps, f"Epoch {epoch}", len(steps)), batches, strict=True)):
            self._set_learning_rate((epoch - 1 + step / len(steps)) / config.epochs)
            with mixed_precision(model.device):
                losses = model.method.losses(model.standardise(features), Labels(*self._labels[rows].T))
            terms = torch.stack(list(losses.values()))
            for name, value in zip(losses, terms.tolist(), strict=True):
                if not math.isfinite(value):
                    kept = f"The run keeps its best epoch up to {epoch - 1}." if epoch > 1 else "No run was written."
                    raise CzslError(f"The {name} loss became {value} in epoch {epoch}. {kept} Lower learning_rate.")
                totals[name] += value * len(rows) / len(order)
            self._optimiser.zero_grad()
            self._scaler.scale(terms.sum()).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
        return dict(totals)

    @torch.no_grad()
    def validate(self) -> tuple[Array, Metrics]:
        """The validation queries [N, Q, D], and their closed-world metrics."""
        model, val = self._model.eval(), self._val
        batches = self._tokens.batches(val.paths, _EVALUATION_BATCH)
        queries = np.concatenate([model.heads(features).cpu().numpy() for features in batches])
        scorer = model.freeze(union(model.task.seen_pairs, val.pairs))
        return queries, scorer.sweep(queries, val.labels).metrics()

    def state(self) -> dict[str, Array]:
        """The latest weights and the optimiser's moments."""
        state = {f"weights/{name}": value for name, value in self._model.weights().items()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            state.update({f"adam/{index}/{key}": value.cpu().numpy() for key, value in moments.items()})
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        weights, moments = {}, defaultdict[int, dict[str, torch.Tensor]](dict)
        for name, value in state.items():
            match name.split("/"):
                case ["weights", key]:
                    weights[key] = value
                case ["adam", index, key]:
                    moments[int(index)][key] = torch.tensor(value)
        self._model.set_weights(weights)
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})

    def _set_learning_rate(self, progress: float) -> None:
        factor = (1 + math.cos(math.pi * progress)) / 2 if self._config.schedule == "cosine" else 1.0
        for group in self._optimiser.param_groups:
            group["lr"] = self._config.learning_rate * factor
