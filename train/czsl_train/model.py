"""The model: a backbone's image encoder, feature standardisation, and a method's heads and text embeddings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError, first_line
from czsl_core.log import log_time_estimate, track
from czsl_core.types import Array, World
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.adaptation.finetuning import adapt, merge
from czsl_train.adaptation.pruning import prune, resize_mlps
from czsl_train.adaptation.spec import EncoderSpec
from czsl_train.backbones import load_backbone
from czsl_train.backbones.base import Backbone, Features
from czsl_train.backbones.text_cache import TextEmbeddings
from czsl_train.methods.base import Setup
from czsl_train.methods.registry import find_method
from czsl_train.run import Run, RunRecord, Task

# How the names of the image encoder's weights start.
IMAGE_ENCODER_PREFIX = "tower."
_PAIRS_PER_CHUNK = 256


class Standardiser(nn.Module):
    """Gives each channel zero mean and a chosen standard deviation, since layers differ greatly in scale.

    It is the identity until it has been fitted.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))

    def fit(self, moments: Tensor, target_std: Tensor) -> None:
        """Give each channel its `target_std` [C], from `moments` [2, C]: its mean and mean square in training."""
        means, mean_squares = moments
        variance = (mean_squares - means**2).clamp(min=0)
        # The floor keeps a channel that is nearly dead in training from exploding on another photo.
        floored_variance = variance + 1e-3 * variance.mean() + 1e-12
        self.scale.copy_(target_std * floored_variance.rsqrt())
        self.shift.copy_(-means * self.scale)

    def forward(self, values: Tensor) -> Tensor:
        """Standardise `values` [..., C] along the last axis."""
        return torch.addcmul(self.shift, values, self.scale)


class Model(nn.Module):
    """A backbone and a method, which together embed photos and pairs.

    Called on pixels, it is the encoder that gets exported. `build_scorer` gives the other half of a bundle.

    Attributes:
        record: That of its run, when the model was built.
        tower: The backbone's image encoder. The text encoder is not a submodule, so it is in no state dict.
        example: The features of one black image, on the CPU, which give the shapes of all features.
    """

    def __init__(self, backbone: Backbone, record: RunRecord, task: Task) -> None:
        super().__init__()
        config = record.config
        assert config.width and config.temperature, "load_backbone fills these in"
        self.backbone = backbone
        self.record = record
        self.vocabulary = record.vocabulary
        self.task = task
        self.tower = backbone.vision
        self.example = _example_features(backbone)

        pooled_width = self.example.pooled.shape[1]
        token_width = self.example.tokens.shape[2]
        self.pooled_standardiser = Standardiser(pooled_width)
        self.token_standardiser = Standardiser(token_width)

        setup = Setup(
            config=config,
            vocabulary=record.vocabulary,
            task=task,
            text=backbone.text,
            aligned=backbone.aligned,
            pooled_width=pooled_width,
            token_width=token_width,
            width=config.width,
            temperature=config.temperature,
            distilled=record.has_new_heads,
            embeddings=TextEmbeddings(backbone, config),
        )
        method_class = find_method(config.method, record.method_code)
        self.method = method_class(setup)

        if config.adapt != "none" and not self.method.trains and not record.teacher:
            raise CzslError(
                f"{config.method} trains nothing, so it cannot fine-tune the image encoder. Remove the setting adapt."
            )
        prune(self.tower, config)
        adapt(self.tower, config)

    @classmethod
    def load(cls, run: Run) -> "Model":
        """Load a run's best epoch for inference, on the CPU. This executes a custom method's code, if it is trusted."""
        find_method(run.record.config.method, run.record.method_code)  # refuses untrusted code before any download
        backbone, _ = load_backbone(run.record.config, run.record.towers)
        with torch.random.fork_rng(devices=[]):  # initialising the heads must not use up the caller's random numbers
            model = cls(backbone, run.record, run.task())
        return model.for_inference(run.weights())

    def pretrained(self, encoder: EncoderSpec) -> "Model":
        """Build an untrained model like this one, on the CPU, with another form of the same backbone."""
        settings = vars(encoder) | ({} if encoder.image_size else {"aspect_ratio": 1.0})
        backbone, config = load_backbone(self.record.config.updated(settings), self.backbone.sources)
        with torch.random.fork_rng(devices=[]):
            return Model(backbone, replace(self.record, config=config), self.task).eval()

    def for_inference(self, weights: Mapping[str, Array]) -> "Model":
        """Load trained weights, and fold away what only training needs. The model cannot be trained afterwards."""
        self.set_weights(weights)
        self.tower.fold_branches()
        merge(self.tower)
        self.method.settle()
        return self.eval()

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return self.token_standardiser.scale.device

    def place(self, device: torch.device) -> None:
        """Move the model together with its text encoder, which `to` would leave behind."""
        self.to(device)
        self.backbone.text.network.to(device)

    def train(self, mode: bool = True) -> "Model":
        """Set the training mode of all but the image encoder, whose batch norms keep their pretrained statistics."""
        super().train(mode)
        self.tower.eval()
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        """Embed preprocessed uint8 photos [B, H, W, 3] as queries [B, Q, D]."""
        return self.heads(self.tower(pixels))

    def heads(self, features: Features) -> Tensor:
        """Turn the image encoder's output, not yet standardised, into queries [B, Q, D]."""
        return self.method.queries(self.standardise(features))

    def heads_for_export(self) -> Callable[[Features], Tensor]:
        """Return the fastest equivalent of `heads`, with the weights as they are now."""
        scales = Features(self.pooled_standardiser.scale, self.token_standardiser.scale)
        shifts = Features(self.pooled_standardiser.shift, self.token_standardiser.shift)
        fused = self.method.fused_heads(scales, shifts)
        return self.heads if fused is None else fused

    def standardise(self, features: Features) -> Features:
        """Standardise the image encoder's pooled vectors [B, P] and tokens [B, N, C] for the method."""
        return Features(self.pooled_standardiser(features.pooled), self.token_standardiser(features.tokens))

    def fit_standardisers(self, batches: Iterable[Features]) -> None:
        """Fit both standardisers on the features of a sample of the training photos, before training starts."""
        pooled_moments = []
        token_moments = []
        for pooled, tokens in batches:
            pooled_moments.append(torch.stack([pooled, pooled**2], dim=1))
            token_moments.append(torch.stack([tokens.mean(dim=1), (tokens**2).mean(dim=1)], dim=1))

        target_std = self._depth_balanced_std()
        self.token_standardiser.fit(torch.cat(token_moments).mean(dim=0), target_std)

        if self.backbone.aligned:
            return  # the pooled vector is already in the text encoder's space, and must stay there
        moments = torch.cat(pooled_moments).mean(dim=0)
        if moments.shape[1] != len(target_std):
            # This is the embedding of a truncated image-text model, and not one summary of each layer.
            target_std = torch.ones_like(moments[0])
        self.pooled_standardiser.fit(moments, target_std)

    def _depth_balanced_std(self) -> Tensor:
        """Give each of the C token channels a scale of (its layer's width) ** -depth_balance, with a mean square of 1.

        Late stages have the most channels, and would otherwise drown out the early ones, where many states show.
        """
        balance = self.method.setup.config.depth_balance
        widths = self.tower.depth_widths(self.backbone.preprocessing.shape)
        std = torch.cat([torch.full((width,), width**-balance) for width in widths])
        root_mean_square = std.square().mean().sqrt()
        return (std / root_mean_square).to(self.device)

    def text_parameters(self) -> set[str]:
        """Name the trainable parameters within `method` that its text embeddings depend on.

        Gradients reveal them, so a method does not have to list them.
        """
        method = self.method
        parameters = {name: parameter for name, parameter in method.named_parameters() if parameter.requires_grad}
        embeddings: list[Tensor] = []
        with torch.enable_grad():
            if method.fusion.primitives:
                embeddings.extend(method.primitive_vectors())
            if method.fusion.pair_queries:
                some_pairs = torch.tensor(self.task.known_pairs[:2], device=self.device).long()
                embeddings.append(method.pair_vectors(some_pairs))
            total = torch.stack([embedding.sum() for embedding in embeddings]).sum()
        if not total.requires_grad:
            return set()
        gradients = torch.autograd.grad(total, list(parameters.values()), allow_unused=True)
        return {name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}

    def freeze_text(self) -> None:
        """Stop training whatever the text embeddings depend on."""
        for name in self.text_parameters():
            self.method.get_parameter(name).requires_grad_(False)

    def weights(self) -> dict[str, Array]:
        """Copy the weights that a run stores: the state dict without the frozen parts of the backbone."""
        return {name: value.detach().cpu().numpy().copy() for name, value in self._stored_state().items()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Overwrite the weights that a run stores, given as `weights` returns them."""
        self.match_widths(weights)
        state = self._stored_state()
        expected_shapes = {name: tuple(value.shape) for name, value in state.items()}
        given_shapes = {name: value.shape for name, value in weights.items()}
        if given_shapes != expected_shapes:
            raise CzslError("The run's weights do not fit its method. If the method's code changed, train again.")
        for name, value in state.items():
            value.copy_(torch.from_numpy(weights[name]))

    def match_widths(self, weights: Mapping[str, Array]) -> None:
        """Give pruned MLPs the widths that they have in a run's `weights`, which must be set afterwards."""
        if self.record.config.mlp_share < 1:
            resize_mlps(self.tower, weights, IMAGE_ENCODER_PREFIX)

    def _stored_state(self) -> dict[str, Tensor]:
        stored = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        stored |= {IMAGE_ENCODER_PREFIX + name for name in self.tower.changed_weights}
        return {
            name: value
            for name, value in self.state_dict().items()
            if name in stored or not name.startswith(IMAGE_ENCODER_PREFIX)
        }

    @torch.no_grad()
    def encode(self, pixels: Array) -> Array:
        """Embed preprocessed uint8 photos [B, H, W, 3] as queries [B, Q, D], in full fp32."""
        # Bundles are checked against this output, so a GPU's convolutions may not round to TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            queries = self(torch.tensor(pixels, device=self.device))
        return queries.cpu().numpy()

    @torch.no_grad()
    def build_scorer(self, pairs: Array) -> Scorer:
        """Encode the text of the candidate `pairs` [C, 2] once, so that scoring photos needs no text encoder.

        The scorer is not yet calibrated: its unseen bias is 0.
        """
        fusion = self.method.fusion
        matrices = {}
        if fusion.pair_queries and len(pairs):
            matrices["pairs"] = self._encode_pairs(pairs)
        if fusion.primitives:
            states, objects = self.method.primitive_vectors()
            matrices["states"] = states.cpu().numpy().copy()
            matrices["objects"] = objects.cpu().numpy().copy()
        is_seen = self.vocabulary.locate(pairs, self.task.seen_pairs) >= 0
        return Scorer(fusion, self.vocabulary, pairs, is_seen, matrices)

    def _encode_pairs(self, pairs: Array) -> Array:
        """Embed pairs [C, 2] as [C, D], in chunks. They fill one array, so a large open world is in memory once."""
        starts = range(0, len(pairs), _PAIRS_PER_CHUNK)
        timed_starts = log_time_estimate(starts, len(starts), f"Encoding the text of {len(pairs):,} pairs")
        for start in track(timed_starts, "Encoding pairs", len(starts)):
            rows = slice(start, start + _PAIRS_PER_CHUNK)
            chunk = torch.tensor(pairs[rows], device=self.device).long()
            embeddings = self.method.pair_vectors(chunk).cpu().numpy()
            if start == 0:  # only the first chunk tells D
                matrix = np.empty((len(pairs), embeddings.shape[1]), dtype=np.float32)
            matrix[rows] = embeddings
        return matrix

    def candidates(self, world: World) -> Array:
        """List the pairs [C, 2] that a bundle chooses among.

        The closed world is the data set's pairs. The open world is the user's list, or else every combination.
        """
        if world == "closed":
            return self.task.known_pairs
        return self.task.listed_pairs if len(self.task.listed_pairs) else self.vocabulary.all_pairs()


def _example_features(backbone: Backbone) -> Features:
    """Run the image encoder on one black image, which also shows whether it accepts the image size."""
    size = backbone.preprocessing.size
    try:
        with torch.no_grad():
            return backbone.vision(torch.zeros(1, *backbone.preprocessing.shape, 3, dtype=torch.uint8))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise CzslError(
            f"The image encoder cannot take {size} pixels: {first_line(error)}. Change --image-size."
        ) from error
