"""One epoch of optimisation, and one of validation."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from czsl_core.data.dataset import Split
from czsl_core.errors import CzslError
from czsl_core.images.prefetch import batched
from czsl_core.log import track
from czsl_core.metrics import Metrics
from czsl_core.types import Array
from czsl_core.vocabulary import union
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.backbones.base import Features
from czsl_train.config import TrainConfig
from czsl_train.devices import half_type, mixed_precision
from czsl_train.model import Model
from czsl_train.training.distributed import Distributed
from czsl_train.training.features import FeatureSource
from czsl_train.training.losses import Objective

_STATISTICS_PHOTOS = 1024


class _Batch(NamedTuple):
    """Rows of the training photos, and a seed for each."""

    rows: list[int]
    seeds: list[int]


class Trainer:
    """A step adds up the gradients of `accumulate` batches in each process.

    All randomness follows from the seed, the epoch and the batch. So resuming is exact, and two processes
    compute what one would with twice the accumulation.
    """

    def __init__(self, model: Model, config: TrainConfig, objective: Objective, val: Split, team: Distributed) -> None:
        self._model, self._config, self._objective, self._val, self._team = model, config, objective, val, team
        self._features = FeatureSource(model, config)
        self._features.prepare(objective.paths, val.paths, (team.local_rank, team.local_size))
        team.wait()
        groups = _parameter_groups(model, config)
        self._parameters = [parameter for group in groups for parameter in group]
        self._optimiser = torch.optim.Adam(
            [{"params": group} for group in groups], weight_decay=config.weight_decay, fused=True
        )
        self._steps_done, self._totals = 0, defaultdict[str, float](float)  # within the epoch under way
        self._scaler = torch.GradScaler(model.device.type, enabled=half_type(model.device) == torch.float16)

    @torch.no_grad()
    def fit_standardisers(self) -> None:
        chosen = np.random.default_rng(0).permutation(len(self._objective.paths))[:_STATISTICS_PHOTOS]
        self._model.fit_standardisers(self._features.for_evaluation([self._objective.paths[i] for i in chosen]))
        self._model.set_weights(self._team.broadcast(self._model.weights()))

    def train_epoch(self, epoch: int, stop: threading.Event) -> dict[str, float] | None:
        """Return each loss's mean, or None if `stop` cut the epoch short. `state` then holds how far it came."""
        config, team = self._config, self._team
        self._model.train()
        steps = self._plan_steps(epoch)
        count = sum(len(batch.rows) for step in steps for batch in step)
        left = steps[self._steps_done :]
        mine = [batch for step in left for batch in step[team.rank :: team.size]]
        features = self._features.for_training(
            [[self._objective.paths[row] for row in batch.rows] for batch in mine], [batch.seeds for batch in mine]
        )
        for step in track(left, f"Epoch {epoch}", len(left)):
            if any(team.gather(stop.is_set())):
                totals = self._team_totals()
                self._totals = defaultdict(float, totals if team.rank == 0 else {})
                return None
            self._set_learning_rates((epoch - 1 + self._steps_done / len(steps)) / config.epochs)
            photos = sum(len(batch.rows) for batch in step)
            for rows, seeds in step[team.rank :: team.size]:
                torch.manual_seed(seeds[0])
                for name, value in self._backward(features, rows, len(rows) / photos, epoch).items():
                    self._totals[name] += value * len(rows) / count
            if self._parameters:
                self._step()
            self._steps_done += 1
        totals = self._team_totals()
        self._steps_done, self._totals = 0, defaultdict(float)
        return totals

    def validate(self, tune: bool) -> tuple[Array, Metrics]:
        """The validation queries [N, Q, D] and their closed-world metrics, after the method may `tune` itself."""
        model, val, team = self._model.eval(), self._val, self._team
        mine = [val.paths[i] for i in np.array_split(np.arange(len(val.paths)), team.size)[team.rank]]
        candidates = union(model.task.seen_pairs, val.pairs)

        def all_queries() -> Array:
            return np.concatenate(team.gather(self._features.queries(mine)))

        def metrics(scorer: Scorer, queries: Array) -> Metrics:
            return scorer.sweep(queries, val.labels).metrics()

        # Only the side that is being tuned is computed again.
        if model.method.tunes_queries:
            scorer = model.build_scorer(candidates)
            if tune:
                model.method.tune(lambda: metrics(scorer, all_queries()).merit)
            queries = all_queries()
        else:
            queries = all_queries()
            if tune:
                model.method.tune(lambda: metrics(model.build_scorer(candidates), queries).merit)
            scorer = model.build_scorer(candidates)
        return queries, metrics(scorer, queries)

    def state(self) -> dict[str, Array]:
        """The latest weights, the optimiser's moments, and how far the epoch has come."""
        state = {f"weights/{name}": value for name, value in self._model.weights().items()}
        state["steps"] = np.array(self._steps_done)
        state |= {f"loss/{i:03}/{name}": np.array(value) for i, (name, value) in enumerate(self._totals.items())}
        for index, moments in self._optimiser.state_dict()["state"].items():
            state.update({f"adam/{index}/{key}": value.cpu().numpy() for key, value in moments.items()})
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        weights, moments = {}, defaultdict[int, dict[str, torch.Tensor]](dict)
        for name, value in sorted(state.items()):
            match name.split("/", 2):
                case ["steps"]:
                    self._steps_done = int(value)
                case ["loss", _, key] if self._team.rank == 0:
                    self._totals[key] = float(value)
                case ["weights", key]:
                    weights[key] = value
                case ["adam", index, key]:
                    moments[int(index)][key] = torch.tensor(value)
        self._model.set_weights(weights)
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})

    def _plan_steps(self, epoch: int) -> list[list[_Batch]]:
        """Each step's batches, for all processes. A small set is gone through until there are `min_epoch_steps`."""
        config, count = self._config, len(self._objective.paths)
        random = np.random.default_rng([config.seed, epoch])
        steps: list[list[_Batch]] = []
        while len(steps) < (config.min_epoch_steps or 1):
            order = random.permutation(count).tolist()
            seeds = random.integers(2**63, size=count).tolist()
            batches = (_Batch(rows, [seeds[row] for row in rows]) for rows in batched(order, config.batch_size))
            steps += batched(batches, config.accumulate * self._team.size)
        return steps

    def _team_totals(self) -> dict[str, float]:
        shares = self._team.gather(self._totals)
        return {name: sum(share[name] for share in shares) for name in shares[0]}

    def _backward(self, features: Iterator[Features], rows: list[int], weight: float, epoch: int) -> dict[str, float]:
        model, batch = self._model, next(features)
        with mixed_precision(model.device):
            losses = self._objective.losses(model.standardise(batch), rows)
        terms = torch.stack(list(losses.values()))
        values = dict(zip(losses, terms.tolist(), strict=True))
        for name, value in values.items():
            if not math.isfinite(value):
                kept = f"The run keeps its best epoch up to {epoch - 1}." if epoch > 1 else "No run was written."
                raise CzslError(f"The {name} loss became {value} in epoch {epoch}. {kept} Lower learning_rate.")
        if self._parameters:  # a student may have only its standardisers to fit
            self._scaler.scale(weight * terms.sum()).backward()
        return values

    def _step(self) -> None:
        for parameter in self._parameters:  # a process may have had no batch in an epoch's last step
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._team.all_reduce([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        self._scaler.scale(torch.zeros((), device=self._model.device))  # which sets the scaler up in such a process
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()

    def _set_learning_rates(self, progress: float) -> None:
        config = self._config
        factor = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1.0
        rates = (config.learning_rate, config.adapt_learning_rate, config.text_learning_rate or config.learning_rate)
        for group, rate in zip(self._optimiser.param_groups, rates, strict=True):
            assert rate is not None, "the method's defaults fill this in"
            group["lr"] = rate * factor


def _parameter_groups(model: Model, config: TrainConfig) -> list[list[torch.nn.Parameter]]:
    """What learns at `learning_rate`, at `adapt_learning_rate`, and at `text_learning_rate`."""
    text = model.text_parameters() if config.text_learning_rate else set()
    method = {name: parameter for name, parameter in model.method.named_parameters() if parameter.requires_grad}
    return [
        [parameter for name, parameter in method.items() if name not in text],
        [parameter for parameter in model.tower.parameters() if parameter.requires_grad],
        [parameter for name, parameter in method.items() if name in text],
    ]
