"""Prints the results of `evaluate` and `reproduce`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from czsl_cli.output import print_table
from czsl_cli.output.phrases import format_calibration_errors, format_pairs
from czsl_core.formatting import percent, printable

if TYPE_CHECKING:
    from czsl_benchmarks.accuracy.against import Comparison
    from czsl_benchmarks.accuracy.deployed import PairScore
    from czsl_benchmarks.accuracy.evaluate import Evaluation
    from czsl_benchmarks.accuracy.per_class import ClassScore
    from czsl_benchmarks.accuracy.reproduction_table import Reproduction, SeedSummary

_DEPLOYED_TITLES = {"accuracy": "All photos", "seen": "Seen pairs", "unseen": "Unseen pairs"}
_WORST_SEEN_PAIRS = 5
_WORLD_TITLES = {"closed": "Closed world", "open": "Open world", "feasible": "Open, feasible pairs"}


def print_evaluation(result: Evaluation) -> None:
    """Print the accuracy as deployed, its details, the protocol's metrics, and any comparison with an old model."""
    if result.outcomes.decide == "pair":
        _print_deployed(result)
        print()
        _print_outcomes(result)
    else:
        _print_outcomes(result)
        print("\nThe rest is about whole pairs, but for the table of thresholds and any comparison.")
        _print_deployed(result)
    unseen = [score for score in result.per_pair if not score.seen]
    _print_pair_scores("Pair, when held out" if result.out_of_fold else "Unseen pair", unseen)
    seen_with_errors = [score for score in result.per_pair if score.seen and score.accuracy < 1]
    _print_pair_scores("Worst seen pairs", seen_with_errors[:_WORST_SEEN_PAIRS])
    _print_class_scores("State", result.per_state)
    _print_class_scores("Object", result.per_object)
    if result.calibration_errors:
        print(f"\nConfidence: {format_calibration_errors(asdict(result.calibration_errors))}")
        _print_abstention(result)
    if result.metrics.reason:
        print(f"\nThe papers' AUC and HM are undefined, because {result.metrics.reason}.")
    else:
        _print_protocol(result)
    if result.against:
        _print_comparison(result.against)


def _print_outcomes(result: Evaluation) -> None:
    from czsl_benchmarks.accuracy.outcomes import outcome_table

    print_table(*outcome_table(result.outcomes, result.against))
    if result.stress:
        rows = []
        for each in result.stress:
            shares = (each.outcomes.right, each.outcomes.wrong, each.outcomes.unsure)
            rows.append((each.condition, *(f"{1000 * share:.0f}" for share in shares), percent(each.accuracy)))
        print()
        print_table(("Per 1,000 items", "Right", "Wrong", "Manual check", "Accuracy, unsure or not"), rows)


def _print_protocol(result: Evaluation) -> None:
    metrics = result.metrics
    print(f"\nBy the papers' protocol, over every bias, in the {result.world} world of {result.candidates} pairs:")
    _print_top_k(result)
    print(f"At bias 0: state {percent(metrics.state_accuracy)}, object {percent(metrics.object_accuracy)}")
    if result.out_of_fold:
        print("The protocol counts a photo twice: as seen, and as unseen in the fold that held out its whole pair.")


def print_reproduction(result: Reproduction) -> None:
    """Print a table of methods and ablations for each world."""
    for world in result.rows[0].figures:
        has_published = result.benchmark is not None and world != "feasible"
        header = [_WORLD_TITLES[world], "Seeds", "Best seen", "Best unseen", "Best HM", "AUC", ""]
        if has_published:
            header += ["Published: seen", "unseen", "HM", "AUC"]
        rows = []
        for row in result.rows:
            summaries = row.figures[world].values()
            noise_mark = "~" if row.within_noise[world] else ""
            cells = [row.name, row.seeds, *map(_format_over_seeds, summaries), noise_mark]
            if has_published:
                cells += [percent(summary.published) for summary in summaries]
            rows.append(cells)
        print_table(header, rows)
        print()
    print("Test split: mean ± standard deviation over seeds.")
    print(f"~ marks an AUC within the noise of {result.rows[0].name}'s or, for an ablation, of its method's.")
    if result.benchmark:
        print(f"The published figures are with CLIP ViT-L/14, as in --preset {result.benchmark}.")
    if result.preset:
        _print_preset_changes(result)


def _print_preset_changes(result: Reproduction) -> None:
    names_by_change: dict[str, list[str]] = {}
    for row in result.rows:
        for setting, value in row.changes.items():
            names_by_change.setdefault(f"{setting} = {value}", []).append(row.name)
    print(f"Changed from the preset {result.preset}:" + ("" if names_by_change else " nothing."))
    for change, names in names_by_change.items():
        where = "" if len(names) == len(result.rows) else f", for {', '.join(names)}"
        print(printable(f"  {change}{where}"))


def _print_deployed(result: Evaluation) -> None:
    kind = "out-of-fold" if result.out_of_fold else result.split
    setting = f"over {result.deployed_candidates} pairs at bias {result.deployed.bias:.3f}"
    print(f"As deployed, {setting}: {result.photos} {kind} photos, on {result.backend}")
    rows = [
        (_DEPLOYED_TITLES[name], percent(getattr(result.deployed, name)), f"{percent(low)} to {percent(high)}")
        for name, (low, high) in result.deployed_intervals.items()
    ]
    print_table(("", "Accuracy", "95% interval"), rows)
    for caveat in result.caveats:
        print(caveat)
    if result.dropped:
        print(printable(f"Never predicted, {format_pairs(result.dropped)}"))


def _print_pair_scores(title: str, scores: Sequence[PairScore]) -> None:
    rows = [(f"{score.state} {score.object}", score.photos, score.right, percent(score.accuracy)) for score in scores]
    if rows:
        print()
        print_table((title, "Photos", "Correct", "Accuracy"), rows)


def _print_comparison(comparison: Comparison) -> None:
    kind = "accuracy" if comparison.outcomes.decide == "pair" else f"{comparison.outcomes.decide} accuracy"
    accuracies = f"{kind} {percent(comparison.accuracy)}, and the old model's {percent(comparison.old_accuracy)}"
    print(f"\nAgainst the old model, on {comparison.photos} photos: {accuracies}")
    if comparison.lacking_photos:
        print(f"{comparison.lacking_photos} more have labels that it lacks, {format_pairs(comparison.lacking_pairs)}")
    if comparison.worse:
        rows = [
            (each.image, " ".join(each.label), " ".join(each.predicted or ["lacks it"])) for each in comparison.worse
        ]
        print_table(("Got worse", "Label", "Predicted"), rows)
    if fallen := [each for each in comparison.classes if each.is_worse]:
        recalls = [(each.name, *map(percent, (each.recall, each.old_recall, each.required))) for each in fallen]
        print_table(("Recall too low", "New", "Old", "Required"), recalls)

    verdict = "is no worse"
    if comparison.is_worse:
        verdict = "is worse" if fallen else f"is worse, by more than chance explains (p = {comparison.p_value:.2g})"
    elif len(comparison.worse) > comparison.better:
        verdict = f"is behind, by no more than chance explains (p = {comparison.p_value:.2g})"
    print(f"{comparison.better} got better and {len(comparison.worse)} worse. The new model {verdict}.")
    if not comparison.is_worse:
        rarest = max(comparison.classes, key=lambda each: each.possible_loss)
        print(
            f"These photos cannot rule out a loss of {percent(comparison.possible_loss)} points of accuracy, "
            f"or of {percent(rarest.possible_loss)} in the recall of '{rarest.name}'."
        )


def _print_top_k(result: Evaluation) -> None:
    rows = []
    for k, metrics in enumerate((result.metrics, result.top2, result.top3), start=1):
        values = (metrics.auc, metrics.exact_auc, metrics.best_hm, metrics.best_seen, metrics.best_unseen)
        cells = [percent(value) for value in values]
        # Beyond the top 1, the published grid of biases can miss most of the curve, so only the exact area is shown.
        rows.append((f"Top {k}", *(cells if k == 1 else ["", cells[1]])))
        if k == 1 and result.intervals:
            intervals = [f"{percent(low)} to {percent(high)}" for low, high in result.intervals.values()]
            rows.append(("  95% interval", *intervals))
    print_table(("", "AUC", "Exact AUC", "Best HM", "Best seen", "Best unseen"), rows)


def _print_class_scores(title: str, scores: Sequence[ClassScore]) -> None:
    rows = [
        (score.name, score.photos, score.named, score.right, percent(score.precision), percent(score.recall))
        for score in scores
        if score.photos or score.named
    ]
    print()
    print_table((title, "Photos", "Predicted", "Correct", "Precision", "Recall"), rows)


def _print_abstention(result: Evaluation) -> None:
    header = ["Min confidence", "Unsure", "Accuracy on the rest"]
    if result.irrelevant_photos:
        header.append(f"Unsure of {result.irrelevant_photos} irrelevant")
    rows = []
    for row in result.abstention:
        cells = [f"{row.min_confidence:g}", percent(row.unsure), percent(row.accuracy)]
        if result.irrelevant_photos:
            cells.append(percent(row.irrelevant_unsure))
        rows.append(cells)
    print_table(header, rows)


def _format_over_seeds(summary: SeedSummary) -> str:
    if summary.deviation is None:
        return percent(summary.mean)
    return f"{percent(summary.mean)} ± {percent(summary.deviation)}"
