"""Prints the results of `verify` and `doctor`, and the machine that a measurement ran on."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

from czsl_cli.output import print_table
from czsl_cli.output.phrases import format_parity

if TYPE_CHECKING:
    from czsl_benchmarks.system.doctor import DoctorReport
    from czsl_benchmarks.system.machine import Machine
    from czsl_export.verify import Verification


def print_verification(result: Verification) -> None:
    """Print each check of a bundle, its parity if that was measured, and the verdict."""
    rows = [
        (check.name, _verdict(check.passed) if check.conclusive else "unclear", check.detail) for check in result.checks
    ]
    print_table(("Check", "Result", "Detail"), rows)
    if result.parity:
        print(f"Parity: {format_parity(asdict(result.parity))}")
    where = f" on {result.backend}" if result.backend else ""
    undecided = [check.name for check in result.checks if not check.conclusive]
    if result.passed and undecided:
        print(f"No check failed{where}, but the {' and the '.join(undecided)} check is inconclusive.")
        print("More photos in --data would settle it: four times as many about halve an interval.")
    else:
        print(f"The bundle {_verdict(result.passed)}{where}.")


def print_doctor_report(result: DoctorReport) -> None:
    """Print the machine, and whether each backend and training work on it."""
    print_machine(result.machine)
    findings = (*result.backends, result.training)
    rows = [(finding.name, "yes" if finding.works else "no", finding.detail) for finding in findings]
    print_table(("Component", "Works", "Detail"), rows)

    timings = [
        (
            f"{benchmark.backend}, {benchmark.precision}",
            f"{benchmark.batches[0].latency.median:.2f}",
            f"{bare.latency.median:.2f}" if (bare := finding.bare_encoder) else "",
            f"{benchmark.frame_1080p_to_top5.median:.2f}",
            f"{benchmark.batches[-1].images_per_second:.1f}",
            str(bare.fused_attention) if bare else "",
        )
        for finding in result.backends
        if (benchmark := finding.benchmark)
    ]
    if timings:
        header = ("Backend", "Median ms", "Bare encoder", "From a 1080p frame", "Images/s, batched", "Fused attention")
        print_table(header, timings)


def print_machine(machine: Machine) -> None:
    """Print a machine's hardware and library versions."""
    print(f"{machine.cpu}, {machine.cores} cores, {machine.system}")
    if machine.gpu:
        print(f"{machine.gpu.name}, compute capability {machine.gpu.compute_capability}, CUDA {machine.gpu.driver}")
    if machine.jetson:
        print(f"{machine.jetson.model}, power mode {machine.jetson.power_mode or 'unknown'}")
    print(", ".join(f"{name} {version}" for name, version in machine.versions.items()))


def _verdict(passed: bool) -> str:
    return "passed" if passed else "FAILED"
