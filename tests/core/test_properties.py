"""What must hold for any input. The examples are seeded, so every run sees the same ones."""

import csv
import dataclasses
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from czsl_core import CzslError
from czsl_core.data import load_dataset, read_listing
from czsl_core.data.dataset import Photo
from czsl_core.data.splitting import extend_split, make_split
from czsl_core.metrics import evaluate_scores
from tests.support.datasets import touch

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
HEADER = ("image", "state", "object", "split")
labels = st.text("abéßñ ,;\"'-|", min_size=1, max_size=6).map(str.strip).filter(bool)
tables = st.lists(st.tuples(labels, labels, st.sampled_from(["train", "val", "test"])), min_size=1, max_size=8)


@seeded
@given(
    tables,
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(range(4)),
)
def test_any_table_reads_back_however_it_was_saved(table, delimiter, encoding, newline, quoting, order):
    rows = [(f"{number}.jpg", *row) for number, row in enumerate(table)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([row[column] for column in order] for row in (HEADER, *rows))
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "a.csv").write_bytes(text.getvalue().encode(encoding))
        assert [(p.path.name, *p.pair, p.split) for p in read_listing(Path(folder) / "a.csv").photos] == rows


@seeded
@given(
    st.binary(max_size=60) | st.text(',;"\n\r\\/ a.', max_size=40).map(lambda x: f"image,state,object\n{x}".encode())
)
def test_any_bytes_give_a_data_set_or_a_message_that_names_the_file(content):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "any.csv").write_bytes(content)
        try:
            outcome = "any.csv" if load_dataset(Path(folder) / "any.csv").splits["test"].paths else ""
        except CzslError as error:
            outcome = str(error)
    assert "any.csv" in outcome


@seeded
@given(
    st.lists(
        st.tuples(*[st.text("abé", min_size=1, max_size=3)] * 2, st.sampled_from(["_", " ", "__", "/"])), min_size=1
    )
)
def test_any_mix_of_folder_names_reads_back(folders):
    with tempfile.TemporaryDirectory() as root:
        touch(Path(root), *(f"{state}{mark}{obj}/{n}.png" for n, (state, obj, mark) in enumerate(folders)))
        found = {int(photo.path.stem): photo.pair for photo in read_listing(root).photos}
    assert found == {n: (state, obj) for n, (state, obj, _) in enumerate(folders)}


@st.composite
def photo_sets(draw):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    states = draw(st.integers(1, 5))
    objects = draw(st.integers(1, 5))
    groups = draw(st.sampled_from([0, 4, 60]))
    return [
        Photo(
            Path(f"/nowhere/{number}.jpg"),
            (f"s{random.integers(states)}", f"o{random.integers(objects)}"),
            None,
            f"g{random.integers(groups)}" if groups else None,
        )
        for number in range(draw(st.integers(1, 120)))
    ]


def split_or_refusal(photos, holdout, seed):
    try:
        return set(make_split(photos, holdout, seed))
    except CzslError as error:
        return str(error)


@settings(seeded, max_examples=300)
@given(photo_sets(), st.sampled_from(["pairs", "photos"]), st.integers(0, 9))
def test_any_split_keeps_its_promises(photos, holdout, seed):
    split = split_or_refusal(photos, holdout, seed)
    assert split == split_or_refusal(photos[::-1], holdout, seed)
    if isinstance(split, str):
        assert "--holdout photos" in split or "two different photos" in split
        return
    assert {dataclasses.replace(photo, split=None) for photo in split} == set(photos)
    train, val, test = ({photo.pair for photo in split if photo.split == name} for name in ("train", "val", "test"))
    assert {word for pair in train for word in pair} == {word for photo in photos for word in photo.pair}
    assert val
    if holdout == "pairs":
        assert val - train
        assert test - train
    else:
        assert val | test <= train
    new = [dataclasses.replace(photo, path=photo.path.with_suffix(".png")) for photo in photos[:9]]
    extended = extend_split([*split, *new])
    assert split < set(extended)
    assert len({(p.group, p.split) for p in extended if p.group}) == len({p.group for p in photos if p.group})


@st.composite
def scored(draw):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    columns = draw(st.integers(2, 9))
    truth = np.append([0, 1], random.integers(columns, size=draw(st.integers(0, 30))))
    seen = np.append([True, False], random.random(columns - 2) < 0.5)
    scores = random.normal(size=(len(truth), columns)) + np.eye(columns)[truth]
    return scores, truth, np.column_stack(np.divmod(np.arange(columns), 3)), seen


@seeded
@given(scored())
def test_the_exact_area_is_that_of_trying_every_bias(case):
    scores, truth, _, seen = case
    edges = np.sort(scores[:, seen].max(axis=1) - scores[:, ~seen].max(axis=1))
    biases = [edges[0] - 1, *(edges + 1e-9)]
    right = np.array([(scores + bias * ~seen).argmax(axis=1) == truth for bias in biases])
    on_seen = right[:, seen[truth]].mean(axis=1)
    on_unseen = right[:, ~seen[truth]].mean(axis=1)
    assert evaluate_scores(*case).exact_auc == pytest.approx(np.sum(np.diff(on_unseen) * on_seen[1:]))


@seeded
@given(scored(), st.integers(0, 99))
def test_metrics_ignore_the_order_of_photos_and_pairs_and_each_photos_offset(case, seed):
    scores, truth, pairs, seen = case
    random = np.random.default_rng(seed)
    rows = random.permutation(len(truth))
    columns = random.permutation(len(seen))
    moved = (scores + random.normal(size=(len(truth), 1)))[rows][:, columns]
    again = evaluate_scores(moved, np.argsort(columns)[truth[rows]], pairs[columns], seen[columns])
    once = evaluate_scores(*case)
    twice = evaluate_scores(*case, top_k=2)
    assert dataclasses.asdict(again) == pytest.approx(dataclasses.asdict(once))
    assert 0 <= once.exact_auc <= twice.exact_auc + 1e-12 <= 1 + 1e-12
