"""Prints the results of `train` and `distill`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from czsl_core.formatting import percent

if TYPE_CHECKING:
    from czsl_train import Epoch


def print_training(run: Path, data: Path, kept: Epoch, which: str, has_folds: bool = False) -> None:
    """Print a run's validation metrics, which with folds have been logged already, and the commands to run next.

    `kept` is the epoch whose weights the run has, and `which` says how it was chosen.
    """
    run_argument = shlex.quote(str(run))
    bundle_argument = shlex.quote(f"{run}-bundle")
    evaluate_step = f"evaluate {run_argument} {shlex.quote(str(data))}"
    export_step = f"export {run_argument} --out {bundle_argument}"
    if kept.pair_accuracy is None and which == "Last":
        print(f"Wrote {run}. There were no labelled photos to validate it on, or to set its unseen bias.")
        steps = [export_step]
    elif kept.pair_accuracy is None:
        print(f"Wrote the zero-shot model to {run}. There were no photos to validate it on.")
        steps = [f"{export_step} --world closed"]
    elif has_folds:
        length = f"{kept.epoch} epochs" if kept.epoch != 1 else "1 epoch"
        print(f"Wrote {run}, trained for {length}.")
        steps = [evaluate_step, export_step]
    else:
        metrics = f"accuracy {percent(kept.pair_accuracy)}"
        if kept.auc is not None:
            metrics += f", AUC {percent(kept.auc)}, best HM {percent(kept.best_hm)}"
        if kept.epoch == 0:
            print(f"Wrote {run}. No epoch beat the untrained model, which is kept. On validation: {metrics}.")
        else:
            print(f"Wrote {run}. {which} epoch {kept.epoch}, on validation: {metrics}.")
        steps = [evaluate_step, export_step]
    steps.append(f"predict {bundle_argument} PHOTO")

    print("Next:")
    for step in steps:
        print(f"  czsl-export {step}")
