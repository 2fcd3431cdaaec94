"""Measures how the evaluator, text encoding and JPEG decoding scale, on synthetic input.

The label sets have the public benchmarks' sizes, and the JPEG has a phone camera's. To print the results as JSON:

    python -m benchmarks.scripts.scaling
"""

import io
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from czsl_core.data.public_benchmarks import COUNTS
from czsl_core.images.preprocess import Preprocessing
from czsl_core.isolation import isolated
from czsl_core.memory import peak_memory_mb
from czsl_core.metrics import BiasSweep, evaluate_scores
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.scoring.scorer import Fusion
from czsl_runtime.timing import measure_interleaved

if TYPE_CHECKING:
    from czsl_train.model import Model

_PHOTOS_PER_CHUNK = 64
_OPEN_CLIP_PROMPTS = 32
# The layers of noise in the synthetic JPEG: the side of a cell in pixels, and the standard deviation in grey levels.
_NOISE_LAYERS = ((512, 40), (128, 20), (32, 12), (8, 8), (1, 3))


def evaluator_memory(counts: dict[str, int]) -> dict[str, Any]:
    """Measure the memory and time of evaluating top-1 to top-3 in the open world of `counts`, an entry of `COUNTS`.

    Call it in a new process, because it reports the peak memory of the whole process.
    """
    pairs, seen = _synthetic_pairs(counts)
    photos = counts["test photos"]
    random = np.random.default_rng(0)
    sweep = BiasSweep(pairs, seen, max_k=3)
    start = time.perf_counter()
    for first in range(0, photos, _PHOTOS_PER_CHUNK):
        scores, labels = _synthetic_scores(min(_PHOTOS_PER_CHUNK, photos - first), seen, random)
        sweep.add(scores, labels)
    aucs = [sweep.metrics(k).auc for k in (1, 2, 3)]
    seconds = time.perf_counter() - start
    return {"scores": [photos, len(pairs)], "auc": aucs, "seconds": seconds, "peak_mb": peak_memory_mb()}


def evaluator_speed(counts: dict[str, int], photos: int, seconds: float) -> dict[str, Any]:
    """Time the whole protocol against one argmax, on scores over the open world of `counts`, an entry of `COUNTS`."""
    pairs, seen = _synthetic_pairs(counts)
    scores, labels = _synthetic_scores(photos, seen, np.random.default_rng(0))
    functions = {
        "argmax": lambda: scores.argmax(axis=1),
        "evaluate": lambda: evaluate_scores(scores, labels, pairs, seen),
    }
    latencies = measure_interleaved(functions, seconds)
    argmax_ms = latencies["argmax"].median
    evaluate_ms = latencies["evaluate"].median
    return {
        "scores": scores.shape,
        "argmax_ms": argmax_ms,
        "evaluate_ms": evaluate_ms,
        "ratio": evaluate_ms / argmax_ms,
    }


def decoding(size: tuple[int, int], seconds: float) -> dict[str, Any]:
    """Time the preprocessing of a JPEG of `size` (width, height) to 224 pixels, with and without fast decoding.

    The differences between the two results' pixels are out of 255.
    """
    jpeg = _synthetic_jpeg(size)
    load_full = partial(Preprocessing(224, "crop", fast_decode=False).load, jpeg)
    load_fast = partial(Preprocessing(224, "crop", fast_decode=True).load, jpeg)
    latencies = measure_interleaved({"full": load_full, "fast": load_fast}, seconds)
    full_ms = latencies["full"].median
    fast_ms = latencies["fast"].median
    difference = np.abs(load_fast().astype(int) - load_full())
    return {
        "pixels": size,
        "file_mb": len(jpeg) / 1e6,
        "full_ms": full_ms,
        "fast_ms": fast_ms,
        "speed_up": full_ms / fast_ms,
        "mean_difference": float(difference.mean()),
        "largest_difference": int(difference.max()),
    }


def text_encoding(counts: dict[str, int], architecture: str, prompts: int, seconds: float) -> dict[str, Any]:
    """Measure the encoding of HGRL's pair prompts against open_clip's `encode_text`, for an entry of `COUNTS`.

    Time is measured for `prompts` prompts, and memory for that many and for 16 times as many. The weights are random,
    since neither speed nor memory depends on them.
    """
    import open_clip
    import torch

    with tempfile.TemporaryDirectory() as folder:
        model = _untrained_model(counts, architecture, Path(folder))
        clip = open_clip.create_model(f"local-dir:{folder}").eval().requires_grad_(False)
    vocabulary = model.vocabulary
    timed_pairs = vocabulary.all_pairs()[:prompts]
    diagonal = vocabulary.all_pairs()[:: len(vocabulary.objects) + 1]  # both words change from pair to pair
    sample_pairs = diagonal[:_OPEN_CLIP_PROMPTS]
    tokens = open_clip.tokenize([f"a photo of {' '.join(vocabulary.name(pair))}" for pair in sample_pairs])

    with torch.no_grad():
        embeddings = model.method.pair_vectors(torch.from_numpy(sample_pairs).long())
        largest_difference = (embeddings - clip.encode_text(tokens, normalize=True)).abs().max()
        model.method.fusion = Fusion("log", 1, primitives=False)  # time the pairs alone
        functions = {
            "hgrl": lambda: model.build_scorer(timed_pairs),
            "open_clip": lambda: clip.encode_text(tokens, normalize=True),
        }
        latencies = measure_interleaved(functions, seconds)
    ms_per_prompt = latencies["hgrl"].median / len(timed_pairs)
    open_clip_ms_per_prompt = latencies["open_clip"].median / len(tokens)
    return {
        "ms_per_prompt": ms_per_prompt,
        "encode_text_ms_per_prompt": open_clip_ms_per_prompt,
        "speed_up": open_clip_ms_per_prompt / ms_per_prompt,
        "largest_difference": float(largest_difference),
        "memory": [_text_encoding_memory(model, count) for count in (prompts, 16 * prompts)],
        "training_mb_per_prompt": _activation_bytes(model, sample_pairs) / len(sample_pairs) / 1e6,
    }


def _synthetic_pairs(counts: dict[str, int]) -> tuple[Array, Array]:
    """Return the open world's pairs [C, 2], and a random mask [C] of those that are seen."""
    states = tuple(f"states {index}" for index in range(counts["states"]))
    objects = tuple(f"objects {index}" for index in range(counts["objects"]))
    pairs = Vocabulary(states, objects).all_pairs()
    seen = np.random.default_rng(0).permutation(len(pairs)) < counts["train pairs"]
    return pairs, seen


def _synthetic_scores(photos: int, seen: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Return scores [N, C] and each photo's true column [N]. Half are of seen pairs, and the true pair often wins."""
    rows = np.arange(photos)
    seen_labels = random.choice(np.flatnonzero(seen), photos)
    unseen_labels = random.choice(np.flatnonzero(~seen), photos)
    labels = np.where(rows % 2 == 1, seen_labels, unseen_labels)
    scores = random.random((photos, len(seen)), dtype=np.float32)
    scores[rows, labels] += 0.5
    return scores, labels


def _synthetic_jpeg(size: tuple[int, int]) -> bytes:
    """Make a JPEG with detail at every scale, down to noise, so that it compresses as a photo does."""
    width, height = size
    random = np.random.default_rng(0)
    pixels = np.full((height, width, 3), 128, dtype=np.float32)
    for cell, deviation in _NOISE_LAYERS:
        noise = random.normal(128, deviation, (height // cell + 1, width // cell + 1, 3))
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize(size)
        pixels += np.asarray(layer, dtype=np.float32) - 128
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return file.getvalue()


def _untrained_model(counts: dict[str, int], architecture: str, folder: Path) -> "Model":
    """Build HGRL on a random CLIP. Its labels are single tokens, so a soft prompt starts as exactly the written one."""
    import open_clip

    from czsl_train.backbones import load_backbone
    from czsl_train.config import TrainConfig
    from czsl_train.model import Model
    from czsl_train.run import RunRecord, Task

    from .random_clip import save_untrained_clip

    clip_config = open_clip.get_model_config(architecture)
    vision_config = {**clip_config["vision_cfg"], "layers": 1}  # the image encoder is never run
    save_untrained_clip(folder, {**clip_config, "vision_cfg": vision_config})
    backbone, config = load_backbone(TrainConfig(backbone=str(folder)))

    words = [token.removesuffix("</w>") for token in open_clip.SimpleTokenizer().encoder if token.endswith("</w>")]
    words = [word for word in words if word.isascii() and word.isalpha()]
    vocabulary = Vocabulary(tuple(words[: counts["states"]]), tuple(words[-counts["objects"] :]))
    one_pair = vocabulary.all_pairs()[:1]
    task = Task(
        seen_pairs=one_pair,
        known_pairs=one_pair,
        state_similarity=np.eye(counts["states"]),
        object_similarity=np.eye(counts["objects"]),
    )
    record = RunRecord(
        config, vocabulary, backbone.preprocessing, towers=(), method_code=None, data_fingerprint="", history=()
    )
    return Model(backbone, record, task).eval()


def _text_encoding_memory(model: "Model", prompts: int) -> dict[str, float]:
    """Encode this many pair prompts, and report the size of their matrix and the growth of the peak memory."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to what is resident now
    before_mb = peak_memory_mb() or 0
    matrix = model.build_scorer(model.vocabulary.all_pairs()[:prompts]).matrices["pairs"]
    after_mb = peak_memory_mb() or 0
    return {"prompts": len(matrix), "matrix_mb": matrix.nbytes / 1e6, "growth_mb": after_mb - before_mb}


def _activation_bytes(model: "Model", pairs: Array) -> int:
    """Count what autograd saves in fp32 for the backward pass through the text encoder, besides its weights."""
    import torch

    weight_addresses = {weight.untyped_storage().data_ptr() for weight in model.backbone.text.network.parameters()}
    saved_bytes = {}  # by address, so that views of one storage count once

    def record(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model.method.pair_vectors(torch.from_numpy(pairs).long())
    return sum(size for address, size in saved_bytes.items() if address not in weight_addresses)


if __name__ == "__main__":
    # A function is pickled by its module's name, and the child process cannot import this one as __main__.
    from . import scaling

    results = {
        "evaluator_memory": isolated(scaling.evaluator_memory, COUNTS["c-gqa"]),
        "evaluator_speed": evaluator_speed(COUNTS["mit-states"], 2000, seconds=2),
        "decoding": decoding((4032, 3024), seconds=3),
        "text_side": isolated(scaling.text_encoding, COUNTS["c-gqa"], "ViT-L-14-quickgelu", 256, seconds=0.01),
    }
    print(json.dumps(results, indent=1))
