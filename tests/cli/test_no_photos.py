"""From a CSV of pairs to a bundle, and the words that the text encoder is given."""

import shlex

import numpy as np
import pytest

from czsl import verify
from czsl_core import CzslError
from czsl_export import export, relabel
from czsl_runtime.bundle import Bundle
from czsl_train import train
from czsl_train.label_text import tidy
from czsl_train.model import Model
from czsl_train.run import Run


def pair_vectors(folder, config, table):
    (folder / "pairs.csv").write_text(table)
    train(folder / "pairs.csv", folder / "run", config.updated({"method": "zero-shot"}), force=True)
    model = Model.load(Run.open(folder / "run"))
    return model.build_scorer(model.candidates("closed")).matrices["pairs"]


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("Late_blight", "late blight"),
        ("Navy.Blue", "navy blue"),
        ("Corn___Common_rust_", "corn common rust"),
        ("LateBlight", "late blight"),
        ("McIntosh", "mcintosh"),
        ("2.5 mm", "2.5 mm"),
        ("T-shirt", "t-shirt"),
        ("_", "_"),
    ],
)
def test_labels_are_tidied(label, words):
    assert tidy(label) == words


def test_the_next_steps_lead_from_pairs_alone_to_a_prediction(cli, clip_folder, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text("state,object\nLate_blight,Tomato\nhealthy,Bell.Pepper\n")
    result = cli("train", "pairs.csv", "--out", "my run", "--backbone", clip_folder)
    _, _, next_steps = result.out.partition("Next:\n")
    for step in next_steps.replace("PHOTO", str(pictures[0])).splitlines():
        _program, *arguments = shlex.split(step)
        result = cli(*arguments)
    assert result.status == 0
    assert result.out.count("(unseen)") == 2
    assert "Late_blight Tomato" in result.out


def test_photos_under_an_unknown_heading_are_not_passed_over(cli, clip_folder, tmp_path):
    (tmp_path / "labels.csv").write_text("picture,state,object\na.jpg,ripe,apple\n")
    result = cli("train", tmp_path / "labels.csv", "--out", tmp_path / "run", "--backbone", clip_folder)
    assert result.status == 2
    assert "no column named image" in result.err


def test_the_text_encoder_reads_tidied_names_and_descriptions(clip_config, tmp_path):
    plain = pair_vectors(tmp_path, clip_config, "state,object\nlate blight,bell pepper\n")
    for table in (
        "state,object\nLate_blight,Bell.Pepper\n",
        'state,object,description\nLB,c7,\nlb,,"Late\nblight"\n,C7,bell pepper\n',
    ):
        assert np.array_equal(pair_vectors(tmp_path, clip_config, table), plain)
    described = clip_config.updated({"state_descriptions": {"LB": "late blight"}})
    assert np.array_equal(pair_vectors(tmp_path, described, "state,object\nLB,bell pepper\n"), plain)
    as_written = clip_config.updated({"tidy_labels": False})
    assert not np.allclose(pair_vectors(tmp_path, as_written, "state,object\nLate_blight,bell pepper\n"), plain)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("wte,,soaked", "state 'wte', which no pair has"),
        ("wet,,soaked\nWet,,damp", "line 4 describes 'Wet' again"),
        ("dry,,", "line 3: the object is empty"),
        (",,soaked", "line 3: the state is empty"),
        ("wet,," + "very " * 90, "Shorten the labels or their descriptions"),
    ],
)
def test_a_faulty_description_is_explained(clip_config, tmp_path, rows, message):
    with pytest.raises(CzslError, match=message):
        pair_vectors(tmp_path, clip_config, f"state,object,description\nwet,hat,\n{rows}\n")
    assert not (tmp_path / "run").exists()


def test_the_description_of_a_whole_pair_is_not_dropped_silently(clip_config, tmp_path, caplog):
    pair_vectors(tmp_path, clip_config, "state,object,description\nwet,hat,a soaked hat\n")
    assert "line 2: the description of a whole pair is not used" in caplog.text


def test_relabel_keeps_the_descriptions_of_new_words(clip_config, tmp_path):
    expected = pair_vectors(tmp_path, clip_config, "state,object\nsoaked,hat\n")
    pair_vectors(tmp_path, clip_config, "state,object\ndry,hat\n")
    run = tmp_path / "run"
    bundle = tmp_path / "bundle"
    pairs = tmp_path / "pairs.csv"
    export(run, bundle)
    pairs.write_text("state,object,description\nW1,hat,\nW1,,soaked\n")
    for new_pairs in (pairs, [("w1", "hat")]):
        relabel(bundle, run, new_pairs, bundle, force=True)
        assert np.array_equal(Bundle.open(bundle).scorer.matrices["pairs"], expected)
        assert verify(bundle).passed
    pairs.write_text("state,object,description\ndry,hat,\ndry,,parched\n")
    with pytest.raises(CzslError, match="only new words can be described"):
        relabel(bundle, run, pairs, tmp_path / "other")
