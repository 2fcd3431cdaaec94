"""The commands that take a run to predictions."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_json


class Precision(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


class ScorerForm(str, Enum):
    dense = "dense"
    fp16 = "fp16"
    int8 = "int8"
    shortlist = "shortlist"


def export(
    run: options.Run,
    out: options.BundleOut,
    world: options.BundleWorld = options.World.open,
    precision: Precision = Precision.fp32,
    scorer: Annotated[ScorerForm, typer.Option(help="How a large vocabulary's matrix is held.")] = ScorerForm.dense,
    backend: Annotated[str, typer.Option(help="What int8 is made for: onnx-cpu or tensorrt.")] = "onnx-cpu",
    data: Annotated[Path | None, typer.Option(help="Photos to calibrate int8 and to measure parity on.")] = None,
    feasible: options.Feasible = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a bundle for the device, and check it against the run."""
    import czsl_export
    from czsl_benchmarks import describe
    from czsl_cli.tables import print_description

    czsl_export.export(
        run,
        out,
        world=world.value,
        precision=precision.value,
        scorer=scorer.value,
        backend=backend,
        data=data,
        feasible=feasible,
        force=force,
    )
    if as_json:
        print_json({"bundle": out, **describe(out)})
    else:
        print(f"Wrote {out}.")
        print_description(describe(out))


def build(
    bundle: options.Bundle,
    backend: Annotated[str, typer.Option(help="tensorrt or tensorrt-rtx. auto takes the one installed.")] = "auto",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Receives the encoder's engine.")] = None,
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Build the bundle's TensorRT engines."""
    import czsl_runtime

    result = czsl_runtime.build(bundle, backend, out=out, engine=options.engine(engine_cache, max_batch), force=force)
    if as_json:
        print_json(result)
        return
    action = "Found in the cache" if result.cached else f"Built in {result.seconds:.0f} s"
    print(f"{action}, with {result.backend} {result.version}:\n  {result.encoder}\n  {result.scorer}")
    if result.gpu is None:
        print("There is no GPU for them here, so the engines have not been run.")
    else:
        print(f"They give the bundle's expected outputs on the {result.gpu}.")


def predict(
    model: options.Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Image files.")],
    top_k: Annotated[int, typer.Option(min=1, help="Pairs to name for each image.")] = 5,
    batch_size: options.BatchSize = 8,
    backend: options.Backend = "auto",
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    as_json: options.Json = False,
) -> None:
    """Name the state and the object in each image."""
    from czsl_benchmarks import open_predictor
    from czsl_core import ImageError

    failed = False
    with open_predictor(model, backend, engine=options.engine(engine_cache, max_batch)) as predictor:
        for image, result in zip(inputs, predictor.stream(inputs, top_k, batch_size), strict=True):
            if isinstance(result, ImageError):
                failed = True
                if as_json:
                    print_json({"image": image, "error": str(result)})
                else:
                    typer.echo(f"Error: {result}", err=True)
            elif as_json:
                print_json({"image": image, "predictions": result})
            else:
                print(image)
                for pair in result:
                    print(f"  {pair.score:8.3f}  {pair.state} {pair.object}{'' if pair.seen else '  (unseen)'}")
    raise typer.Exit(int(failed))
