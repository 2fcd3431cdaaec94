import dataclasses

import numpy as np
import pytest

from czsl_core import CzslError
from czsl_runtime.calibration import HeldOut
from czsl_runtime.calibration.feasibility import feasibility, keep_feasible
from tests.support.scorers import FUSIONS, random_scorer


def test_feasibility_follows_its_definition():
    random = np.random.default_rng(0)
    states = random.uniform(-1, 1, (3, 3))
    objects = random.uniform(-1, 1, (4, 4))
    seen = [(0, 0), (0, 1), (1, 1), (1, 2), (2, 0)]
    table = feasibility(np.array(seen), states, objects)
    for s, o in np.ndindex(3, 4):
        closest_object = max(objects[o, other] for state, other in seen if state == s)
        closest_state = max((states[s, other] for other, obj in seen if obj == o), default=-1)
        expected = np.inf if (s, o) in seen else (closest_object + closest_state) / 2
        assert table[s, o] == expected


def test_the_threshold_drops_distractors_and_keeps_what_validation_shows(monkeypatch):
    scorer = random_scorer(FUSIONS["pairs"], width=20)
    scorer = dataclasses.replace(scorer, matrices={"pairs": np.eye(20, dtype=np.float32)})
    table = np.where(scorer.seen, np.inf, np.arange(20)).reshape(4, 5)
    queries = np.eye(20, dtype=np.float32)[[0, 2, 11, 19], None]
    queries[:, 0, [1, 3, 5]] = 2  # the three least feasible pairs win everywhere
    monkeypatch.setattr("czsl_runtime.calibration.feasibility.feasibility", lambda *_: table)
    similarities = (None, None)
    held_out = HeldOut.of(queries, scorer.pairs[[0, 2, 11, 19]])
    assert keep_feasible(scorer, similarities, held_out, scorer.pairs[[3]]).dropped() == [("s0", "o1"), ("s1", "o0")]
    kept = keep_feasible(scorer, similarities, held_out, scorer.pairs[:0])
    assert kept.dropped() == [("s0", "o1"), ("s0", "o3"), ("s1", "o0")]
    assert kept.seen.sum() == scorer.seen.sum()
    # A photo of a dropped pair counts as wrong.
    assert kept.sweep(queries, scorer.pairs[[0, 2, 11, 1]]).metrics().best_unseen == 0.5
    with pytest.raises(CzslError, match="both seen and unseen"):
        keep_feasible(scorer, similarities, HeldOut.of(queries[:2], scorer.pairs[[0, 2]]), scorer.pairs[:0])
