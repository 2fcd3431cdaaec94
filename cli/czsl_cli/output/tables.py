"""Each result as a table for people, in percent and milliseconds."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from czsl_cli.output import print_table
from czsl_core.formatting import percent

if TYPE_CHECKING:
    from czsl_benchmarks.accuracy.evaluate import Evaluation
    from czsl_benchmarks.accuracy.reproduce import Figure, Reproduction
    from czsl_benchmarks.speed.latency import Benchmark
    from czsl_benchmarks.system.doctor import DoctorReport
    from czsl_benchmarks.system.machine import Machine
    from czsl_export.verify import Verification
    from czsl_runtime.timing import Latency

_STATISTICS = ("min", "mean", "median", "p90", "p95", "p99", "max")
_NAMES_SHOWN = 12


def print_evaluation(result: Evaluation) -> None:
    m = result.metrics
    print(
        f"{result.photos} {result.split} photos, {result.world} world of {result.candidates} pairs, on {result.backend}"
    )
    rows = [
        (f"Top {k}", *map(percent, (top.auc, top.exact_auc, top.best_hm, top.best_seen, top.best_unseen)))
        for k, top in enumerate((m, result.top2, result.top3), start=1)
    ]
    if result.intervals:
        rows.insert(1, ("  95% interval", *(f"{percent(a)} to {percent(b)}" for a, b in result.intervals.values())))
    print_table(("", "AUC", "Exact AUC", "Best HM", "Best seen", "Best unseen"), rows)
    print(f"At bias 0: state {percent(m.state_accuracy)}, object {percent(m.object_accuracy)}")
    if result.dropped:
        print(f"Dropped as infeasible, {_names([' '.join(pair) for pair in result.dropped])}")
    if m.reason:
        print(f"AUC and HM are undefined, because {m.reason}.")
    print(f"As deployed, over {result.deployed_candidates} pairs: {_operating_point(asdict(result.deployed))}")
    for title, scores in (("State", result.per_state), ("Object", result.per_object)):
        print()
        print_table(
            (title, "Photos", "Named", "Right", "Precision", "Recall"),
            [
                (s.name, s.photos, s.named, s.right, percent(s.precision), percent(s.recall))
                for s in scores
                if s.photos or s.named
            ],
        )
    if result.calibration_errors:
        print(f"\nConfidence: {_calibration_errors(asdict(result.calibration_errors))}")
        header = ["Min confidence", "Unsure", "Accuracy on the rest"]
        header += [f"Unsure of {result.irrelevant_photos} irrelevant"] if result.irrelevant_photos else []
        shares = ((a.min_confidence, a.unsure, a.accuracy, a.irrelevant_unsure) for a in result.abstention)
        print_table(header, [(f"{least:g}", *map(percent, rest))[: len(header)] for least, *rest in shares])


def print_reproduction(result: Reproduction) -> None:
    def cell(figure: Figure) -> str:
        return percent(figure.mean) + ("" if figure.deviation is None else f" ± {percent(figure.deviation)}")

    for world, title in (("closed", "Closed world"), ("open", "Open world"), ("feasible", "Open, feasible pairs")):
        rows = []
        for row in result.rows:
            cells, figures = [row.name, str(row.seeds)], row.figures[world]
            cells += [*map(cell, figures.values()), "~" if row.within_noise[world] else ""]
            if result.benchmark and world != "feasible":
                cells += [percent(figures["best_hm"].published), percent(figures["auc"].published)]
            rows.append(cells)
        header = (title, "Seeds", "Best seen", "Best unseen", "Best HM", "AUC", "", "Published HM", "Published AUC")
        print_table(header[: len(rows[0])], rows)
        print()
    print("Test split: mean ± standard deviation over seeds.")
    print(f"~ marks an AUC within the noise of {result.rows[0].name}'s or, for an ablation, of its method's.")


def print_verification(result: Verification) -> None:
    print_table(
        ("Check", "Result", "Detail"),
        [(c.name, "passed" if c.passed else "FAILED", c.detail) for c in result.checks],
    )
    if result.parity:
        print(f"Parity: {_parity(asdict(result.parity))}")
    where = f" on {result.backend}" if result.backend else ""
    print(f"The bundle {'passed' if result.passed else 'FAILED'}{where}.")


def print_machine(machine: Machine) -> None:
    print(f"{machine.cpu}, {machine.cores} cores, {machine.system}")
    if machine.gpu:
        print(f"{machine.gpu.name}, compute capability {machine.gpu.compute_capability}, CUDA {machine.gpu.driver}")
    if machine.jetson:
        print(f"{machine.jetson.model}, power mode {machine.jetson.power_mode or 'unknown'}")
    print(", ".join(f"{name} {version}" for name, version in machine.versions.items()))


def print_doctor_report(result: DoctorReport) -> None:
    print_machine(result.machine)
    findings = (*result.backends, result.training)
    print_table(("Part", "Works", "Detail"), [(f.name, "yes" if f.works else "no", f.detail) for f in findings])


def print_benchmark(result: Benchmark) -> None:
    print_machine(result.machine)
    conditions = "".join(f", {name.replace('_', ' ')} on" for name in result.conditions)
    print(f"{result.precision} on {result.backend}{conditions}")
    rows = {}
    for batch in result.batches:
        rows[f"Batch {batch.batch_size}, pixels to top k"] = batch.latency
        rows |= {f"Batch {batch.batch_size}, GPU {stage}": latency for stage, latency in (batch.gpu or {}).items()}
    size = "{} x {}".format(*result.image_size)
    rows |= {f"Decode {size}": result.decode, f"Resize {size}": result.resize, "File to top 5": result.image_to_top5}
    rows["1080p frame to top 5"] = result.frame_1080p_to_top5
    print_table(("Milliseconds", *_STATISTICS), [(name, *_statistics(latency)) for name, latency in rows.items()])
    for batch in result.batches:
        energy = f", {batch.millijoules_per_image:.1f} mJ each" if batch.millijoules_per_image else ""
        print(f"Throughput at batch {batch.batch_size}: {batch.images_per_second:.1f} images/s{energy}")
    print(f"Cold start: {result.cold_start_seconds:.2f} s")
    for name, megabytes in (("Peak memory", result.peak_memory_mb), ("GPU memory", result.gpu_memory_mb)):
        if megabytes is not None:
            print(f"{name}: {megabytes:.0f} MB")
    if result.comparison:
        tower, whole, ours, eager = (latency.median for latency in result.comparison.values())
        print(
            f"Heads and scorer add {100 * (whole / tower - 1):.1f}% to the bare tower ({whole:.2f} and {tower:.2f} ms)"
        )
        print(
            f"From the file's bytes: {eager / ours:.2f} times as fast as eager PyTorch ({ours:.2f} and {eager:.2f} ms)"
        )


def print_model_info(model: dict[str, Any]) -> None:
    """`model` is what `describe` returns."""
    framing, settings = model["framing"], model.get("config", model)
    vocabulary = model.get("in_use") or model["vocabulary"]
    rows = [
        (model["kind"].capitalize(), f"{settings['method']} on {settings['backbone']}"),
        ("Images", f"{framing['size']} x {framing['size']}, {framing['resize']}"),
        ("States", _names(vocabulary["states"])),
        ("Objects", _names(vocabulary["objects"])),
        ("Pairs", f"{model['pairs']}, of which {model['seen_pairs']} were seen in training"),
    ]
    if model["kind"] == "run":
        best, unfinished = model["best"], "" if model["finished"] else ", to be finished with --resume"
        rows += [
            ("Epochs", f"{len(model['history'])} of {settings['epochs']}{unfinished}"),
            (
                "Best epoch",
                f"{best['epoch']}: validation AUC {percent(best['auc'])}, HM {percent(best['best_hm'])}",
            ),
        ]
    else:
        calibration, overflowing = model["calibration"], len(model["overflow_layers"])
        point = f"{_operating_point(calibration['validation'])} on validation"
        errors, unmeasured = calibration["errors"], "from other pairs" if calibration["confidence"] else "none"
        rows += [
            ("Scoring", f"{model['world']} world, fused in {model['fusion']['space']} space"),
            (
                "Precision",
                model["precision"] + (f", {overflowing} layers near overflow in fp32" if overflowing else ""),
            ),
            ("Calibration", f"none: {calibration['uncalibrated']}" if calibration["uncalibrated"] else point),
            ("Confidence", f"{_calibration_errors(errors)}, on validation" if errors else unmeasured),
            ("Parity", _parity(model["parity"]) if model["parity"] else "not measured on photos"),
        ]
        rows += _speed_ups(model)
        if relabelled := model["relabelled"]:
            borrowed = ", and the bias comes from other pairs too" * relabelled["borrowed"]
            rows.append(("Relabelled", f"{relabelled['photos']} validation photos show these pairs{borrowed}"))
            rows += [(f"Untrained {kind}", _names(names)) for kind, names in model["new_words"].items() if names]
        if added := model["added_words"]:
            gains = f"{added['state_bias']:+.2f} for a state, {added['object_bias']:+.2f} for an object"
            rows.append(("Bias of untrained words", gains))
        if model["feasibility"] is not None:
            dropped = _names([" ".join(pair) for pair in model["dropped"]])
            rows.append(("Dropped", f"{dropped} (feasibility under {model['feasibility']:.2f}; --json lists all)"))
    print_table(None, [*rows, ("Size", f"{sum(model['bytes'].values()) / 1e6:.1f} MB")])


def _speed_ups(bundle: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if int8 := bundle["int8"]:
        rows.append(("int8", f"{int8['layers']} layers for {int8['form']}, {len(int8['float_layers'])} left in float"))
    if scorer := bundle["compression"]:
        form = f"shortlist of {scorer['shortlist']}" if scorer["shortlist"] else scorer["form"]
        rows.append(("Scorer", f"{form}; top-1 as dense for {percent(scorer['top1_agreement'], 2)}% of validation"))
    if choice := bundle["optimized"]:
        gain = f"{choice['speed_up']:.1f} times as fast on {choice['backend']}"
        rows.append(("Optimized", f"{choice['candidate']}: {gain}, for {percent(choice['auc_drop'], 2)} points of AUC"))
    return rows


def _statistics(latency: Latency) -> list[str]:
    return [f"{getattr(latency, name):.2f}" for name in _STATISTICS]


def _names(names: list[str]) -> str:
    return f"{len(names)}: {', '.join(names[:_NAMES_SHOWN])}{', ...' if len(names) > _NAMES_SHOWN else ''}"


def _calibration_errors(errors: dict[str, float]) -> str:
    return "calibration error in points: " + ", ".join(f"{kind} {percent(error)}" for kind, error in errors.items())


def _operating_point(point: dict[str, Any]) -> str:
    seen, unseen, hm = (percent(point[key]) for key in ("seen", "unseen", "hm"))
    return f"bias {point['bias']:.3f} gives seen {seen}, unseen {unseen}, HM {hm}"


def _parity(parity: dict[str, Any]) -> str:
    text = (
        f"top-1 agrees for {percent(parity['top1_agreement'], 2)}% of {parity['photos']} {parity['source']}, "
        f"on {parity['backend']}"
    )
    measure = "pair accuracy" if parity["run_auc"] is None else "exact AUC"
    if parity["run_auc"] is not None:
        text += f"; AUC {percent(parity['bundle_auc'], 2)} against the run's {percent(parity['run_auc'], 2)}"
    if drop := parity["auc_drop"]:
        value, low, high = (percent(drop[key], 2) for key in ("value", "low", "high"))
        text += f"; {measure} drops by {value} (95% interval {low} to {high})"
    return text
