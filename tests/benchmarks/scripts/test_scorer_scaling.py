import numpy as np
import pytest

from benchmarks.scripts import scorer_scaling
from czsl_core import CzslError
from czsl_core.vocabulary import Vocabulary
from czsl_export.inference.extend_vocabulary import load_with_vocabulary
from czsl_train import train
from czsl_train.model import Model
from czsl_train.run import Run


def extended_vocabulary(run):
    return Vocabulary((*run.record.vocabulary.states, "wet"), (*run.record.vocabulary.objects, "moon"))


def test_new_words_leave_the_trained_pairs_as_they_were(runs):
    run = Run.open(runs("clip"))
    model = load_with_vocabulary(run, extended_vocabulary(run))
    pairs = run.record.vocabulary.all_pairs()
    before = Model.load(run).build_scorer(pairs).matrices["pairs"]
    after = model.build_scorer(pairs).matrices["pairs"]
    assert np.array_equal(after, before)
    open_world = model.build_scorer(model.candidates("open")).matrices["pairs"]
    assert len(np.unique(open_world, axis=0)) == 49


def test_a_probe_takes_no_new_words(config, shapes, tmp_path):
    train(shapes, tmp_path / "run", config.updated({"method": "probe", "epochs": 1}))
    run = Run.open(tmp_path / "run")
    with pytest.raises(CzslError, match="reads no words"):
        load_with_vocabulary(run, extended_vocabulary(run))


def test_the_measurements_run_at_a_small_size(runs, shapes, tmp_path):
    (tmp_path / "words.txt").write_text("".join(f"{a}{b}ing 0.1\n" for a in "bcdfghk" for b in "aeiou"))
    agreed = scorer_scaling.agreement(runs("clip"), shapes, tmp_path / "words.txt", (20, 20))
    assert agreed["pairs"] == 400
    assert agreed["shortlist_length"] == 256
    assert min(agreed[form] for form in ("fp16", "int8", "shortlist")) > 0.9
    timed = scorer_scaling.speed((20, 20), 32, 64, seconds=0.01)
    assert list(timed) == ["two_products", "dense", "int8", "shortlist"]
    assert all(row["ms"] > 0 for row in timed.values())
