"""Prints the results of `demo`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from czsl_cli.output import print_table
from czsl_core.formatting import percent

if TYPE_CHECKING:
    from czsl_cli.demo import Demo, DemoBundle, Example


def print_demo(demo: Demo) -> None:
    """Print the example predictions, the accuracy, each bundle's parity and latency, and a command to try next."""
    print("\nPairs that are unseen in training:")
    print_table(("Picture", "Label", "Predicted"), map(_example_row, demo.examples))
    print(
        f"\nTest accuracy: {percent(demo.unseen_accuracy)}% on unseen pairs and {percent(demo.seen_accuracy)}% "
        f"on seen ones. Chance is {percent(demo.chance)}%.\n"
    )
    header = ("Bundle", "Backend", "Top-1 agreement (%)", "AUC", "Run's AUC", "Latency (ms)")
    print_table(header, map(_bundle_row, demo.variants))
    print(f"\nNext: czsl-export predict {demo.variants[0].bundle} {demo.examples[0].image}")


def _example_row(example: Example) -> list[str]:
    return [example.image.name, example.truth, f"{example.prediction.state} {example.prediction.object}"]


def _bundle_row(variant: DemoBundle) -> list[str]:
    parity = variant.parity
    return [
        variant.precision,
        parity.backend,
        percent(parity.top1_agreement),
        percent(parity.bundle_auc, 2),
        percent(parity.run_auc, 2),
        f"{variant.median_ms:.1f}",
    ]
