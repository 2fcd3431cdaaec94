"""Plots the candidates' accuracy against their speed, as SVG."""

import math
from collections.abc import Sequence
from html import escape

from czsl_export.search.candidates import Budget
from czsl_export.search.measure import Trial

_LEFT, _RIGHT, _TOP, _BOTTOM, _LEGEND, _WIDTH, _LINE = 60, 600, 40, 400, 630, 1000, 18
_CHOSEN, _WITHIN, _REFUSED, _GRID = "#0a7d32", "#1f5fbf", "#8a8a8a", "#e3e3e3"


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """Those that no other beats in both speed and accuracy, fastest first."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (-trial.speed_up, -trial.auc)):
        if not front or trial.auc > front[-1].auc:
            front.append(trial)
    return front


def draw_front(trials: Sequence[Trial], chosen: str, budget: Budget, backend: str) -> str:
    reference = 100 * trials[0].auc
    floor, spans = reference - budget.max_auc_drop, [_span(trial, reference) for trial in trials]
    low, high = math.floor(max(min(floor, *map(min, spans)), 0) - 0.2), math.ceil(max(map(max, spans)) + 0.2)
    slowest = math.floor(math.log2(min(trial.speed_up for trial in trials)) - 0.1)
    fastest = math.ceil(math.log2(max(trial.speed_up for trial in trials)) + 0.1)

    def x(speed_up: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log2(speed_up) - slowest) / (fastest - slowest), 1)

    def y(auc: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (max(auc, low) - low) / (high - low), 1)

    parts = [_text(_LEFT, 22, f"Validation AUC, with the 95% interval of the drop, on {backend}")]
    for power in range(slowest, fastest + 1):
        parts += [_line(x(2**power), _TOP, x(2**power), _BOTTOM, _GRID)]
        parts += [_text(x(2**power), _BOTTOM + _LINE, f"{2**power:g}", "middle")]
    for auc in range(low, high + 1, math.ceil((high - low) / 10)):
        parts += [_line(_LEFT, y(auc), _RIGHT, y(auc), _GRID), _text(_LEFT - 8, y(auc) + 4, str(auc), "end")]
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "Times as fast as the run in fp32", "middle"))
    parts += [_line(_LEFT, y(floor), _RIGHT, y(floor), "#c0392b"), _text(_LEFT + 4, y(floor) - 4, "budget")]
    points = " ".join(f"{x(trial.speed_up)},{y(100 * trial.auc)}" for trial in pareto_front(trials))
    parts.append(f'<polyline points="{points}" fill="none" stroke="{_WITHIN}" stroke-dasharray="4 3"/>')
    for number, (trial, span) in enumerate(zip(trials, spans, strict=True), start=1):
        colour = _CHOSEN if trial.name == chosen else _REFUSED if trial.refused else _WITHIN
        across, up = x(trial.speed_up), y(100 * trial.auc)
        note = ": chosen" if trial.name == chosen else f": {trial.refused}" if trial.refused else ""
        parts += [
            _line(across, y(span[0]), across, y(span[1]), f"{colour}66"),
            f'<circle cx="{across}" cy="{up}" r="9" fill="{colour}"/>',
            _text(across, up + 4, str(number), "middle", "white"),
            _text(_LEGEND, _TOP + _LINE * number, f"({number}) {trial.name}{note}", colour=colour),
        ]
    height = max(_BOTTOM + 55, _TOP + _LINE * (len(trials) + 1))
    style = 'font-family="sans-serif" font-size="12" style="background:white"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


def _span(trial: Trial, reference: float) -> tuple[float, float]:
    return reference - 100 * trial.drop.high, reference - 100 * trial.drop.low


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = "black") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words, quote=False)}</text>'
