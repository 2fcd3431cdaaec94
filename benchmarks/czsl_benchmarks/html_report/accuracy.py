"""The report's sections on what the model gets right and wrong."""

from collections import Counter
from dataclasses import asdict
from xml.etree.ElementTree import Element

import numpy as np

from czsl_benchmarks.accuracy.evaluate import Evaluation
from czsl_benchmarks.accuracy.per_class import Predictions
from czsl_benchmarks.html_report.charts import BLUE, GREY, ORANGE, Cell, Point, Series, grid, plot
from czsl_benchmarks.html_report.markup import beside, note, section, table, tag
from czsl_core.formatting import percent
from czsl_core.metrics import Curve
from czsl_core.metrics.calibration import reliability
from czsl_runtime.scoring.scorer import protocol_scorer

_MOST_IN_GRID, _MOST_CONFUSIONS, _LEAST_IN_BIN = 40, 15, 5
_KINDS = ("State", "Object")


def headline(result: Evaluation) -> Element:
    figures = {
        "seen pairs right": result.deployed.seen,
        "unseen pairs right": result.deployed.unseen,
        "harmonic mean": result.deployed.hm,
        "states right": sum(score.right for score in result.per_state) / result.photos,
        "objects right": sum(score.right for score in result.per_object) / result.photos,
        "closed-world AUC": result.metrics.auc,
    }
    return tag("div", *(tag("div", tag("b", percent(x)), name) for name, x in figures.items()), class_="figures")


def seen_unseen(deployed: Predictions, result: Evaluation) -> Element:
    title, point, photos = "Seen and unseen", result.deployed, deployed.photos
    if point.seen is None or point.unseen is None:
        return section(title, note(f"There is no curve, because {result.metrics.reason}."))
    closed = protocol_scorer(deployed.scorer, "closed", photos.pairs)
    sweeps = {f"The model's own {result.deployed_candidates} pairs": deployed.sweep}
    if closed is not deployed.scorer:
        queries = deployed.outputs.require_queries()
        sweeps[f"Closed world of {len(closed.pairs)} pairs"] = closed.sweep(queries, photos.labels)
    series = [Series(name, c, _points(s.curve())) for (name, s), c in zip(sweeps.items(), (BLUE, GREY), strict=False)]
    series.append(Series(f"As deployed, at bias {point.bias:.2f}", ORANGE, [(point.unseen, point.seen)], dotted=True))
    rows = [(name, sweep.metrics()) for name, sweep in sweeps.items()]
    return section(
        title,
        note("A bias on the unseen pairs trades one accuracy for the other. The deployed one was set on validation."),
        beside(
            plot("Accuracy on unseen pairs", "Accuracy on seen pairs", series),
            table(
                ("Candidates", "AUC", "Best HM", "Best seen", "Best unseen"),
                [(name, *map(percent, (m.auc, m.best_hm, m.best_seen, m.best_unseen))) for name, m in rows],
            ),
        ),
    )


def confidence(deployed: Predictions, result: Evaluation) -> Element:
    if deployed.confidences is None or result.calibration_errors is None:
        return section("Confidence", note("This model has no calibrated confidence, for lack of validation photos."))
    bins = reliability(deployed.confidences[:, 0], deployed.right)
    points = [(part.confidence, part.accuracy) for part in bins if part.photos >= _LEAST_IN_BIN]
    top = Series(f"The top pair, by tenths that hold {_LEAST_IN_BIN} photos or more", BLUE, points, dotted=True)
    series = [Series("Perfect", GREY, [(0, 0), (1, 1)]), top]
    errors = ", ".join(f"{kind} {percent(error)}" for kind, error in asdict(result.calibration_errors).items())
    rows = [(f"{row.min_confidence:g}", percent(row.unsure), percent(row.accuracy)) for row in result.abstention]
    return section(
        "Confidence",
        note(f"The mean gap between confidence and accuracy, in points: {errors}."),
        beside(
            plot("Confidence", "Accuracy", series), table(("Min confidence", "Unsure", "Accuracy on the rest"), rows)
        ),
    )


def per_pair(deployed: Predictions, result: Evaluation) -> Element:
    scorer, labels = deployed.scorer, [(s, o) for s, o in deployed.photos.labels.tolist()]
    photos, seen = Counter(labels), {(s, o) for s, o in scorer.pairs[scorer.seen].tolist()}
    right = Counter(pair for pair, is_right in zip(labels, deployed.right, strict=True) if is_right)
    cells, rows = {}, []
    for pair in sorted(photos, key=lambda pair: (right[pair] / photos[pair], -photos[pair], pair)):
        share, names = right[pair] / photos[pair], scorer.vocabulary.name(pair)
        hint = f"{' '.join(names)}: {right[pair]} of {photos[pair]}"
        cells[pair] = Cell(percent(share, 0), share, hint, marked=pair not in seen)
        rows.append((*names, "seen" if pair in seen else "unseen", photos[pair], right[pair], percent(share)))
    states, objects = ({i: deployed.names(kind)[i] for i in sorted({p[kind] for p in photos})} for kind in (0, 1))
    listing = table(("State", "Object", "In training", "Photos", "Right", "Accuracy"), rows, names=3)
    fits = max(len(states), len(objects)) <= _MOST_IN_GRID
    by_name = (
        table(
            (kind, "Photos", "Named", "Precision", "Recall"),
            [
                (s.name, s.photos, s.named, percent(s.precision), percent(s.recall))
                for s in scores
                if s.photos + s.named
            ],
        )
        for kind, scores in zip(_KINDS, (result.per_state, result.per_object), strict=True)
    )
    return section(
        "Accuracy per pair",
        note("A frame marks a pair that training never saw. Point at a cell for its counts.") if fits else None,
        grid(states, objects, cells) if fits else None,
        tag("details", tag("summary", f"All {len(rows)} pairs, worst first"), listing),
        tag("details", tag("summary", "Precision and recall of each state and object"), beside(*by_name)),
    )


def confusions(deployed: Predictions) -> Element:
    if deployed.right.all():
        return section("Confusions", note("Every photo was named rightly."))
    name, wrong = deployed.scorer.vocabulary.name, ~deployed.right
    mistakes = Counter(zip(*(map(name, x[wrong]) for x in (deployed.photos.labels, deployed.top)), strict=True))
    rows = [(" ".join(truth), " ".join(named), n) for (truth, named), n in mistakes.most_common(_MOST_CONFUSIONS)]
    return section(
        "Confusions",
        note("Numbers of photos. In a grid, a row is the label and a column is what was named."),
        beside(
            tag("div", tag("h3", "Pairs"), table(("Label", "Named", "Photos"), rows, names=2)),
            *(tag("div", tag("h3", f"{title}s"), _confusion(deployed, kind)) for kind, title in enumerate(_KINDS)),
        ),
    )


def _confusion(deployed: Predictions, kind: int) -> Element:
    names, truth = deployed.names(kind), deployed.photos.labels[:, kind].tolist()
    counts, totals = Counter(zip(truth, deployed.top[:, kind].tolist(), strict=True)), Counter(truth)
    met = {i: names[i] for i in sorted({i for pair in counts for i in pair})}
    if len(met) > _MOST_IN_GRID:
        rows = [(names[a], names[b], count) for (a, b), count in counts.most_common() if a != b]
        return table(("Label", "Named", "Photos"), rows[:_MOST_CONFUSIONS], names=2)
    cells = {(a, b): Cell(str(n), n / totals[a], f"{names[a]}, named {names[b]}") for (a, b), n in counts.items()}
    return grid(met, met, cells)


def _points(curve: Curve) -> list[Point]:
    edges = np.unique(np.concatenate([curve.seen, curve.unseen]))
    edges = edges[np.isfinite(edges)]
    seen, unseen = curve.accuracies(np.append(np.nextafter(edges, -np.inf), edges.max(initial=0) + 1))
    return list(zip(unseen.tolist(), seen.tolist(), strict=True))
