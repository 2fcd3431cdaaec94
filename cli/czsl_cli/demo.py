"""The whole job, from drawn pictures to a verified bundle that names pairs it never saw."""

from dataclasses import dataclass
from pathlib import Path

from czsl_benchmarks import bench, evaluate, verify
from czsl_cli.output import print_table
from czsl_core.data import load_dataset
from czsl_core.data.synthetic import draw_dataset
from czsl_core.errors import CheckFailed, CzslError, require, require_training
from czsl_core.formatting import percent
from czsl_core.log import log
from czsl_export import export
from czsl_runtime import Prediction, Predictor
from czsl_runtime.bundle import Parity, Precision
from czsl_train import TrainConfig, train

_MARKER = ".czsl-demo"
_CONFIG = TrainConfig(backbone="small", word_vectors="text-tower", image_size=128, batch_size=48, epochs=10)
_BUNDLES: dict[Precision, str] = {"fp32": "bundle", "fp16": "bundle-fp16"}


@dataclass(frozen=True)
class Example:
    image: Path
    truth: str
    prediction: Prediction


@dataclass(frozen=True)
class Variant:
    precision: str
    bundle: Path
    parity: Parity
    median_ms: float


@dataclass(frozen=True)
class Demo:
    seen_accuracy: float | None
    unseen_accuracy: float | None
    chance: float
    examples: tuple[Example, ...]
    variants: tuple[Variant, ...]


def run_demo(folder: Path, force: bool) -> Demo:
    require_training()
    require("onnxruntime", "cpu")
    if folder.exists() and any(folder.iterdir()):
        if not (folder / _MARKER).exists():
            raise CzslError(f"{folder} holds other files, so the demo will not write to it. Choose another --out.")
        if (folder / "run").exists() and not force:
            raise CzslError(f"{folder} already holds a demo. Choose another --out, or add --force.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    log.info("Drawing pictures in %s", folder)
    data, run = draw_dataset(folder), folder / "run"
    train(data, run, _CONFIG, force=True)
    variants = tuple(_variant(run, data, folder / name, precision) for precision, name in _BUNDLES.items())
    result = evaluate(variants[0].bundle, data, world="open", backend="onnx-cpu")
    examples = _unseen_examples(variants[0].bundle, data)
    return Demo(result.deployed.seen, result.deployed.unseen, 1 / result.candidates, examples, variants)


def _variant(run: Path, data: Path, bundle: Path, precision: Precision) -> Variant:
    export(run, bundle, precision=precision, force=True)
    verification = verify(bundle, run=run, data=data, backend="onnx-cpu")
    if not verification.passed or verification.parity is None:
        raise CheckFailed(f"{bundle} failed verification: {[c for c in verification.checks if not c.passed]}")
    timing = bench(bundle, backend="onnx-cpu", batch_sizes=[1], seconds=1).batches[0]
    return Variant(precision, bundle, verification.parity, timing.latency.median)


def _unseen_examples(bundle: Path, data: Path) -> tuple[Example, ...]:
    """The first test picture of each unseen pair, right or wrong."""
    dataset = load_dataset(data)
    test, vocabulary = dataset.split("test"), dataset.vocabulary
    is_unseen = vocabulary.locate(test.labels, dataset.splits["train"].pairs) < 0
    first: dict[str, Path] = {}
    for index in is_unseen.nonzero()[0]:
        first.setdefault(" ".join(vocabulary.name(test.labels[index])), test.paths[index])
    with Predictor(bundle, "onnx-cpu") as predictor:
        results = predictor.predict(list(first.values()), top_k=1)
    return tuple(Example(path, truth, top[0]) for (truth, path), top in zip(first.items(), results, strict=True))


def print_demo(demo: Demo) -> None:
    print("\nPairs that training never saw:")
    print_table(
        ("Picture", "Truth", "Named"),
        [(e.image.name, e.truth, f"{e.prediction.state} {e.prediction.object}") for e in demo.examples],
    )
    print(
        f"\nTest accuracy: {percent(demo.unseen_accuracy)}% on unseen pairs and {percent(demo.seen_accuracy)}% "
        f"on seen ones. Chance is {percent(demo.chance)}%.\n"
    )
    print_table(
        ("Bundle", "Backend", "Top-1 as the run (%)", "AUC", "Run's AUC", "Latency (ms)"),
        [
            (
                *(v.precision, v.parity.backend, percent(v.parity.top1_agreement)),
                *(percent(v.parity.bundle_auc, 2), percent(v.parity.run_auc, 2), f"{v.median_ms:.1f}"),
            )
            for v in demo.variants
        ],
    )
    print(f"\nNext: czsl-export predict {demo.variants[0].bundle} {demo.examples[0].image}")
