"""Small and odd sets, taken from folders or a bare CSV to predictions as a new user would."""

import dataclasses
import json
import shutil

import pytest


@pytest.fixture
def settings(config, tmp_path):
    values = dataclasses.asdict(config) | {"epochs": 1}
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in values.items() if value is not None and key != "losses"]
    (tmp_path / "tiny.toml").write_text("".join(lines))
    return "--config", tmp_path / "tiny.toml"


def make_class_folders(root, pictures, names):
    for index, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for picture in pictures[4 * index : 4 * index + 4]:
            shutil.copy(picture, root / name / picture.name.upper())
    return root


@pytest.mark.parametrize(
    "names",
    [["red_hat"], ["red_hat", "red_shoe"], ["orange_orange", "green/orange", "orange hat"]],
    ids=["one pair", "two pairs of one state", "orange twice"],
)
def test_a_small_set_is_pointed_to_a_way_that_works(cli, pictures, settings, tmp_path, names):
    data = make_class_folders(tmp_path / "data", pictures, names)
    run = tmp_path / "run"
    assert cli("train", data, "--out", tmp_path / "with folds", *settings).status == 0
    refused = cli("train", data, "--out", run, "--holdout", "pairs", *settings)
    assert refused.status == 2
    assert "--holdout photos" in refused.err
    assert not run.exists()

    assert cli("train", data, "--out", run, "--holdout", "photos", *settings).status == 0
    result = cli("evaluate", run, data, "--json").json
    assert result["photos"] == len(names)
    assert result["auc"] is None
    assert result["reason"] == "there are no photos of unseen pairs"

    assert cli("export", run, "--out", tmp_path / "bundle").status == 0
    predictions = cli("predict", tmp_path / "bundle", pictures[0], "--top-k", 50, "--json").json["predictions"]
    seen_pairs = {f"{pair['state']}_{pair['object']}" for pair in predictions if pair["seen"]}
    assert seen_pairs == {name.replace("/", "_").replace(" ", "_") for name in names}
    assert len(predictions) == 2 ** (len(names) - 1)


def test_a_csv_without_a_split_is_trained_and_tested_on_different_photos(cli, shapes, settings, tmp_path):
    rows = [row.split(",")[:3] for row in shapes.read_text().splitlines()[1:]]
    lines = [f"{shapes.parent / image};{state};{obj}" for image, state, obj in rows]
    (tmp_path / "mine.csv").write_text("\n".join(["File;Attribute;Obj", *lines, *lines[:9]]))
    trained = cli("train", tmp_path / "mine.csv", "--out", tmp_path / "run", "--holdout", "pairs", *settings)
    assert "9 rows repeat" in trained.err
    saved = [row.split(",")[3] for row in (tmp_path / "mine.czsl-split.csv").read_text().splitlines()[1:]]
    assert f"{saved.count('train')} photos" in trained.err
    result = cli("evaluate", tmp_path / "run", tmp_path / "mine.csv", "--json").json
    assert len(saved) == 144
    assert result["photos"] == saved.count("test")
    assert result["auc"] is not None
    assert "are left out" not in cli("evaluate", tmp_path / "run", tmp_path / "mine.csv").err
    cli("split", tmp_path / "mine.csv", "--seed", 1, "--force")
    assert "are left out" in cli("evaluate", tmp_path / "run", tmp_path / "mine.csv").err


@pytest.mark.parametrize("other", ["blue,square,train", "red,square,test"])
def test_a_photo_listed_again_with_another_label_or_split_is_refused(cli, shapes, settings, tmp_path, other):
    header, *rows = shapes.read_text().splitlines()
    rows = [f"{shapes.parent}/{row}" for row in [*rows, f"pictures/red_square_train_0.jpg,{other}"]]
    (tmp_path / "twice.csv").write_text("\n".join([header, *rows]))
    result = cli("train", tmp_path / "twice.csv", "--out", tmp_path / "run", *settings)
    assert result.status == 2
    assert "red_square_train_0.jpg is listed again" in result.err


def test_deeply_nested_settings_are_refused(cli, shapes, tmp_path):
    (tmp_path / "deep.toml").write_text("layers = " + "[" * 100_000)
    result = cli("train", shapes, "--out", tmp_path / "run", "--config", tmp_path / "deep.toml")
    assert (result.status, len(result.err.splitlines())) == (2, 1)


def test_an_unreadable_photo_stops_training_by_name(cli, pictures, settings, tmp_path):
    data = make_class_folders(tmp_path / "data", pictures, ["red_hat", "red_shoe"])
    for number in range(6):
        (data / "red_hat" / f"phone{number}.heic").write_text(f"photo {number}")
    result = cli("train", data, "--out", tmp_path / "run", "--holdout", "photos", *settings)
    assert result.status == 2
    assert ".heic is not in an image format" in result.err
