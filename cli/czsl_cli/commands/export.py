"""The commands that prepare a model for deployment: export, relabel and build."""

import tempfile
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from czsl_cli import options
from czsl_cli.flag_groups import Group, spelling
from czsl_cli.output import print_json
from czsl_cli.output.model_info import print_model_info
from czsl_core.errors import CzslError
from czsl_core.options import Deployment, EngineOptions, Goal, flags_of

_SCORER_HELP = "How to store the pair embeddings of a large vocabulary."


class Precision(str, Enum):
    """The choices of --precision."""

    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


class ScorerForm(str, Enum):
    """The choices of --scorer."""

    dense = "dense"
    fp16 = "fp16"
    int8 = "int8"
    shortlist = "shortlist"


def _target(flag: str, description: str) -> Any:
    return typer.Option(flag, help=description, rich_help_panel="For another runtime")


def export(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or a bundle when exporting for another runtime.")],
    out: Annotated[Path, typer.Option(help="The bundle's folder, or the file or folder for another runtime.")],
    precision: Annotated[
        Precision | None, typer.Option(help="Default: fp32 for a CPU, and fp16 for a GPU. int8 needs --data.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Make a smaller bundle, for this backend alone.")] = None,
    data: Annotated[Path | None, typer.Option(help="Photos for int8 calibration and for measuring parity.")] = None,
    single_file: Annotated[bool, _target("--single-file", "Write one self-contained ONNX file.")] = False,
    triton: Annotated[bool, _target("--triton", "Write a Triton model repository.")] = False,
    triton_plan: Annotated[bool, _target("--triton-plan", "The same, for Triton's TensorRT backend.")] = False,
    deepstream: Annotated[bool, _target("--deepstream", "Write a classifier for DeepStream.")] = False,
    name: Annotated[str, _target("--name", "The model's name in Triton.")] = "czsl",
    *,
    deployment: options.DeploymentFlags,
    scorer: Annotated[ScorerForm, typer.Option(help=_SCORER_HELP)] = ScorerForm.dense,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Export a run to an ONNX bundle, and check the bundle against the run."""
    import czsl
    from czsl_export.serving.targets import Target, target_files
    from czsl_runtime.bundle import BUNDLE_FORMAT

    if deepstream or triton_plan:  # these run on TensorRT alone
        backend = "tensorrt"
    elif single_file:
        backend = backend or "onnx-cpu"

    def write_bundle(folder: Path) -> Path:
        czsl.export(
            run,
            folder,
            precision=precision.value if precision else None,
            scorer=scorer.value,
            backend=backend,
            data=data,
            force=force,
            **deployment,
        )
        return folder

    requested: dict[Target, bool] = {
        "single-file": single_file,
        "triton": triton,
        "triton-plan": triton_plan,
        "deepstream": deepstream,
    }
    targets = [target for target, is_requested in requested.items() if is_requested]
    if not targets:
        _print_bundle(write_bundle(out), as_json)
        return
    if len(targets) > 1:
        raise CzslError(f"Choose one of --{' and --'.join(targets)}.")

    (target,) = targets
    target_files(out, target, name, force)  # fail before the slow part
    is_bundle = BUNDLE_FORMAT.matches(run)
    if is_bundle:
        _refuse_bundle_flags(context, run)
    with tempfile.TemporaryDirectory() as folder:
        bundle = run if is_bundle else write_bundle(Path(folder) / "bundle")
        frame = deployment.get("frame_size")
        files = czsl.export_standalone(bundle, out, target, name=name, force=force, frame_size=frame, backend=backend)
    if as_json:
        print_json({"files": files})
    else:
        print("\n".join(f"Wrote {file}" for file in files))


def relabel(
    bundle: options.Bundle,
    run: Annotated[Path, typer.Option("--run", metavar="RUN", help="The run that the bundle was made from.")],
    pairs: Annotated[Path, typer.Option(metavar="FILE", help="A CSV of state,object: the new set of pairs.")],
    out: options.BundleOut,
    data: Annotated[Path | None, typer.Option(help="Recalibrate on its val photos. Default: the run's.")] = None,
    *,
    goal: Annotated[dict[str, Any], Group(Goal, "The operating point, if not the bundle's")],
    scorer: Annotated[ScorerForm | None, typer.Option(help=f"{_SCORER_HELP} Default: as in the bundle.")] = None,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Change a bundle's label set, keeping its image encoder and that encoder's engine."""
    import czsl

    czsl.relabel(bundle, run, pairs, out, data=data, scorer=scorer.value if scorer else None, force=force, **goal)
    _print_bundle(out, as_json)


def build(
    bundle: options.Bundle,
    backend: Annotated[str, typer.Option(help="tensorrt or tensorrt-rtx. auto takes the one installed.")] = "auto",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the encoder's engine here.")] = None,
    *,
    engine: options.Engine,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Build the bundle's TensorRT engines."""
    import czsl

    result = czsl.build(bundle, backend, out=out, engine=EngineOptions(**engine), force=force)
    if as_json:
        print_json(result)
        return
    action = "Found in the cache" if result.cached else f"Built in {result.seconds:.0f} s"
    print(f"{action}, with {result.backend} {result.version}:")
    for file in (result.encoder, result.scorer):
        print(f"  {file}")
    if result.gpu is None:
        print("There is no GPU for them here, so the engines have not been run.")
    else:
        print(f"They give the bundle's expected outputs on the {result.gpu}.")


def _refuse_bundle_flags(context: typer.Context, bundle: Path) -> None:
    """Refuse the flags that decide how a bundle is made, since this one exists. Its frame size may still be changed."""
    for flag in ("precision", "scorer", "data", *flags_of(Deployment)):
        source = context.get_parameter_source(flag)
        if flag != "frame_size" and source is not None and source.name == "COMMANDLINE":
            raise CzslError(f"{bundle} is a bundle, so {spelling(flag)} is settled. Leave it out, or give the run.")


def _print_bundle(bundle: Path, as_json: bool) -> None:
    import czsl

    if as_json:
        print_json({"bundle": bundle, **czsl.describe(bundle)})
    else:
        print(f"Wrote {bundle}.")
        print_model_info(czsl.describe(bundle))
