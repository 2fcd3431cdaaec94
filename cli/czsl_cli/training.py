"""The commands that make a run."""

from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import percent, print_json


def train(
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write the run to.")],
    method: Annotated[str | None, typer.Option(help="Default: hgrl.")] = None,
    backbone: Annotated[
        str | None,
        typer.Option(help="small, an open_clip NAME:TAG, a hub id or a folder. Default: ViT-B-16:openai."),
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Settings. Flags beat them.")] = None,
    word_vectors: Annotated[
        str | None, typer.Option(help="A gensim download name, a GloVe or word2vec file, or text-tower.")
    ] = None,
    resize: Annotated[str | None, typer.Option(help="crop, pad or squash.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The side of the square the tower sees.")] = None,
    epochs: int | None = None,
    seed: int | None = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting in docs/settings.md.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Train a model, keeping the epoch that does best on validation."""
    import czsl_train
    from czsl_core.errors import require_training
    from czsl_train.config import parse_assignments, read_settings
    from czsl_train.run import RUN_FORMAT, Run

    require_training()
    settings = Run.open(out).record.config if resume and RUN_FORMAT.matches(out) else czsl_train.TrainConfig()
    if config is not None:
        settings = settings.updated(read_settings(config), str(config))
    flags = {
        "method": method,
        "backbone": backbone,
        "word_vectors": word_vectors,
        "resize": resize,
        "image_size": image_size,
        "epochs": epochs,
        "seed": seed,
    }
    settings = settings.updated(parse_assignments(assignments or []), "--set")
    settings = settings.updated({key: value for key, value in flags.items() if value is not None}, "Flags")
    best = czsl_train.train(data, out, settings, resume=resume, force=force)
    if as_json:
        print_json({"run": out, "best": best})
    else:
        print(
            f"Wrote {out}. Best epoch {best.epoch}, on validation: AUC {percent(best.auc)}, "
            f"best HM {percent(best.best_hm)}, pair accuracy {percent(best.pair_accuracy)}."
        )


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
