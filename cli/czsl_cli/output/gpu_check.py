"""The result of `gpu-check` as a table."""

from czsl_benchmarks.speed.gpu_check import GpuCheck
from czsl_cli.output import print_table
from czsl_cli.output.tables import print_machine
from czsl_core.formatting import percent

_SPEED_UP_GOAL, _OVERHEAD_GOAL = 3.0, 1.05


def print_gpu_check(result: GpuCheck) -> None:
    print_machine(result.machine)
    rows = [(name, f"{latency.median:.2f}", "", "", "") for name, latency in result.baselines.items()]
    for v in result.variants:
        speed_up, overhead, parity = v.speed_up_over_eager, v.compute_over_plain_engine, v.verification.parity
        rows.append(
            (
                f"{v.backend} {v.precision}",
                f"{v.benchmark.batches[0].latency.median:.2f}",
                percent(parity.top1_agreement if parity else None),
                f"{speed_up:.2f}, {'met' if speed_up >= _SPEED_UP_GOAL else 'missed'}" if speed_up else "",
                f"{overhead:.2f}, {'met' if overhead <= _OVERHEAD_GOAL else 'missed'}" if overhead else "",
            )
        )
    goals = (f"Times eager (goal {_SPEED_UP_GOAL:g})", f"Over the plain engine (goal {_OVERHEAD_GOAL:g})")
    print_table((f"{result.architecture}, batch 1", "Median ms", "Top-1 as the run (%)", *goals), rows)
    for heading, problems in (("Not available", result.unavailable), ("FAILED", result.errors)):
        for label, problem in problems.items():
            print(f"{heading}: {label}. {problem}")
