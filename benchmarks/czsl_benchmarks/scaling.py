"""The evaluator and the text side at the public benchmarks' sizes, and decoding at a phone's, on synthetic input.

python -m czsl_benchmarks.scaling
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

_CHUNK_PHOTOS = 64


def _labels(counts: dict[str, int]) -> tuple[Vocabulary, Array, Array]:
    """A vocabulary, its open world, and which pairs are seen."""
    vocabulary = Vocabulary(*(tuple(f"{kind} {i}" for i in range(counts[kind])) for kind in ("states", "objects")))
    pairs = vocabulary.all_pairs()
    return vocabulary, pairs, np.random.default_rng(0).permutation(len(pairs)) < counts["train pairs"]


def _scores(photos: int, seen: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Half of the photos are of seen pairs, and the true pair often wins."""
    truth = np.where(np.arange(photos) % 2, *(random.choice(np.flatnonzero(side), photos) for side in (seen, ~seen)))
    scores = random.random((photos, len(seen)), dtype=np.float32)
    scores[np.arange(photos), truth] += 0.5
    return scores, truth


def evaluator_memory(counts: dict[str, int]) -> dict[str, Any]:
    """Top-1, 2 and 3 in the open world. Run it in a new process, whose peak it reports."""
    (_, pairs, seen), random, photos = _labels(counts), np.random.default_rng(0), counts["test photos"]
    sweep, start = BiasSweep(pairs, seen, max_k=3), time.perf_counter()
    for first in range(0, photos, _CHUNK_PHOTOS):
        sweep.add(*_scores(min(_CHUNK_PHOTOS, photos - first), seen, random))
    aucs = [sweep.metrics(k).auc for k in (1, 2, 3)]
    seconds = time.perf_counter() - start
    return {"scores": [photos, len(pairs)], "auc": aucs, "seconds": seconds, "peak_mb": peak_memory_mb()}


def evaluator_speed(counts: dict[str, int], photos: int, seconds: float) -> dict[str, Any]:
    _, pairs, seen = _labels(counts)
    scores, truth = _scores(photos, seen, np.random.default_rng(0))
    functions = {"argmax": lambda: scores.argmax(axis=1), "sweep": lambda: evaluate_scores(scores, truth, pairs, seen)}
    argmax, sweep = (latency.median for latency in measure_interleaved(functions, seconds).values())
    return {"scores": scores.shape, "argmax_ms": argmax, "evaluate_ms": sweep, "ratio": sweep / argmax}


def decoding(size: tuple[int, int], seconds: float) -> dict[str, Any]:
    """From a JPEG's bytes to 224 pixels. It has detail at every scale, and noise, so it compresses as photos do."""
    random, pixels = np.random.default_rng(0), np.full((size[1], size[0], 3), 128, dtype=np.float32)
    for cell, spread in ((512, 40), (128, 20), (32, 12), (8, 8), (1, 3)):
        coarse = random.normal(128, spread, (size[1] // cell + 1, size[0] // cell + 1, 3)).clip(0, 255)
        pixels += np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize(size), dtype=np.float32) - 128
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    loads = {
        str(fast): partial(Preprocessing(224, "crop", fast_decode=fast).load, file.getvalue()) for fast in (False, True)
    }
    full, fast = (latency.median for latency in measure_interleaved(loads, seconds).values())
    difference = np.abs(loads["True"]().astype(int) - loads["False"]())
    return {
        **{"pixels": size, "file_mb": file.tell() / 1e6, "full_ms": full, "fast_ms": fast, "speed_up": full / fast},
        **{"mean_difference": float(difference.mean()), "largest_difference": int(difference.max())},
    }


def text_side(counts: dict[str, int], architecture: str, prompts: int, seconds: float) -> dict[str, Any]:
    """HGRL's pair prompts against open_clip's encode_text. Neither speed nor memory depends on the weights."""
    import open_clip
    import torch

    with tempfile.TemporaryDirectory() as folder:
        model = _untrained_model(counts, architecture, Path(folder))
        clip = open_clip.create_model(f"local-dir:{folder}").eval().requires_grad_(False)
    pairs = model.vocabulary.all_pairs()[:: len(model.vocabulary.objects) + 1][:32]
    tokens = open_clip.tokenize([f"a photo of {' '.join(model.vocabulary.name(pair))}" for pair in pairs])
    many = model.vocabulary.all_pairs()[:prompts]
    with torch.no_grad():
        error = (model.method.pair_vectors(torch.from_numpy(pairs).long()) - clip.encode_text(tokens, True)).abs().max()
        functions = {"ours": lambda: model.build_scorer(many), "theirs": lambda: clip.encode_text(tokens, True)}
        model.method.fusion = Fusion("log", 1, primitives=False)  # time the pairs alone
        ours, theirs = (latency.median for latency in measure_interleaved(functions, seconds).values())
    return {
        "ms_per_prompt": ours / len(many),
        "encode_text_ms_per_prompt": theirs / len(tokens),
        "speed_up": theirs / len(tokens) / (ours / len(many)),
        "largest_difference": float(error),
        "memory": [_freezing_memory(model, count) for count in (prompts, 16 * prompts)],
        "training_mb_per_prompt": _activation_bytes(model, pairs) / len(pairs) / 1e6,
    }


def _untrained_model(counts: dict[str, int], architecture: str, folder: Path) -> "Model":
    """Its names are single tokens, so that a soft prompt starts as exactly the written one."""
    import open_clip

    from czsl_train.backbones import load_backbone
    from czsl_train.backbones.random_clip import save_untrained_clip
    from czsl_train.config import TrainConfig
    from czsl_train.model import Model
    from czsl_train.run import RunRecord, Task

    full = open_clip.get_model_config(architecture)
    save_untrained_clip(folder, {**full, "vision_cfg": {**full["vision_cfg"], "layers": 1}})  # it is never run
    backbone, config = load_backbone(TrainConfig(backbone=str(folder)))
    words = [token[: -len("</w>")] for token in open_clip.SimpleTokenizer().encoder if token.endswith("</w>")]
    words = [word for word in words if word.isascii() and word.isalpha()]
    vocabulary = Vocabulary(tuple(words[: counts["states"]]), tuple(words[-counts["objects"] :]))
    task = Task(*[vocabulary.all_pairs()[:1]] * 2, *(np.eye(counts[kind]) for kind in ("states", "objects")))
    return Model(backbone, RunRecord(config, vocabulary, backbone.preprocessing, (), None, "", ()), task).eval()


def _freezing_memory(model: "Model", count: int) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to what is resident now
    before = peak_memory_mb() or 0
    matrix = model.build_scorer(model.vocabulary.all_pairs()[:count]).matrices["pairs"]
    return {"prompts": len(matrix), "matrix_mb": matrix.nbytes / 1e6, "growth_mb": (peak_memory_mb() or 0) - before}


def _activation_bytes(model: "Model", pairs: Array) -> int:
    """What autograd keeps in fp32 for the backward pass through the text tower, besides its weights."""
    import torch

    weights, kept = {p.untyped_storage().data_ptr() for p in model.backbone.text.network.parameters()}, {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.method.pair_vectors(torch.from_numpy(pairs).long())
    return sum(size for address, size in kept.items() if address not in weights)


if __name__ == "__main__":
    from czsl_benchmarks import scaling

    results = {
        "evaluator_memory": isolated(scaling.evaluator_memory, COUNTS["c-gqa"]),
        "evaluator_speed": evaluator_speed(COUNTS["mit-states"], 2000, seconds=2),
        "decoding": decoding((4032, 3024), seconds=3),
        "text_side": isolated(scaling.text_side, COUNTS["c-gqa"], "ViT-L-14-quickgelu", 256, seconds=0.01),
    }
    print(json.dumps(results, indent=1))
