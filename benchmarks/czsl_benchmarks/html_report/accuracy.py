"""The report's sections on accuracy: the seen-unseen curve, accuracy per pair, confusions and confidence."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from xml.etree.ElementTree import Element

import numpy as np

from czsl_benchmarks.accuracy.deployed import PairScore
from czsl_benchmarks.accuracy.evaluate import Evaluation
from czsl_benchmarks.accuracy.outcomes import outcome_table
from czsl_benchmarks.accuracy.per_class import OBJECT, STATE, ClassScore, Predictions
from czsl_benchmarks.html_report.charts import BLUE, GREY, ORANGE, Cell, Point, Series, grid, plot
from czsl_benchmarks.html_report.markup import beside, note, section, table, tag
from czsl_core.formatting import percent
from czsl_core.metrics import Curve
from czsl_core.metrics.reliability import reliability
from czsl_runtime.scoring.scorer import protocol_scorer

_MAX_GRID_SIDE = 40
_MAX_CONFUSIONS = 15
_MIN_PHOTOS_PER_BIN = 5
_CONFUSION_HEADER = ("Label", "Predicted", "Photos")


def outcomes(evaluation: Evaluation) -> list[Element]:
    """Build the top of the page: what becomes of 1,000 items, and the verdict beside any last model."""
    against = evaluation.against
    photos = (against or evaluation.outcomes).photos
    parts = [tag("div", table(*outcome_table(evaluation.outcomes, against)), class_="outcomes")]
    if against:
        fallen = [
            f"the recall of {each.name} is {percent(each.recall)}%, and was {percent(each.old_recall)}%"
            for each in against.classes
            if each.is_worse
        ]
        verdict = "is worse than the last" if against.is_worse else "is not measurably worse than the last"
        changes = f"{against.better} photos got better and {len(against.worse)} worse"
        parts.append(tag("p", tag("strong", f"This model {verdict}: "), "; ".join([changes, *fallen]) + "."))
    text = f"From {photos} photos, and for their mix of items. A higher --min-confidence trades mistakes for checks."
    return [*parts, note(text)]


def headline(evaluation: Evaluation) -> list[Element]:
    """Build a row of tiles with the accuracy as deployed, and a paragraph for each caveat."""
    tiles = []
    for name, (low, high) in evaluation.deployed_intervals.items():
        title = "accuracy" if name == "accuracy" else f"{name} accuracy"
        value = tag("b", percent(getattr(evaluation.deployed, name)))
        tiles.append(tag("div", value, f"{title}, 95% interval {percent(low, 0)} to {percent(high, 0)}"))
    for kind, scores in (("state", evaluation.per_state), ("object", evaluation.per_object)):
        accuracy = sum(score.right for score in scores) / evaluation.photos
        tiles.append(tag("div", tag("b", percent(accuracy)), f"{kind} accuracy"))
    return [tag("div", *tiles, class_="figures"), *(tag("p", caveat) for caveat in evaluation.caveats)]


def seen_unseen(predictions: Predictions, evaluation: Evaluation) -> Element:
    """Build the section that plots seen against unseen accuracy as the unseen bias varies.

    `evaluation` is of the closed world, whose curve is drawn beside that of the model's own pairs.
    """
    title = "Seen and unseen"
    point = evaluation.deployed
    if point.seen is None or point.unseen is None:
        reason = evaluation.metrics.reason or "the model has no unseen pairs"
        remark = " Any AUC on this page is from the pairs that the folds held out." if evaluation.out_of_fold else ""
        return section(title, note(f"There is no curve, because {reason}.{remark}"))

    sweeps = [(f"The model's own {evaluation.deployed_candidates} pairs", BLUE, predictions.sweep)]
    closed_scorer = protocol_scorer(predictions.scorer, "closed", predictions.photos.pairs)
    if closed_scorer is not predictions.scorer:
        closed_sweep = predictions.held_out.sweep(closed_scorer)
        sweeps.append((f"Closed world of {len(closed_scorer.pairs)} pairs", GREY, closed_sweep))

    series = []
    rows = []
    for name, colour, sweep in sweeps:
        series.append(Series(name, colour, _curve_points(sweep.curve())))
        metrics = sweep.metrics()
        values = (metrics.auc, metrics.best_hm, metrics.best_seen, metrics.best_unseen)
        rows.append((name, *map(percent, values)))
    series.append(Series(f"As deployed, at bias {point.bias:.2f}", ORANGE, [(point.unseen, point.seen)], dotted=True))
    return section(
        title,
        note("A bias on the unseen pairs trades one accuracy for the other. The papers' metrics cover every bias."),
        beside(
            plot("Accuracy on unseen pairs", "Accuracy on seen pairs", series),
            table(("Candidate pairs", "AUC", "Best HM", "Best seen", "Best unseen"), rows),
        ),
    )


def confidence(predictions: Predictions, evaluation: Evaluation) -> Element:
    """Build the section on calibration: a reliability diagram, and the effect of each confidence threshold."""
    title = "Confidence"
    if predictions.confidences is None or evaluation.calibration_errors is None:
        return section(title, note("This model has no calibrated confidence, because it had no validation photos."))

    bins = reliability(predictions.confidences[:, 0], predictions.correct)
    points = [(one.confidence, one.accuracy) for one in bins if one.photos >= _MIN_PHOTOS_PER_BIN]
    series = [
        Series("Perfect calibration", GREY, [(0, 0), (1, 1)]),
        Series(f"Top-1 pair, in bins of {_MIN_PHOTOS_PER_BIN} photos or more", BLUE, points, dotted=True),
    ]
    errors = ", ".join(f"{kind} {percent(error)}" for kind, error in asdict(evaluation.calibration_errors).items())
    rows = [(f"{row.min_confidence:g}", percent(row.unsure), percent(row.accuracy)) for row in evaluation.abstention]
    return section(
        title,
        note(f"Expected calibration error (the mean gap between confidence and accuracy), in points: {errors}."),
        beside(
            plot("Confidence", "Accuracy", series),
            table(("Min confidence", "Unsure", f"Accuracy on the rest, by {predictions.decide}"), rows),
        ),
    )


def per_pair(predictions: Predictions, evaluation: Evaluation) -> Element:
    """Build the section on the accuracy of each pair that has photos, and on each class's precision and recall."""
    vocabulary = predictions.scorer.vocabulary
    cells = {}
    for score in evaluation.per_pair:  # the seen come last, and replace a pair's score as unseen in the folds
        pair = (vocabulary.find("state", score.state), vocabulary.find("object", score.object))
        tooltip = f"{score.state} {score.object}: {score.right} of {score.photos}"
        cells[pair] = Cell(percent(score.accuracy, 0), score.accuracy, tooltip, marked=not score.seen)

    parts = []
    unseen = [score for score in evaluation.per_pair if not score.seen]
    if unseen:
        parts.append(tag("div", tag("h3", "Unseen pairs, worst first"), _pair_table(unseen)))
    states = _names_by_index(predictions, STATE, (state for state, _ in cells))
    objects = _names_by_index(predictions, OBJECT, (obj for _, obj in cells))
    if max(len(states), len(objects)) <= _MAX_GRID_SIDE:
        legend = note("An outline marks a pair that is unseen in training. Hover over a cell for its counts.")
        parts.append(tag("div", tag("h3", "All pairs"), legend, grid(states, objects, cells)))
    seen = [score for score in evaluation.per_pair if score.seen]
    class_tables = beside(_class_table("State", evaluation.per_state), _class_table("Object", evaluation.per_object))
    return section(
        "Accuracy per pair",
        beside(*parts),
        tag("details", tag("summary", f"The {len(seen)} seen pairs, worst first"), _pair_table(seen)),
        tag("details", tag("summary", "Precision and recall of each state and object"), class_tables),
    )


def confusions(predictions: Predictions) -> Element:
    """Build the section with the most frequent confusions of pairs, and the matrices of states and of objects."""
    title = "Confusions"
    if predictions.correct.all():
        return section(title, note("Every prediction is correct."))

    vocabulary = predictions.scorer.vocabulary
    wrong = ~predictions.correct
    labels = map(vocabulary.name, predictions.photos.labels[wrong])
    predicted = map(vocabulary.name, predictions.top_pairs[wrong])
    most_frequent = Counter(zip(labels, predicted, strict=True)).most_common(_MAX_CONFUSIONS)
    rows = [(" ".join(label), " ".join(prediction), count) for (label, prediction), count in most_frequent]
    return section(
        title,
        note("Numbers of photos. In a confusion matrix, the row is the label and the column is the prediction."),
        beside(
            tag("div", tag("h3", "Pairs"), table(_CONFUSION_HEADER, rows, names=2)),
            tag("div", tag("h3", "States"), _confusion_matrix(predictions, STATE)),
            tag("div", tag("h3", "Objects"), _confusion_matrix(predictions, OBJECT)),
        ),
    )


def _pair_table(scores: Sequence[PairScore]) -> Element:
    rows = [(score.state, score.object, score.photos, score.right, percent(score.accuracy)) for score in scores]
    return table(("State", "Object", "Photos", "Correct", "Accuracy"), rows, names=2)


def _class_table(title: str, scores: Sequence[ClassScore]) -> Element:
    rows = [
        (score.name, score.photos, score.named, percent(score.precision), percent(score.recall))
        for score in scores
        if score.photos or score.named
    ]
    return table((title, "Photos", "Predicted", "Precision", "Recall"), rows)


def _confusion_matrix(predictions: Predictions, kind: int) -> Element:
    """Draw the matrix of the states or the objects, or list its largest errors if it would not fit."""
    labels = predictions.photos.labels[:, kind].tolist()
    predicted = predictions.top_pairs[:, kind].tolist()
    counts = Counter(zip(labels, predicted, strict=True))
    names = _names_by_index(predictions, kind, labels + predicted)
    if len(names) > _MAX_GRID_SIDE:
        rows = []
        for (label, prediction), count in counts.most_common():
            if label != prediction:
                rows.append((names[label], names[prediction], count))
        return table(_CONFUSION_HEADER, rows[:_MAX_CONFUSIONS], names=2)

    photos_per_label = Counter(labels)
    cells = {}
    for (label, prediction), count in counts.items():
        tooltip = f"{names[label]}, predicted as {names[prediction]}"
        cells[label, prediction] = Cell(str(count), count / photos_per_label[label], tooltip)
    return grid(names, names, cells)


def _names_by_index(predictions: Predictions, kind: int, indices: Iterable[int]) -> dict[int, str]:
    """Name the states or objects that occur in `indices`, in the vocabulary's order."""
    names = predictions.class_names(kind)
    return {index: names[index] for index in sorted(set(indices))}


def _curve_points(curve: Curve) -> list[Point]:
    """Sample (unseen accuracy, seen accuracy) just below each bias at which a photo flips, and above the last."""
    thresholds = np.unique(np.concatenate([curve.seen, curve.unseen]))
    thresholds = thresholds[np.isfinite(thresholds)]
    biases = np.append(np.nextafter(thresholds, -np.inf), thresholds.max(initial=0) + 1)
    seen, unseen = curve.accuracies(biases)
    return list(zip(unseen.tolist(), seen.tolist(), strict=True))
