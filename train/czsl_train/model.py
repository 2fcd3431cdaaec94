"""A tower and a method put together, and frozen for use."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError, first_line
from czsl_core.log import log, log_time_estimate, track
from czsl_core.types import Array, World
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.backbones import load_backbone
from czsl_train.backbones.base import Backbone, Features
from czsl_train.backbones.finetuning import adapt, merge
from czsl_train.backbones.text_cache import TextEmbeddings
from czsl_train.label_text import phrases_of
from czsl_train.methods.base import Setup
from czsl_train.methods.registry import find_method
from czsl_train.run import Run, RunRecord, Task

_FREEZE_CHUNK = 256


class Standardiser(nn.Module):
    """Gives each channel zero mean and a chosen spread, since depths differ greatly in scale."""

    scale: Tensor
    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))

    def fit(self, moments: Tensor, emphasis: Tensor) -> None:
        """`moments` [2, C] are the means and mean squares, and `emphasis` [C] is the spread to give."""
        means, mean_squares = moments
        variance = (mean_squares - means**2).clamp(min=0)
        # The floor keeps a channel that is nearly dead in training from exploding on another photo.
        self.scale.copy_(emphasis * (variance + 1e-3 * variance.mean() + 1e-12).rsqrt())
        self.shift.copy_(-means * self.scale)

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.shift, values, self.scale)


class Model(nn.Module):
    """Called on uint8 pixels [B, H, W, 3], it is the encoder, and gives queries [B, Q, D]."""

    def __init__(self, backbone: Backbone, record: RunRecord, task: Task) -> None:
        super().__init__()
        config, vocabulary = record.config, record.vocabulary
        assert config.width and config.temperature, "load_backbone fills these in"
        self.backbone, self.vocabulary, self.task, self.tower = backbone, vocabulary, task, backbone.vision
        self.example = _example_features(backbone)
        widths = self.example.pooled.shape[1], self.example.tokens.shape[2]
        self.pooled_standardiser, self.token_standardiser = map(Standardiser, widths)
        setup = Setup(
            config,
            vocabulary,
            task,
            backbone.text,
            backbone.aligned,
            *widths,
            config.width,
            config.temperature,
            phrases_of(vocabulary, config),
            TextEmbeddings(backbone, config),
            distilled=record.teacher is not None,
        )
        self.method = find_method(config.method, record.method_code)(setup)
        if config.adapt != "none" and not self.method.trains and not setup.distilled:
            raise CzslError(f"{config.method} trains nothing, so it cannot adapt the tower. Remove the setting adapt.")
        adapt(self.tower, config)

    @classmethod
    def load(cls, run: Run) -> "Model":
        """The run's best epoch, on the CPU, for inference."""
        backbone, _ = load_backbone(run.record.config, run.record.towers)
        if run.record.method_code is not None:
            log.info("Running the code of %s, which %s holds", run.record.config.method, run.folder)
        with torch.random.fork_rng(devices=[]):
            model = cls(backbone, run.record, run.task())
        return model.for_inference(run.weights())

    def for_inference(self, weights: Mapping[str, Array]) -> "Model":
        """Take trained weights, for inference only."""
        self.set_weights(weights)
        self.tower.fold_branches()
        merge(self.tower)
        self.method.settle()
        return self.eval()

    @property
    def device(self) -> torch.device:
        return self.token_standardiser.scale.device

    def place(self, device: torch.device) -> None:
        self.to(device)
        self.backbone.text.network.to(device)

    def train(self, mode: bool = True) -> "Model":
        super().train(mode)
        self.tower.eval()  # its batch norms keep their pretrained statistics
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        return self.heads(self.tower(pixels))

    def heads(self, features: Features) -> Tensor:
        return self.method.queries(self.standardise(features))

    def standardise(self, features: Features) -> Features:
        return Features(self.pooled_standardiser(features.pooled), self.token_standardiser(features.tokens))

    def fit_standardisers(self, batches: Iterable[Features]) -> None:
        pooled, tokens = [], []
        for batch in batches:
            pooled.append(torch.stack([batch.pooled, batch.pooled**2], dim=1))
            tokens.append(torch.stack([batch.tokens.mean(dim=1), (batch.tokens**2).mean(dim=1)], dim=1))
        # Late stages have the most channels, and would drown out the early ones in which many states live.
        widths = self.tower.depth_widths(self.backbone.preprocessing.size)
        emphasis = torch.cat([torch.full((n,), n**-self.method.setup.config.depth_balance) for n in widths])
        emphasis = (emphasis / emphasis.square().mean().sqrt()).to(self.device)
        self.token_standardiser.fit(torch.cat(tokens).mean(dim=0), emphasis)
        if not self.backbone.aligned:  # an aligned embedding meets the text as it is
            moments = torch.cat(pooled).mean(dim=0)
            is_by_depth = moments.shape[1] == len(
                emphasis
            )  # or else it is the embedding of a shortened image-text model
            self.pooled_standardiser.fit(moments, emphasis if is_by_depth else torch.ones_like(moments[0]))

    def text_parameters(self) -> set[str]:
        """The method's parameters that its text matrices depend on. Gradients tell, so that a method need not."""
        method = self.method
        parameters = {name: parameter for name, parameter in method.named_parameters() if parameter.requires_grad}
        with torch.enable_grad():
            vectors = list(method.primitive_vectors()) if method.fusion.primitives else []
            if method.fusion.pair_queries:
                vectors.append(method.pair_vectors(torch.tensor(self.task.known_pairs[:2], device=self.device).long()))
            total = torch.stack([vector.sum() for vector in vectors]).sum()
        if not total.requires_grad:
            return set()
        gradients = torch.autograd.grad(total, list(parameters.values()), allow_unused=True)
        return {name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}

    def weights(self) -> dict[str, Array]:
        """A copy of all but the frozen parts of the towers."""
        return {name: value.detach().cpu().numpy().copy() for name, value in self._own_state().items()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        own = self._own_state()
        if {name: tuple(v.shape) for name, v in own.items()} != {name: v.shape for name, v in weights.items()}:
            raise CzslError("The run's weights do not fit its method. If the method's code changed, train again.")
        for name, value in own.items():
            value.copy_(torch.from_numpy(weights[name]))

    def _own_state(self) -> dict[str, Tensor]:
        adapted = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        return {name: v for name, v in self.state_dict().items() if name in adapted or not name.startswith("tower.")}

    @torch.no_grad()
    def encode(self, pixels: Array) -> Array:
        # This is what bundles are held to, so a GPU's convolutions may not round to TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self(torch.tensor(pixels, device=self.device)).cpu().numpy()

    @torch.no_grad()
    def build_scorer(self, pairs: Array) -> Scorer:
        """Encode the text of the candidates `pairs` [C, 2] once. The bias is left at 0."""
        method, matrices = self.method, {}
        if method.fusion.pair_queries:
            starts = range(0, len(pairs), _FREEZE_CHUNK)
            timed = log_time_estimate(starts, len(starts), f"Encoding the text of {len(pairs):,} pairs")
            for start in track(timed, "Encoding pairs", len(starts)):
                chunk = torch.tensor(pairs[start : start + _FREEZE_CHUNK], device=self.device).long()
                vectors = method.pair_vectors(chunk).cpu().numpy()
                if not start:
                    matrices["pairs"] = np.empty((len(pairs), vectors.shape[1]), dtype=np.float32)
                matrices["pairs"][start : start + len(vectors)] = vectors
        if method.fusion.primitives:
            matrices["states"], matrices["objects"] = (v.cpu().numpy().copy() for v in method.primitive_vectors())
        seen = self.vocabulary.locate(pairs, self.task.seen_pairs) >= 0
        return Scorer(method.fusion, self.vocabulary, pairs, seen, matrices)

    def candidates(self, world: World) -> Array:
        """What a bundle holds: every pair of the data set, or all states times all objects."""
        return self.task.known_pairs if world == "closed" else self.vocabulary.all_pairs()


def _example_features(backbone: Backbone) -> Features:
    size = backbone.preprocessing.size
    try:
        with torch.no_grad():
            return backbone.vision(torch.zeros(1, size, size, 3, dtype=torch.uint8))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise CzslError(f"The tower cannot take {size} pixels: {first_line(error)}. Change --image-size.") from error
