"""Prints the results of `optimize` and `pick`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from czsl_cli.output import print_table
from czsl_cli.output.model_info import print_calibration
from czsl_core.formatting import percent

if TYPE_CHECKING:
    from czsl_export.search.measure import Trial
    from czsl_export.search.select import Optimization


def print_optimization(result: Optimization) -> None:
    """Print each candidate's speed and accuracy, and which was chosen or how to choose on the device."""
    import czsl

    if result.trials:
        _print_trials(result)
    for name, reason in result.untried.items():
        print(f"Not measured: {name}. {reason}")
    if result.bundle is None:
        print(f"Wrote {result.candidates}. Copy it and the validation photos to the device, and run there:")
        print(f"  czsl-export pick {result.candidates} DATA --out BUNDLE")
        return

    print()
    print_calibration(czsl.describe(result.bundle))
    chosen = next(trial for trial in result.trials if trial.name == result.chosen)
    print(f"Wrote {result.bundle}: {chosen.name}. The Pareto front is plotted in {result.bundle / 'front.svg'}.")
    if chosen.drop and 100 * chosen.drop.high > result.budget.max_auc_drop:
        print(
            f"These validation photos cannot rule out a drop of {percent(chosen.drop.high)} points. "
            "--confidence 0.9 chooses more conservatively, and verify --run --data measures the drop on test."
        )


def _print_trials(result: Optimization) -> None:
    header = [f"On {result.backend}", "ms", "Speed-up", "MB", "Agreement"]
    if result.trials[0].drop:
        header += [f"AUC, {result.budget.world}", "AUC drop", "95% interval", "Expected", "Guarded"]
    header += [f"Recall drop, {state}" for state in result.budget.max_recall_drop]
    header.append("")
    rows = []
    for trial in sorted(result.trials, key=lambda trial: trial.speed_up):
        verdict = "chosen" if trial.name == result.chosen else trial.refused
        cells = [
            trial.name,
            f"{trial.milliseconds:.2f}",
            f"{trial.speed_up:.2f}",
            f"{trial.megabytes:.1f}",
            percent(trial.agreement),
            *_auc_cells(trial),
            *(percent(drop) for drop in trial.recall_drop.values()),
            verdict or "",
        ]
        rows.append(cells)
    print_table(header, rows)


def _auc_cells(trial: Trial) -> list[str]:
    if trial.drop is None:
        return []
    return [
        percent(trial.auc, 2),
        percent(trial.drop.value, 2),
        f"{percent(trial.drop.low)} to {percent(trial.drop.high)}",
        percent(trial.expected_drop, 2),
        percent(trial.guarded_drop, 2),
    ]
