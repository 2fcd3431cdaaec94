"""Plots the candidates' accuracy against their speed, with their Pareto front."""

import math
from collections.abc import Sequence

from czsl_core.options import Budget
from czsl_core.svg import BLUE, GREEN, GREY, RED, Axis, Plot, Point
from czsl_export.search.measure import Trial

_WIDTH = 640
_TRANSLUCENT = "66"  # an alpha channel, after a colour in hex


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """Find the trials that no other beats in both speed and accuracy, fastest first."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (-trial.speed_up, -_quality(trial))):
        if not front or _quality(trial) > _quality(front[-1]):
            front.append(trial)
    return front


def draw_front(trials: Sequence[Trial], chosen: str, budget: Budget, backend: str) -> str:
    """Plot as SVG each trial's validation AUC, or without labels its agreement, against its speed-up.

    The first trial is the reference, and `chosen` is the selected one's name.
    """
    reference = _quality(trials[0])
    if trials[0].auc is None:
        title = "Agreement with the run, in percent"
        least = 100 * (budget.min_agreement or 0)
    else:
        title = "Validation AUC, with the drop's 95% interval"
        least = reference - budget.max_auc_drop
    intervals = [_interval(trial, reference) for trial in trials]
    x_axis = _speed_axis(trials, backend)
    y_axis = _quality_axis(title, [least, *(end for interval in intervals for end in interval)])
    plot = Plot(x_axis, y_axis, width=_WIDTH)

    plot.line([(x_axis.low, least), (x_axis.high, least)], RED, width=1)
    plot.legend("— budget", RED)
    plot.line([_position(trial) for trial in pareto_front(trials)], BLUE, width=1)
    plot.legend("— Pareto front", BLUE)
    for number, (trial, (low, high)) in enumerate(zip(trials, intervals, strict=True), start=1):
        colour, verdict = _colour_and_verdict(trial, chosen)
        x, y = _position(trial)
        plot.line([(x, low), (x, high)], colour + _TRANSLUCENT, width=1)
        plot.dot((x, y), colour, label=str(number))
        plot.legend(f"({number}) {trial.name}{verdict}", colour)
    return plot.to_document()


def _position(trial: Trial) -> Point:
    return math.log2(trial.speed_up), _quality(trial)


def _quality(trial: Trial) -> float:
    return 100 * (trial.agreement if trial.auc is None else trial.auc)


def _interval(trial: Trial, reference: float) -> tuple[float, float]:
    if trial.drop is None:
        return _quality(trial), _quality(trial)
    return reference - 100 * trial.drop.high, reference - 100 * trial.drop.low


def _colour_and_verdict(trial: Trial, chosen: str) -> tuple[str, str]:
    if trial.name == chosen:
        return GREEN, ": chosen"
    if trial.refused:
        return GREY, f": {trial.refused}"
    return BLUE, ""


def _speed_axis(trials: Sequence[Trial], backend: str) -> Axis:
    """In powers of two."""
    powers = [math.log2(trial.speed_up) for trial in trials]
    low = math.floor(min(powers) - 0.1)
    high = math.ceil(max(powers) + 0.1)
    title = f"Speed-up over the run in fp32, on {backend}"
    return Axis(title, low, high, {power: f"{2**power:g}" for power in range(low, high + 1)})


def _quality_axis(title: str, shown: Sequence[float]) -> Axis:
    low = math.floor(max(min(shown), 0) - 0.2)
    high = math.ceil(max(shown) + 0.2)
    step = math.ceil((high - low) / 10)
    return Axis(title, low, high, {tick: str(tick) for tick in range(low, high + 1, step)})
