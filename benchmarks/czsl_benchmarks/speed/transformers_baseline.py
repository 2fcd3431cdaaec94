"""The baseline that needs no tool at all: transformers' own processor and model, with the text encoded once."""

import io
from typing import Any

import torch
import transformers
from PIL import Image

from czsl_core.types import Array
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_train.backbones.hf import load_pretrained, quiet
from czsl_train.backbones.hf_image_text import ClipVision, SiglipVision
from czsl_train.backbones.hub import fetch
from czsl_train.methods.offsets import pair_embeddings
from czsl_train.model import Model


def is_transformers_model(model: Model) -> bool:
    """Tell whether a run's backbone is an image-text model from transformers, as `TransformersBaseline` needs."""
    return isinstance(model.tower, SiglipVision | ClipVision)


class TransformersBaseline:
    """Ranks `pairs` [C, 2] zero-shot with a run's pretrained backbone at its own image size, using nothing trained."""

    def __init__(self, model: Model, pairs: Array) -> None:
        sources = model.backbone.sources
        files = fetch(sources[0].name, sources)
        with quiet():
            self._processor: Any = transformers.AutoImageProcessor.from_pretrained(
                files.folder, trust_remote_code=False
            )
        self._network = load_pretrained(files)
        # The same encoder's embeddings, which the run has usually cached.
        self._text = pair_embeddings(model.method.setup, torch.from_numpy(pairs).long())

    @torch.inference_mode()
    def __call__(self, image: Array | bytes) -> Array:
        """Find the indices [1, K] of the best pairs, for RGB pixels [H, W, 3] of any size or for a file's bytes."""
        source = Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image
        inputs = self._processor(images=source, return_tensors="pt")
        embedding = self._network.get_image_features(**inputs).pooler_output
        scores = embedding @ self._text.T
        return scores.topk(min(GRAPH_TOP_K, len(self._text))).indices.numpy()
