"""The demo: trains on synthetic pictures, exports and verifies bundles, and predicts unseen pairs."""

from dataclasses import dataclass
from pathlib import Path

from czsl import bench, evaluate, verify
from czsl_core.data import load_dataset
from czsl_core.data.synthetic import draw_dataset
from czsl_core.errors import CheckFailed, CzslError, require, require_training
from czsl_core.log import log
from czsl_export import export
from czsl_runtime import Prediction, Predictor
from czsl_runtime.manifest import Parity, Precision
from czsl_train import TrainConfig, train

# Marks a folder as the demo's own, which --force may overwrite.
_MARKER = ".czsl-demo"
_CONFIG = TrainConfig(backbone="small", word_vectors="text-tower", image_size=128, batch_size=48, epochs=10)
_BUNDLE_NAMES: dict[Precision, str] = {"fp32": "bundle", "fp16": "bundle-fp16"}


@dataclass(frozen=True)
class Example:
    """A test picture of an unseen pair, with its label (`truth`) and its top-1 prediction."""

    image: Path
    truth: str
    prediction: Prediction


@dataclass(frozen=True)
class DemoBundle:
    """One exported precision, with its parity with the run and its latency on the CPU at batch 1."""

    precision: str
    bundle: Path
    parity: Parity
    median_ms: float


@dataclass(frozen=True)
class Demo:
    """The demo's results.

    Attributes:
        seen_accuracy: The fp32 bundle's open-world test accuracy on seen pairs, as a fraction.
        unseen_accuracy: The same on unseen pairs.
        examples: One for each unseen test pair.
        variants: The fp32 bundle, and then the fp16 one.
    """

    seen_accuracy: float | None
    unseen_accuracy: float | None
    chance: float
    examples: tuple[Example, ...]
    variants: tuple[DemoBundle, ...]


def run_demo(folder: Path, force: bool) -> Demo:
    """Draw a data set in `folder`, train on it, and export, verify and evaluate the model.

    `force` overwrites an earlier demo there, but never a folder of other files.
    """
    require_training()
    require("onnxruntime", "cpu")
    _prepare_folder(folder, force)

    log.info("Drawing pictures in %s", folder)
    data = draw_dataset(folder)
    run = folder / "run"
    train(data, run, _CONFIG, force=True)
    variants = [_export_and_measure(run, data, folder / name, precision) for precision, name in _BUNDLE_NAMES.items()]

    fp32_bundle = variants[0].bundle
    evaluation = evaluate(fp32_bundle, data, world="open", backend="onnx-cpu")
    return Demo(
        seen_accuracy=evaluation.deployed.seen,
        unseen_accuracy=evaluation.deployed.unseen,
        chance=1 / evaluation.candidates,
        examples=_unseen_examples(fp32_bundle, data),
        variants=tuple(variants),
    )


def _prepare_folder(folder: Path, force: bool) -> None:
    if folder.exists() and any(folder.iterdir()):
        if not (folder / _MARKER).exists():
            raise CzslError(f"{folder} holds other files, so the demo will not write to it. Choose another --out.")
        if (folder / "run").exists() and not force:
            raise CzslError(f"{folder} already holds a demo. Choose another --out, or add --force.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()


def _export_and_measure(run: Path, data: Path, bundle: Path, precision: Precision) -> DemoBundle:
    export(run, bundle, precision=precision, force=True)
    verification = verify(bundle, run=run, data=data, backend="onnx-cpu")
    if not verification.passed or verification.parity is None:
        failures = [check for check in verification.checks if not check.passed]
        raise CheckFailed(f"{bundle} failed verification: {failures}")
    benchmark = bench(bundle, backend="onnx-cpu", batch_sizes=[1], seconds=1)
    return DemoBundle(precision, bundle, verification.parity, benchmark.batches[0].latency.median)


def _unseen_examples(bundle: Path, data: Path) -> tuple[Example, ...]:
    """Predict the first test picture of each unseen pair. Mistakes are kept too."""
    dataset = load_dataset(data)
    vocabulary = dataset.vocabulary
    test = dataset.split("test")
    is_unseen = vocabulary.locate(test.labels, dataset.splits["train"].pairs) < 0
    first_picture: dict[str, Path] = {}
    for index in is_unseen.nonzero()[0]:
        label = " ".join(vocabulary.name(test.labels[index]))
        first_picture.setdefault(label, test.paths[index])

    with Predictor(bundle, "onnx-cpu") as predictor:
        answers = predictor.predict(list(first_picture.values()), top_k=1)
    examples = []
    for (label, path), answer in zip(first_picture.items(), answers, strict=True):
        examples.append(Example(path, label, answer[0]))
    return tuple(examples)
