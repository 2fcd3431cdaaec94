"""Prints what a run or a bundle contains, for `inspect`, `export` and `relabel`."""

from typing import Any

from czsl_cli.output import print_table
from czsl_cli.output.phrases import (
    format_calibration_errors,
    format_names,
    format_pairs,
    format_parity,
)
from czsl_core.formatting import percent, printable

_Rows = list[tuple[str, str]]


def print_model_info(model: dict[str, Any]) -> None:
    """Print a summary of a run or a bundle, from what `describe` returned."""
    settings = model.get("config", model)  # a bundle has its method and backbone at the top level
    preprocessing = model["framing"]
    vocabulary = model.get("in_use") or model["vocabulary"]
    rows = [
        (model["kind"].capitalize(), f"{settings['method']} on {settings['backbone']}"),
        (
            "Images",
            f"{preprocessing['width'] or preprocessing['size']} x {preprocessing['size']}, {preprocessing['resize']}",
        ),
        ("States", format_names(vocabulary["states"])),
        ("Objects", format_names(vocabulary["objects"])),
        ("Pairs", f"{model['pairs']}, of which {model['seen_pairs']} were seen in training"),
    ]
    if model["kind"] == "run":
        rows += _training_rows(model)
    else:
        rows += _export_rows(model)
        rows += _optimization_rows(model)
        rows += _label_set_rows(model)
    megabytes = sum(model["bytes"].values()) / 1e6
    rows.append(("Model id", model["model"]))
    rows.append(("Size", f"{megabytes:.1f} MB"))
    print_table(None, rows)
    if model.get("method_code") is not None:
        _print_code(model["method_code"])


def print_calibration(bundle: dict[str, Any]) -> None:
    """Print a bundle's operating point, confidence and rejection, from what `describe` returned."""
    print_table(None, _calibration_rows(bundle))


def _print_code(code: str) -> None:
    """Print a custom method's source. Control characters are escaped, because they could hide some of it."""
    print("\nLoading this run executes the following code, once you have trusted it with inspect --trust-code:\n")
    for line in code.split("\n"):
        print(printable(line))


def _training_rows(run: dict[str, Any]) -> _Rows:
    epochs = f"{len(run['history'])} of {run['config']['epochs']}"
    if not run["finished"]:
        epochs += ", to be finished with --resume"
    best = run["best"]
    source = "validation"
    if run["config"]["folds"]:
        epochs += f", in each of {run['config']['folds']} folds"
        source = "out-of-fold"
    merit = f"accuracy {percent(best['pair_accuracy'])}"
    if best["auc"] is not None:
        merit = f"AUC {percent(best['auc'])}, HM {percent(best['best_hm'])}"
    return [
        *([("Decides on", run["decide"])] if run["decide"] else []),
        *([("Listed pairs", f"{run['listed_pairs']} can exist")] if run["listed_pairs"] else []),
        *([("Background", f"{run['background_photos']} photos")] if run["background_photos"] else []),
        ("Epochs", epochs),
        ("Best epoch", f"{best['epoch']}: {source} {merit}"),
    ]


def _export_rows(bundle: dict[str, Any]) -> _Rows:
    frame = bundle["frame_size"]
    gpu = bundle["gpu_encoder"]
    precision = _describe_precision(bundle)
    return [
        *([("Frames", f"{frame['width']} x {frame['height']}")] if frame else []),
        ("Precision", f"{precision} on a CPU, and on a GPU {_describe_precision(gpu)}" if gpu else precision),
        *_calibration_rows(bundle),
        ("Drift", "watched" if bundle["appearance"] else "not watched, since the run has no summary of its photos"),
        ("Parity", format_parity(bundle["parity"]) if bundle["parity"] else "not measured on photos"),
        *([("Parity for GPUs", format_parity(gpu["parity"]))] if gpu and gpu["parity"] else []),
    ]


def _describe_precision(encoder: dict[str, Any]) -> str:
    kept = len(encoder["overflow_layers"])
    return encoder["precision"] + (f", with {kept} layers kept in fp32 to avoid overflow" if kept else "")


def _calibration_rows(bundle: dict[str, Any]) -> _Rows:
    calibration = bundle["calibration"]
    source = "on held-out photos" if calibration["out_of_fold"] else "on validation"
    is_set_by_optimize = bundle["optimized"] and bundle["optimized"]["auc_drop"] is not None
    if is_set_by_optimize and bundle["parity"]:  # with folds, on fewer photos than an export's
        source += f" ({bundle['parity']['photos']} photos)"
    rows = [("Accuracy", _describe_accuracy(bundle, source))]
    if decide := calibration["goal"]["decide"]:
        rows.append(("Decides on", decide))
    for recall in calibration["recalls"]:
        cost = f"{percent(recall['false_alarms'])}% false alarms"
        result = f"offset {recall['offset']:+.2f} gives {percent(recall['recall'])}% with {cost}, {source}"
        rows.append((f"Recall of {recall['state']}", f"{percent(recall['required'])}% required: {result}"))

    confidence = "calibrated on other pairs" if calibration["confidence"] else "none"
    if calibration["errors"]:
        confidence = f"{format_calibration_errors(calibration['errors'])}, {source}"
    return [*rows, ("Confidence", confidence), ("Rejects", _describe_rejection(calibration["rejection"]))]


def _describe_accuracy(bundle: dict[str, Any], source: str) -> str:
    calibration = bundle["calibration"]
    point = calibration["validation"]
    goal = calibration["goal"] or {}
    if bundle["pairs"] == bundle["seen_pairs"] and point["seen"] is not None:
        return f"{percent(point['seen'])}% {source}"
    if calibration["uncalibrated"] and goal.get("bias") is None:
        return f"not tuned for unseen pairs: {calibration['uncalibrated']}"
    text = f"{percent(point['seen'])}% for seen pairs and {percent(point['unseen'])}% for unseen ones, {source}"
    if goal.get("bias") is not None:
        text += f", at a bias of {point['bias']:g}"
    if goal.get("unseen_share") is not None:
        text += f", set for {percent(goal['unseen_share'], 0)}% unseen"
    return text


def _describe_rejection(rejection: dict[str, Any] | None) -> str:
    kinds = []
    if rejection and rejection["poor_fit"]:
        kinds.append("images that no pair fits")
    if rejection and rejection["distance"]:
        kinds.append("images unlike its photos")
    if rejection and rejection["background"]:
        count = rejection["background"]["photos"]
        kinds.append(f"images like the {count} background photos" if count else "empty frames")
    return ", and ".join(kinds) or "nothing"


def _optimization_rows(bundle: dict[str, Any]) -> _Rows:
    rows = []
    if int8 := bundle["int8"]:
        quantized = f"{int8['layers']} layers quantized for {int8['form']}"
        rows.append(("int8", f"{quantized}, {len(int8['float_layers'])} left in float"))
    if compression := bundle["compression"]:
        form = f"shortlist of {compression['shortlist']}" if compression["shortlist"] else compression["form"]
        agreement = percent(compression["top1_agreement"], 2)
        rows.append(("Scorer", f"{form}; top-1 agrees with dense for {agreement}% of validation photos"))
    if choice := bundle["optimized"]:
        gain = f"{choice['speed_up']:.1f} times as fast on {choice['backend']}"
        if choice["auc_drop"] is not None:
            gain += f", for {percent(choice['auc_drop'], 2)} points of AUC"
        rows.append(("Optimized", f"{choice['candidate']}: {gain}"))
    return rows


def _label_set_rows(bundle: dict[str, Any]) -> _Rows:
    rows = []
    if relabelled := bundle["relabelled"]:
        text = f"{relabelled['photos']} validation photos show these pairs"
        if relabelled["borrowed"]:
            text += ", and the bias was calibrated on other pairs too"
        rows.append(("Relabelled", text))
        for kind, names in bundle["new_words"].items():
            if names:
                rows.append((f"Untrained {kind}", format_names(names)))
    if added := bundle["added_words"]:
        biases = f"{added['state_bias']:+.2f} for a state, {added['object_bias']:+.2f} for an object"
        rows.append(("Bias of untrained words", biases))
    if bundle["listed_pairs"] or bundle["feasibility"] is not None:
        reason = "not listed" if bundle["listed_pairs"] else f"feasibility under {bundle['feasibility']:.2f}"
        rows.append(("Dropped", f"{format_pairs(bundle['dropped'])} ({reason}; --json lists all)"))
    return rows
