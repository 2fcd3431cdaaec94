"""Short summaries that several commands print. They take dicts, since `inspect` has its values in that form."""

from collections.abc import Sequence
from typing import Any

from czsl_core.formatting import percent

_MAX_NAMES = 12


def format_names(names: Sequence[str]) -> str:
    """Count names and list the first few, as in "2: ripe, rotten"."""
    text = f"{len(names)}: {', '.join(names[:_MAX_NAMES])}"
    return f"{text}, ..." if len(names) > _MAX_NAMES else text


def format_pairs(pairs: Sequence[Sequence[str]]) -> str:
    """Count pairs and list the first few, as in "2: ripe can, dented apple"."""
    return format_names([" ".join(pair) for pair in pairs])


def format_calibration_errors(errors: dict[str, float]) -> str:
    """Summarise the fields of a `CalibrationErrors`, in percentage points."""
    values = [f"{kind} {percent(error)}" for kind, error in errors.items()]
    return f"calibration error in points: {', '.join(values)}"


def format_parity(parity: dict[str, Any]) -> str:
    """Summarise the fields of a `Parity`: the top-1 agreement and, where measured, the AUCs and the drops."""
    agreement = percent(parity["top1_agreement"], 2)
    parts = [f"top-1 agrees for {agreement}% of {parity['photos']} {parity['source']}, on {parity['backend']}"]
    has_auc = parity["run_auc"] is not None
    if has_auc:
        parts.append(f"AUC {percent(parity['bundle_auc'], 2)} against the run's {percent(parity['run_auc'], 2)}")
    metric = "exact AUC" if has_auc else "pair accuracy"
    for subject, drop in ((metric, parity["auc_drop"]), ("in the open world it", parity["open_auc_drop"])):
        if drop:
            interval = f"{percent(drop['low'], 2)} to {percent(drop['high'], 2)}"
            parts.append(f"{subject} drops by {percent(drop['value'], 2)} (95% interval {interval})")
    return "; ".join(parts)
