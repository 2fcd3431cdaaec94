"""The commands that train: train, distill, reproduce and demo."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from czsl_cli import options
from czsl_cli.flag_groups import Group
from czsl_cli.output import print_json, print_result
from czsl_cli.output.accuracy import print_reproduction
from czsl_cli.output.demo import print_demo
from czsl_cli.output.training import print_training
from czsl_core.errors import require_training
from czsl_core.limits import MAX_COUNT
from czsl_core.log import is_main_process, log
from czsl_core.options import Deployment

if TYPE_CHECKING:
    from czsl_train import Epoch, TrainConfig
    from czsl_train.run import Run

_METHODS = "hgrl, hpl, csp, coop, probe, zero-shot or FILE.py:Class."
_BACKBONES = "A hub id, an open_clip NAME:TAG, a folder, or small, which is quick and less accurate."
Backbone = Annotated[str | None, typer.Option(help=f"{_BACKBONES} Default: google/siglip-base-patch16-224.")]
Preset = Annotated[str | None, typer.Option(help="A paper's settings: ut-zappos, mit-states or c-gqa.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Settings, which override the preset.")]
WordVectors = Annotated[str | None, typer.Option(help="A gensim name, a GloVe or word2vec file, or text-tower.")]
Epochs = Annotated[int | None, typer.Option(help="The most passes over the photos.")]
Seed = Annotated[int | None, typer.Option(help="The seed of every random choice.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting in docs/settings.md.")
]


def train(
    data: Annotated[
        list[Path], typer.Argument(metavar="DATA...", help="CSV files or folders of labelled photos, used as one set.")
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write the run to.")],
    method: Annotated[str | None, typer.Option(help=f"{_METHODS} Default: hgrl, or with no photos zero-shot.")] = None,
    backbone: Backbone = None,
    folds: Annotated[
        int | None,
        typer.Option(metavar="K", help="Folds to cross-validate on. Default: 5, for unsplit data."),
    ] = None,
    epochs: Epochs = None,
    resume: Resume = False,
    *,
    deployment: Annotated[
        dict[str, Any], Group(Deployment, "What its bundles answer", only=("pairs", "background", "decide"))
    ],
    reading: options.Reading,
    holdout: Annotated[
        options.Holdout | None, typer.Option(help=f"Train on a split, not on folds. {options.HOLDOUT_HELP}")
    ] = None,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Leave out photos that cannot be read.")
    ] = False,
    bit_depth: options.BitDepth = None,
    resize: Annotated[str | None, typer.Option(help="crop, pad or squash.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The backbone's input size, in pixels.")] = None,
    unlabelled: options.Unlabelled = None,
    preset: Preset = None,
    config: Config = None,
    assignments: Assignments = None,
    word_vectors: WordVectors = None,
    seed: Seed = None,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Train a model, keeping the epoch that does best on validation. A CSV of pairs alone gives a zero-shot model."""
    import czsl
    from czsl_train.config import default_config
    from czsl_train.run import Run

    previous = Run.to_resume(out) if resume else None
    base = previous.record.config if previous else default_config(data[0])
    flags = _given(
        method=method,
        backbone=backbone,
        word_vectors=word_vectors,
        resize=resize,
        bit_depth=bit_depth,
        image_size=image_size,
        epochs=epochs,
        seed=seed,
        folds=folds,
    )
    resolved, given = _resolve_config(base, preset, config, assignments, flags)
    with _log_interruption():
        best = czsl.train(
            data,
            out,
            resolved if preset else given,
            holdout=holdout.value if holdout else None,
            skip_unreadable=skip_unreadable,
            resume=resume,
            force=force,
            unlabelled=unlabelled or (),
            **deployment,
            **reading,
        )
    _finish_training(out, data[0], best, as_json, previous)


def distill(
    teacher: options.Run,
    data: options.DataOrPhotos,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write the student's run to.")],
    backbone: Annotated[str | None, typer.Option(help="The student's backbone. Default: the run's.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The student's input size, in pixels.")] = None,
    unlabelled: options.Unlabelled = None,
    epochs: Epochs = None,
    minutes: Annotated[float | None, typer.Option(help="Shorten the encoder's training to about this long.")] = None,
    resume: Resume = False,
    *,
    assignments: Assignments = None,
    seed: Seed = None,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Distill a run into a cheaper image encoder, keeping its text embeddings."""
    import czsl
    from czsl_train.config import parse_assignments
    from czsl_train.run import Run

    require_training()
    previous = Run.to_resume(out) if resume else None
    settings = parse_assignments(assignments or [])
    settings |= _given(backbone=backbone, image_size=image_size, epochs=epochs, seed=seed)
    with _log_interruption():
        kept = czsl.distill(
            teacher, data, out, settings, unlabelled=unlabelled or (), minutes=minutes, resume=resume, force=force
        )
    _finish_training(out, data, kept, as_json, previous)


def reproduce(
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the runs. Calling again resumes.")],
    method: Annotated[
        list[str] | None, typer.Option(help=f"May be repeated. {_METHODS} Default: all that train.")
    ] = None,
    ablate: Annotated[list[str] | None, typer.Option(help="Add the ablations of hgrl or hpl. May be repeated.")] = None,
    seeds: Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="Runs for each method.")] = 3,
    backbone: Backbone = None,
    preset: Preset = None,
    *,
    ablation_seeds: Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="Runs for each ablation.")] = 1,
    config: Config = None,
    word_vectors: WordVectors = None,
    photos_per_pair: Annotated[
        int | None, typer.Option(metavar="N", help="Train on at most N photos of each pair.")
    ] = None,
    epochs: Epochs = None,
    assignments: Assignments = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Train methods and ablations over seeds, and print their test metrics beside the published ones."""
    import czsl
    from czsl_benchmarks.accuracy.reproduce import METHODS

    flags = _given(backbone=backbone, word_vectors=word_vectors, photos_per_pair=photos_per_pair, epochs=epochs)
    configs = [
        _resolve_config(None, preset, config, assignments, flags | {"method": name})[0] for name in method or METHODS
    ]
    result = czsl.reproduce(
        data, out, configs, seeds=seeds, ablate=ablate or (), ablation_seeds=ablation_seeds, preset=preset
    )
    _leave_process_group()
    if is_main_process():
        print_result(result, print_reproduction, as_json)


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")] = Path("czsl-demo"),
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Train, export, verify and predict on synthetic pictures."""
    from czsl_cli.demo import run_demo

    print_result(run_demo(out, force), print_demo, as_json)


def _given(**flags: Any) -> dict[str, Any]:
    """Keep the flags that the user set."""
    return {name: value for name, value in flags.items() if value is not None}


def _resolve_config(
    base: "TrainConfig | None",
    preset: str | None,
    file: Path | None,
    assignments: list[str] | None,
    flags: dict[str, Any],
) -> "tuple[TrainConfig, dict[str, Any]]":
    """Merge the sources of settings, and return the config and those settings that the user gave.

    A flag overrides --set, which overrides the file, which overrides the preset.
    """
    from czsl_train.config import TrainConfig, parse_assignments, read_settings

    require_training()
    overrides = {
        str(file): {} if file is None else read_settings(file),
        "--set": parse_assignments(assignments or []),
        "Flags": flags,
    }

    def override(config: TrainConfig) -> TrainConfig:
        for source, settings in overrides.items():
            config = config.updated(settings, source)
        return config

    config = override(base or TrainConfig())
    if preset is not None:  # it depends on the method, which any of the overrides may have chosen
        config = override(TrainConfig.from_preset(preset, config.method))
    return config, {name: value for settings in overrides.values() for name, value in settings.items()}


@contextlib.contextmanager
def _log_interruption() -> Iterator[None]:
    """On Ctrl-C, say where training stopped and how to continue."""
    try:
        yield
    except KeyboardInterrupt as interruption:
        log.info("%s", str(interruption) or "Stopped. --resume continues from the last checkpoint.")
        raise


def _leave_process_group() -> None:
    from czsl_train.training.distributed import leave

    leave()


def _finish_training(run: Path, data: Path, kept: "Epoch", as_json: bool, previous: "Run | None") -> None:
    """End distributed training, and print the result from the main process."""
    _leave_process_group()
    if not is_main_process():
        return
    if as_json:
        print_json({"run": run, "best": kept})
    elif previous and previous.record.finished:
        print(f"{run} had finished already, and is unchanged.")
    else:
        from czsl_train.run import Run

        config = Run.read(run).record.config
        print_training(run, data, kept, config.keep.capitalize(), bool(config.folds))
