import unicodedata

import pytest

from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_core.data.checks import check
from czsl_core.data.csv_reader import read_pairs
from czsl_core.data.label_checks import describe_similar_labels
from czsl_core.limits import MAX_ROWS
from czsl_core.vocabulary import Vocabulary
from tests.support.datasets import GRID, touch, unsplit_csv


def with_state(folder, state):
    labels = unsplit_csv(folder)
    labels.write_text(labels.read_text().replace("0-1.jpg,red", f"0-1.jpg,{state}", 1))
    return labels


def messages(data, kind):
    return [fault.message for fault in check(data).faults if fault.kind == kind]


@pytest.mark.parametrize("blank", ["#N/A", "#REF!", "nan", "<NA>", "NULL"])
def test_a_spreadsheets_blank_is_a_fault_that_names_its_row(tmp_path, blank):
    labels = with_state(tmp_path, blank)
    (message,) = messages(labels, "blank label")
    assert "line 3" in message
    with pytest.raises(CzslError, match="line 3"):
        load_dataset(labels)


@pytest.mark.parametrize("word", ["None", "NA", "Skip"])
def test_a_word_with_one_photo_is_a_label_and_is_named(tmp_path, word):
    labels = with_state(tmp_path, word)
    assert word in load_dataset(labels).vocabulary.states
    assert messages(labels, "word with one photo") == [f"Only one photo has the state '{word}'."]


def test_a_pair_apart_is_a_fault_only_where_the_others_share_words(tmp_path):
    (message,) = messages(unsplit_csv(tmp_path / "grid", [*GRID, ("to", "sort")]), "pair apart")
    assert "'to'" in message
    assert not messages(unsplit_csv(tmp_path / "diagonal", [("red", "hat"), ("blue", "box")]), "pair apart")


@pytest.mark.parametrize(
    ("names", "are_alike"),
    [
        *((names, True) for names in ["gray grey", "moldy mouldy", "discolored discoloured", "T-shirt tshirt"]),
        *((names, True) for names in ["banana bananna", "apple apples", "cafe café", "a_1 a_1."]),
        *((names, False) for names in ["shirts skirts", "ripe unripe", "A+ A-", "A AA", "XL XXL", "1.5 15", "1-2 12"]),
    ],
)
def test_two_spellings_of_a_word_are_alike(names, are_alike):
    assert bool(describe_similar_labels(Vocabulary(tuple(names.split()), ()))) == are_alike


@pytest.mark.parametrize("stored", ["Été/A.JPG", unicodedata.normalize("NFD", "été/a.jpg"), "été/0f3a9c1e-a.jpg"])
def test_a_missing_photos_near_match_is_named(tmp_path, stored):
    touch(tmp_path, stored)
    (tmp_path / "labels.csv").write_text("image,state,object\nété/a.jpg,red,hat\n", encoding="utf-8")
    with pytest.raises(CzslError) as raised:
        load_dataset(tmp_path / "labels.csv").split("test")
    assert f"but {str(tmp_path / stored)!a} does" in str(raised.value)


def test_a_long_csv_is_refused_early_if_its_photos_are_absent_or_its_lines_too_many(tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("image,state,object\n" + "".join(f"{number}.jpg,red,hat\n" for number in range(30_000)))
    with pytest.raises(CzslError, match="sample of its 30,000 photos found none"):
        load_dataset(table)
    table.write_text("state,object\n" + "a,b\n" * MAX_ROWS)
    with pytest.raises(CzslError, match="the limit is 2,100,000"):
        read_pairs(table)


def test_deeply_nested_options_are_refused(tmp_path):
    touch(tmp_path, "red_hat/a.jpg")
    (tmp_path / "czsl-options.json").write_text("[" * 100_000)
    with pytest.raises(CzslError, match="not valid JSON"):
        load_dataset(tmp_path)
