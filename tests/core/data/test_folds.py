import numpy as np
import pytest

from czsl_core import CzslError
from czsl_core.data import load_for_folds, load_for_training
from czsl_core.data.folds import plan_folds
from tests.support.datasets import GRID, unsplit_csv

pytestmark = pytest.mark.usefixtures("empty_cache")


def times_held_out(dataset, plan):
    """For each photo, how many folds held it out as unseen, and how many as seen."""
    labels = dataset.splits["train"].labels
    is_seen = np.array([dataset.vocabulary.locate(labels, labels[~held]) >= 0 for held in plan.is_held_out])
    return (plan.is_held_out & ~is_seen).sum(axis=0), (plan.is_held_out & is_seen).sum(axis=0)


@pytest.mark.parametrize("count", [3, 5])
def test_each_photo_is_held_out_once_as_unseen_and_once_as_seen(tmp_path, count):
    dataset = load_for_folds(unsplit_csv(tmp_path, each=8))
    plan = plan_folds(dataset, count, seed=0)
    as_unseen, as_seen = times_held_out(dataset, plan)
    assert set(as_unseen) == set(as_seen) == {1}
    assert plan.is_reserved.sum() == 32
    assert not np.array_equal(plan.is_held_out, plan_folds(dataset, count, seed=1).is_held_out)
    assert not list(tmp_path.glob("*czsl-split*"))


@pytest.mark.parametrize("count", [2, 5])
def test_groups_stay_whole_and_every_word_stays_in_training(tmp_path, count):
    data = unsplit_csv(tmp_path, [*GRID, ("green", "cap")], each=6, group=lambda row: f"item {row // 4}")
    dataset = load_for_folds(data)
    train = dataset.splits["train"]
    groups = np.array([dataset.groups[path] for path in train.paths])
    plan = plan_folds(dataset, count, seed=0)
    for is_held_out in (*plan.is_held_out, plan.is_reserved):
        assert not set(groups[is_held_out]) & set(groups[~is_held_out])
    for is_held_out in plan.is_held_out:
        assert [len(set(words)) for words in train.labels[~is_held_out].T] == [4, 5]


def test_where_no_pair_can_be_spared_only_photos_rotate(tmp_path):
    dataset = load_for_folds(unsplit_csv(tmp_path, [("red", "dress"), ("blue", "hat")]))
    as_unseen, as_seen = times_held_out(dataset, plan_folds(dataset, 3, seed=0))
    assert (set(as_unseen), set(as_seen)) == ({0}, {1})
    with pytest.raises(CzslError, match="too few photos, or too few groups of them, for 20 folds"):
        plan_folds(dataset, 20, seed=0)


def test_only_a_test_split_that_the_data_names_is_kept_out(tmp_path, shapes):
    data = unsplit_csv(tmp_path)
    assert load_for_training(data, None, 0).splits["test"].paths
    assert [len(split.paths) for split in load_for_folds(data).splits.values()] == [72, 0, 0]
    assert [len(split.paths) for split in load_for_folds(shapes).splits.values()] == [108, 0, 36]
