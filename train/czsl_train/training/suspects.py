"""Lists the training photos whose labels look wrong: a model that never saw them predicts another pair."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from czsl_core.formatting import escape_formula, printable
from czsl_runtime.calibration import HeldOut
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Scorer


class Suspect(NamedTuple):
    """One row of the list. `confidence` is in the predicted pair, and `label_confidence` in the photo's label."""

    image: str
    state: str
    object: str
    predicted_state: str
    predicted_object: str
    confidence: float
    label_confidence: float


def find_suspects(scorer: Scorer, held_out: HeldOut, paths: Sequence[Path]) -> list[Suspect]:
    """Find the photos whose out-of-fold prediction is not their label, from the least believable label up.

    `scorer` is the final model's, calibrated, and `held_out` has the out-of-fold rows of its training photos `paths`.
    """
    rows = held_out.as_deployed(scorer)
    scores, columns = rows.rank(scorer, GRAPH_TOP_K)
    confidences = scorer.confidences(scores, rows.queries)
    is_label = (scorer.pairs[columns] == rows.labels[:, None]).all(axis=2)
    label_confidences = (confidences * is_label).sum(axis=1)

    # From the folder that holds all photos, so that a run that is shared tells nothing of this machine.
    root = Path(os.path.commonpath([path.parent for path in paths]))
    suspects = []
    for row in np.flatnonzero(~is_label[:, 0]):
        label = scorer.vocabulary.name(rows.labels[row])
        predicted = scorer.vocabulary.name(scorer.pairs[columns[row, 0]])
        image = paths[rows.photos[row]].relative_to(root).as_posix()
        suspects.append(Suspect(image, *label, *predicted, float(confidences[row, 0]), float(label_confidences[row])))
    return sorted(suspects, key=lambda suspect: (suspect.label_confidence, -suspect.confidence))


def suspects_csv(suspects: Sequence[Suspect]) -> str:
    """Format the list as the text of a CSV file for a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Suspect._fields)
    for suspect in suspects:
        writer.writerow(escape_formula(printable(cell)) if isinstance(cell, str) else f"{cell:.6f}" for cell in suspect)
    return text.getvalue()
