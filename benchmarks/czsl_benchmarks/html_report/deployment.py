"""The report's sections on a bundle: its parity with the run, and its latency."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from czsl_benchmarks.html_report.markup import beside, note, section, table
from czsl_benchmarks.speed.latency import Benchmark
from czsl_core.formatting import percent
from czsl_runtime.backends.registry import GPU_BACKENDS
from czsl_runtime.manifest import Manifest, Parity
from czsl_runtime.selfcheck import Check


def needs_bundle(title: str) -> Element:
    """Build the placeholder for a section that a run alone cannot fill."""
    return section(title, note("This is a run. Export it, and report on the bundle with --run, to see this."))


def parity(manifest: Manifest, measured: Parity | None, checks: Sequence[Check]) -> Element:
    """Build the section on how closely a bundle matches its run, and on its checks on this machine.

    Without a parity that was `measured` for this report, the manifest's is shown, if it has one.
    """
    title = "Parity"
    check_rows = [(check.name, "passed" if check.passed else "FAILED", check.detail) for check in checks]
    check_table = table(("Check", "Result", "Detail"), check_rows, names=3)
    shown = measured or manifest.parity
    if shown is None:
        text = "The bundle was checked on this machine. Add --run to compare it with its run."
        return section(title, note(text), beside(check_table))

    when = "Measured for this report" if measured else "Recorded when the bundle was made"
    text = f"{when}: {manifest.precision} on {shown.backend} against the run, over {shown.photos} {shown.source}."
    return section(title, note(text), beside(_parity_table(shown), check_table))


def latency(benchmark: Benchmark) -> Element:
    """Build the section on a bundle's best throughput, cold start and latencies."""
    machine = benchmark.machine
    device = f"{machine.cpu}, {machine.cores} cores"
    if machine.gpu and benchmark.backend in GPU_BACKENDS:
        device = machine.gpu.name
    fastest = max(benchmark.batches, key=lambda batch: batch.images_per_second)
    text = (
        f"{benchmark.precision} on {benchmark.backend}, on {device}. {fastest.images_per_second:.0f} images per second "
        f"at batch {fastest.batch_size}, and a cold start of {benchmark.cold_start_seconds:.1f} s."
    )

    width, height = benchmark.image_size
    latencies = {f"Batch {batch.batch_size}, pixels to top k": batch.latency for batch in benchmark.batches}
    latencies[f"A {width} x {height} file to top 5"] = benchmark.image_to_top5
    latencies["A 1080p frame to top 5"] = benchmark.frame_1080p_to_top5
    rows: list[Sequence[str | int]] = []
    for name, timing in latencies.items():
        milliseconds = [f"{value:.2f}" for value in (timing.min, timing.median, timing.p90, timing.p99, timing.max)]
        rows.append((name, *milliseconds, timing.calls))
    return section("Latency", note(text), table(("Latency (ms)", "Min", "Median", "p90", "p99", "Max", "Calls"), rows))


def _parity_table(result: Parity) -> Element:
    rows = [
        ("Top-1 agreement", f"{percent(result.top1_agreement, 2)}%"),
        ("Median error of the queries", f"{result.median_query_error:.1e}"),
    ]
    if result.run_auc is not None:
        rows += [("The run's AUC", percent(result.run_auc, 2)), ("The bundle's AUC", percent(result.bundle_auc, 2))]
    drops = {"Drop in exact AUC, with its 95% interval": result.auc_drop, "In the open world": result.open_auc_drop}
    for title, drop in drops.items():
        if drop and result.run_auc is not None:
            interval = f"{percent(drop.low, 2)} to {percent(drop.high, 2)}"
            rows.append((title, f"{percent(drop.value, 2)} ({interval})"))
    return table(("Metric", "Value"), rows)
