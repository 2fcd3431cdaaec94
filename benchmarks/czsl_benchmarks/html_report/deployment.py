"""The report's sections on how closely and how fast a bundle runs."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from czsl_benchmarks.html_report.markup import beside, note, section, table
from czsl_benchmarks.speed.latency import Benchmark
from czsl_core.formatting import percent
from czsl_runtime.bundle import Manifest, Parity
from czsl_runtime.selfcheck import Check

_NO_BUNDLE = "This is a run. Export it, and report on the bundle with --run, to see this."


def parity(manifest: Manifest | None, measured: Parity | None, checks: Sequence[Check]) -> Element:
    if manifest is None:
        return section("Parity", note(_NO_BUNDLE))
    verdicts = [(check.name, "passed" if check.passed else "FAILED", check.detail) for check in checks]
    tables, found = [table(("Check", "Result", "Detail"), verdicts, names=3)], measured or manifest.parity
    said = "The bundle was checked on this machine. Add --run to compare it with its run."
    if found:
        when = "Measured for this report" if measured else "Recorded when the bundle was made"
        said = f"{when}: {manifest.precision} on {found.backend} against the run, over {found.photos} {found.source}."
        rows = [
            ("Same top pair", f"{percent(found.top1_agreement, 2)}%"),
            ("Median error of the queries", f"{found.median_query_error:.1e}"),
            ("The run's AUC", percent(found.run_auc, 2)),
            ("The bundle's AUC", percent(found.bundle_auc, 2)),
        ]
        if (drop := found.auc_drop) and found.run_auc is not None:
            value, low, high = (percent(x, 2) for x in (drop.value, drop.low, drop.high))
            rows.append(("Drop in exact AUC, with its 95% interval", f"{value} ({low} to {high})"))
        tables.insert(0, table(("Measure", "Value"), rows))
    return section("Parity", note(said), beside(*tables))


def latency(timing: Benchmark | None) -> Element:
    if timing is None:
        return section("Latency", note(_NO_BUNDLE))
    machine = timing.machine
    device = (
        machine.gpu.name if machine.gpu and timing.backend != "onnx-cpu" else f"{machine.cpu}, {machine.cores} cores"
    )
    rows = {f"Batch {batch.batch_size}, pixels to top k": batch.latency for batch in timing.batches}
    rows["A {} x {} file to top 5".format(*timing.image_size)] = timing.image_to_top5
    rows["A 1080p frame to top 5"] = timing.frame_1080p_to_top5
    fastest = max(timing.batches, key=lambda batch: batch.images_per_second)
    return section(
        "Latency",
        note(
            f"{timing.precision} on {timing.backend}, on {device}. {fastest.images_per_second:.0f} images a second at "
            f"batch {fastest.batch_size}, and a cold start of {timing.cold_start_seconds:.1f} s."
        ),
        table(
            ("Milliseconds", "Min", "Median", "p90", "p99", "Max", "Calls"),
            [
                (name, *(f"{x:.2f}" for x in (t.min, t.median, t.p90, t.p99, t.max)), t.calls)
                for name, t in rows.items()
            ],
        ),
    )
