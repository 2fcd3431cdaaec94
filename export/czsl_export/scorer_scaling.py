"""The compact scorers at the size of C-GQA's open world: their speed, their memory and what they change.

python -m czsl_export.scorer_scaling RUN DATA GLOVE.txt
"""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.data import load_dataset
from czsl_core.data.public_benchmarks import COUNTS
from czsl_core.io.tensors import map_arrays, save_arrays
from czsl_core.io.text import read_text
from czsl_core.isolation import isolated
from czsl_core.memory import resident_mb
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary, label_key
from czsl_runtime.backends.onnx_cpu import CpuScorer
from czsl_runtime.bundle import MATRICES
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Fusion, Scorer
from czsl_runtime.timing import measure_interleaved

_PHOTOS_BEFORE_MEMORY = 100
_FUSIONS = {"dense": Fusion("probability", 2, True), "int8": Fusion("probability", 2, True)}
_FUSIONS["shortlist"] = Fusion("log", 1, True)


def agreement(run_folder: Path, data: Path, words: Path, sizes: tuple[int, int]) -> dict[str, Any]:
    """Top-1 against dense scoring on the test photos. The bias and the shortlist's length come from validation."""
    from czsl_export.quantization.scorer_compression import compress
    from czsl_train.inference.extend_vocabulary import load_with_vocabulary
    from czsl_train.run import Run
    from czsl_train.training.features import FeatureSource

    run = Run.open(run_folder)
    model, validation = load_with_vocabulary(run, _filled(run.record.vocabulary, words, sizes)), run.validation()
    photos, features = load_dataset(data).split("test").paths, FeatureSource(model, run.record.config)
    features.prepare((), photos)
    batches = np.array_split(features.queries(photos), -(-len(photos) // 32))
    dense = model.build_scorer(model.candidates("open")).calibrated(validation.queries, validation.labels)[0]
    best = np.concatenate([dense.rank(batch, 1)[1][:, 0] for batch in batches])
    result: dict[str, Any] = {"pairs": len(dense.pairs), "width": dense.width, "photos": len(photos)}
    forms: tuple[ScorerForm, ...] = ("fp16", "int8", "shortlist")
    for form in forms:
        with tempfile.TemporaryDirectory() as folder:
            scorer = compress(dense, form, validation.queries)[0]
            _write(Path(folder), scorer)
            graph = CpuScorer(Path(folder), scorer)
            result[form] = float((np.concatenate([graph(batch)[1][:, 0] for batch in batches]) == best).mean())
    return {**result, "shortlist_length": scorer.shortlist}


def speed(sizes: tuple[int, int], width: int, shortlist: int, seconds: float) -> dict[str, Any]:
    """At batch 1 on random vectors, against a product and a softmax for each of HGRL's two pair queries."""
    from czsl_export.quantization.scorer_compression import factorised

    random, labels = np.random.default_rng(0), _unscored(sizes, "dense", {}, None)
    shapes = {"pairs": (len(labels.pairs), width), "states": (sizes[0], 5, width), "objects": (sizes[1], 5, width)}
    matrices = {name: random.standard_normal(shape, np.float32) / width**0.5 for name, shape in shapes.items()}
    queries = random.standard_normal((1, 4, width), np.float32)
    calls: dict[str, Callable[[], object]] = {"two_products": lambda: _two_products(matrices["pairs"], queries[0])}
    memory = {}
    with tempfile.TemporaryDirectory() as root:
        for form in _FUSIONS:
            folder, scorer = Path(root) / form, _unscored(sizes, form, matrices, shortlist)
            folder.mkdir()
            _write(folder, scorer if form == "dense" else factorised(scorer, form))  # type: ignore[arg-type]
            memory[form] = isolated(_memory, folder, sizes, form, shortlist)
            calls[form] = partial(_open(folder, sizes, form, shortlist), queries[:, -scorer.fusion.queries :])
        times = {name: latency.median for name, latency in measure_interleaved(calls, seconds).items()}
    return {
        name: {"ms": time, "speed_up": times["two_products"] / time, **memory.get(name, {})}
        for name, time in times.items()
    }


def _two_products(matrix: Array, queries: Array) -> Array:
    exponentials = (np.exp(logits - logits.max()) for logits in (matrix @ queries[0], matrix @ queries[1]))
    return np.add(*(values / values.sum() for values in exponentials)).argmax()


def _memory(folder: Path, sizes: tuple[int, int], form: str, shortlist: int) -> dict[str, float]:
    """What a new process gains by opening the scorer and using it. Mapped pages can be taken back by the system."""
    import onnxruntime  # noqa: F401

    before, width = resident_mb(), map_arrays(folder / MATRICES)["states"].shape[2]
    graph, random = _open(folder, sizes, form, shortlist), np.random.default_rng(1)
    for _ in range(1 if form == "dense" else _PHOTOS_BEFORE_MEMORY):
        graph(random.standard_normal((1, _FUSIONS[form].queries, width), np.float32))
    return {f"{kind}_mb": megabytes - before[kind] for kind, megabytes in resident_mb().items()}


def _open(folder: Path, sizes: tuple[int, int], form: str, shortlist: int) -> CpuScorer:
    """As a bundle would: dense matrices are read, and the others are mapped."""
    arrays = {name: m.copy() if form == "dense" else m for name, m in map_arrays(folder / MATRICES).items()}
    return CpuScorer(folder, _unscored(sizes, form, arrays, shortlist))


def _unscored(sizes: tuple[int, int], form: str, matrices: dict[str, Array], shortlist: int | None) -> Scorer:
    vocabulary = Vocabulary(*(tuple(map(str, range(size))) for size in sizes))
    pairs = vocabulary.all_pairs()
    scorer = Scorer(_FUSIONS[form], vocabulary, pairs, np.zeros(len(pairs), dtype=bool), matrices)
    return dataclasses.replace(scorer, shortlist=shortlist)


def _write(folder: Path, scorer: Scorer) -> None:
    from czsl_export.graph.scorer import write_scorer_graphs

    save_arrays(folder / MATRICES, scorer.matrices)
    write_scorer_graphs(folder, scorer, GRAPH_TOP_K)


def _filled(vocabulary: Vocabulary, file: Path, sizes: tuple[int, int]) -> Vocabulary:
    """With the words of a GloVe file, drawn at random."""
    known = set(map(label_key, vocabulary.states + vocabulary.objects))
    words = [line.partition(" ")[0] for line in read_text(file).splitlines()]
    spare = np.random.default_rng(0).permutation([w for w in words if w.isalpha() and w not in known]).tolist()
    states = (*vocabulary.states, *spare)[: sizes[0]]
    return Vocabulary(states, (*vocabulary.objects, *reversed(spare))[: sizes[1]])


if __name__ == "__main__":
    from czsl_export import scorer_scaling

    world = COUNTS["c-gqa"]["states"], COUNTS["c-gqa"]["objects"]
    run_path, data_path, words_path = map(Path, sys.argv[1:])
    agreed = agreement(run_path, data_path, words_path, world)
    timed = scorer_scaling.speed(world, 768, agreed["shortlist_length"], seconds=3)
    print(json.dumps({"agreement": agreed, "speed": timed}, indent=1))
