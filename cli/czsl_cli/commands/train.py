"""The commands that make a run."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from czsl_cli import options
from czsl_cli.output import print_json, tables
from czsl_core.formatting import percent
from czsl_core.log import is_main_process, log

if TYPE_CHECKING:
    from czsl_train import Epoch, TrainConfig

_METHODS = "hgrl, hpl, csp, coop, probe, zero-shot or FILE.py:Class."
_BACKBONES = "A hub id, an open_clip NAME:TAG, a folder, or small, which is quick and less accurate."
Backbone = Annotated[str | None, typer.Option(help=f"{_BACKBONES} Default: google/siglip-base-patch16-224.")]
Preset = Annotated[str | None, typer.Option(help="A paper's settings: ut-zappos, mit-states or c-gqa.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Settings, which beat the preset's.")]
WordVectors = Annotated[str | None, typer.Option(help="A gensim name, a GloVe or word2vec file, or text-tower.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting in docs/settings.md.")
]


def _settings(
    start: "TrainConfig | None", preset: str | None, file: Path | None, assignments: list[str] | None, **flags: Any
) -> "TrainConfig":
    """A flag beats --set, which beats the file, which beats the preset."""
    from czsl_core.errors import require_training
    from czsl_train.config import TrainConfig, parse_assignments, read_settings

    require_training()
    layers = {
        str(file): {} if file is None else read_settings(file),
        "--set": parse_assignments(assignments or []),
        "Flags": {key: value for key, value in flags.items() if value is not None},
    }

    def applied(config: TrainConfig) -> TrainConfig:
        for source, settings in layers.items():
            config = config.updated(settings, source)
        return config

    config = applied(start or TrainConfig())
    return config if preset is None else applied(TrainConfig.from_preset(preset, config.method))


def _speaks() -> bool:
    """Once the work is done, all of a launcher's processes part, and the first prints the result."""
    from czsl_train.training.distributed import leave

    leave()
    return is_main_process()


@contextlib.contextmanager
def _saying_where_it_stopped() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stopped:
        log.info("%s", str(stopped) or "Stopped. --resume goes on from what was saved.")
        raise


def _report(out: Path, data: Path, kept: "Epoch", which: str, as_json: bool) -> None:
    if not _speaks():
        return
    if as_json:
        print_json({"run": out, "best": kept})
        return
    run, bundle = shlex.quote(str(out)), shlex.quote(f"{out}-bundle")
    if kept.pair_accuracy is None:
        print(f"Wrote the zero-shot model to {out}. There were no photos to validate it on.")
        steps = [f"export {run} --out {bundle} --world closed"]
    else:
        untrained = "No epoch beat the untrained model, which is kept. On"
        model = f"{which} epoch {kept.epoch}, on" if kept.epoch else untrained
        print(
            f"Wrote {out}. {model} validation: AUC {percent(kept.auc)}, "
            f"best HM {percent(kept.best_hm)}, pair accuracy {percent(kept.pair_accuracy)}."
        )
        steps = [f"evaluate {run} {shlex.quote(str(data))} --world open", f"export {run} --out {bundle}"]
    print("Next:")
    for step in (*steps, f"predict {bundle} PHOTO"):
        print(f"  czsl-export {step}")


def train(
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write the run to.")],
    method: Annotated[str | None, typer.Option(help=f"{_METHODS} Default: hgrl, or with no photos zero-shot.")] = None,
    backbone: Backbone = None,
    preset: Preset = None,
    config: Config = None,
    word_vectors: WordVectors = None,
    holdout: Annotated[options.Holdout | None, typer.Option(help=f"{options.HOLDOUT_HELP} Default: pairs.")] = None,
    resize: Annotated[str | None, typer.Option(help="crop, pad or squash.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The side of the square the tower sees.")] = None,
    epochs: int | None = None,
    seed: int | None = None,
    assignments: Assignments = None,
    resume: Resume = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Train a model, keeping the epoch that does best on validation. A CSV of pairs alone gives a zero-shot model."""
    import czsl_train
    from czsl_train.config import default_config
    from czsl_train.run import Run

    previous = Run.to_resume(out) if resume else None
    start = previous.record.config if previous else default_config(data)
    flags = {"method": method, "backbone": backbone, "word_vectors": word_vectors, "resize": resize}
    settings = _settings(start, preset, config, assignments, **flags, image_size=image_size, epochs=epochs, seed=seed)
    with _saying_where_it_stopped():
        best = czsl_train.train(
            data, out, settings, holdout=holdout.value if holdout else None, resume=resume, force=force
        )
    _report(out, data, best, "Best", as_json)


def distill(
    teacher: options.Run,
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write the student's run to.")],
    backbone: Annotated[str | None, typer.Option(help="The student's tower. Default: small.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The side of the square the student sees.")] = None,
    unlabelled: options.Unlabelled = None,
    epochs: int | None = None,
    seed: int | None = None,
    assignments: Assignments = None,
    resume: Resume = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Train a small tower to stand in for a run's, with the same text matrices."""
    import czsl_train
    from czsl_core.errors import require_training
    from czsl_train.config import parse_assignments
    from czsl_train.run import RUN_FORMAT

    require_training()
    flags = {"backbone": backbone, "image_size": image_size, "epochs": epochs, "seed": seed}
    settings: dict[str, Any] = {} if resume and RUN_FORMAT.matches(out) else {"backbone": "small"}
    settings |= parse_assignments(assignments or []) | {key: value for key, value in flags.items() if value is not None}
    with _saying_where_it_stopped():
        last = czsl_train.distill(teacher, data, out, settings, unlabelled=unlabelled or (), resume=resume, force=force)
    _report(out, data, last, "Last", as_json)


def reproduce(
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the runs. Calling again resumes.")],
    method: Annotated[
        list[str] | None, typer.Option(help=f"May be repeated. {_METHODS} Default: all that train.")
    ] = None,
    ablate: Annotated[list[str] | None, typer.Option(help="Add the ablations of hgrl or hpl. May be repeated.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="For each method.")] = 3,
    ablation_seeds: Annotated[int, typer.Option(min=1, help="For each ablation.")] = 1,
    backbone: Backbone = None,
    preset: Preset = None,
    config: Config = None,
    word_vectors: WordVectors = None,
    epochs: int | None = None,
    assignments: Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Train methods and ablations over seeds, and print their test figures beside the published ones."""
    from czsl_benchmarks.accuracy import reproduce

    flags = {"backbone": backbone, "word_vectors": word_vectors, "epochs": epochs}
    configs = [_settings(None, preset, config, assignments, method=m, **flags) for m in method or reproduce.METHODS]
    result = reproduce.reproduce(data, out, configs, seeds=seeds, ablate=ablate or (), ablation_seeds=ablation_seeds)
    if _speaks():
        (print_json if as_json else tables.print_reproduction)(result)


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives pictures, run and bundle.")] = Path("czsl-demo"),
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Do the whole job on pictures that it draws itself."""
    from czsl_cli.demo import print_demo, run_demo

    result = run_demo(out, force)
    if as_json:
        print_json(result)
    else:
        print_demo(result)
