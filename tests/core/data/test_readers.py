import pickle
import zipfile
from pathlib import Path

import pytest

from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_core.data.csv_reader import read_pairs

CLEAN = "image,state,object,split\nimages/a.jpg,Navy Blue,Café Cup,train\nimages/b.jpg,Red,Hat,val\n"
ROWS = [
    {"image": "b.jpg", "attr": "Red", "obj": "Hat", "set": "val"},
    {"image": "a.jpg", "attr": "Navy.Blue", "obj": "Café.Cup", "set": "train"},
    {"image": "c.jpg", "attr": "NA", "obj": "Hat", "set": "train"},
    {"image": "d.jpg", "attr": "Red", "obj": "Hat", "set": "NA"},
    {"image": "e.jpg", "attr": "Red", "obj": "Unlisted", "set": "test"},
]


def read(folder, content):
    (folder / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(folder / "labels.csv")


def write_benchmark(folder, rows, zipped=False):
    lists = folder / "compositional-split-natural"
    lists.mkdir()
    for name, text in {"train": "Navy.Blue Café.Cup\n", "val": "Red Hat\n", "test": ""}.items():
        (lists / f"{name}_pairs.txt").write_text(text, encoding="utf-8")
    path = folder / "metadata_compositional-split-natural.t7"
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(rows, 2))
    else:
        path.write_bytes(b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}, rows, [])))
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        "Stock photos, 2026\n\n" + CLEAN + ",,,\n\n",
        CLEAN.replace("image,state,object", "File,ATTR,obj").replace("val", "Validation"),
        CLEAN.replace(",", " , ").replace("Navy Blue", "Navy   Blue").replace("/", "\\"),
        CLEAN.replace("\n", ",note\n"),
        CLEAN.replace(",", ";").encode("cp1252"),
        CLEAN.replace("image,state", "Image_Path,attribute"),
        CLEAN.replace("split", "split,note").replace("train", 'train,"two, lines,\nof, a, note"'),
        CLEAN.replace("Navy Blue", "Navy\N{NO-BREAK SPACE}Blue"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN + CLEAN.replace("Red", "RED"),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content).fingerprint() == read(tmp_path, CLEAN).fingerprint()


def test_labels_differing_in_case_are_one_and_keep_their_first_spelling(tmp_path):
    respelled = read(tmp_path, CLEAN + "c.jpg,NAVY blue,cafe\u0301 cup,test\n")
    assert respelled.vocabulary == read(tmp_path, CLEAN).vocabulary


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column named image"),
        (CLEAN.replace("object", "thing"), "no column named object"),
        (CLEAN.replace("Red", ""), "line 3: the state is empty"),
        (CLEAN.replace("val", "dev"), "line 3: the split is 'dev'"),
        (CLEAN.replace("Red", "Red,dark"), "line 3 has more cells"),
        (CLEAN.replace("split", "split,state"), "could each be the state"),
        (CLEAN.splitlines()[0], "lists no photos"),
        (CLEAN.replace(",val", ","), "line 3: the split is empty"),
        (CLEAN.replace("split", "split,note").replace("train", 'train,"big one'), "line 2 opens a quote"),
        (CLEAN.replace("split", "split,note").replace("train", 'train,"').replace("val", 'val,"'), "line 2 opens"),
        (b"PK\x03\x04\x00\x00", "a spreadsheet as CSV"),
    ],
)
def test_a_faulty_csv_gets_its_cause(tmp_path, content, message):
    with pytest.raises(CzslError, match=message):
        read(tmp_path, content)


def test_missing_photos_are_named(tmp_path):
    with pytest.raises(CzslError, match=r"1 of the 1 train photos do not exist.*a\.jpg"):
        read(tmp_path, CLEAN).split("train")


@pytest.mark.parametrize("zipped", [False, True])
def test_the_benchmark_layout_equals_the_csv(tmp_path, zipped):
    write_benchmark(tmp_path, ROWS, zipped)
    assert load_dataset(tmp_path).fingerprint() == read(tmp_path, CLEAN).fingerprint()


@pytest.mark.parametrize("zipped", [False, True])
def test_a_t7_runs_no_code(tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    write_benchmark(tmp_path, [Trap()], zipped)
    with pytest.raises(CzslError, match="only plain data is read"):
        load_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_t7_is_named(tmp_path):
    path = write_benchmark(tmp_path, ROWS)
    path.write_bytes(path.read_bytes()[:80])
    with pytest.raises(CzslError, match=r"\.t7 cannot be read"):
        load_dataset(tmp_path)


def test_both_descriptions_of_the_real_set_are_one_set(shared_data):
    table = load_dataset(shared_data / "fashion" / "labels.csv")
    layout = load_dataset(shared_data / "fashion")
    assert table.fingerprint() == layout.fingerprint()
    assert [split.paths for split in table.splits.values()] == [split.paths for split in layout.splits.values()]
    assert [len(split.paths) for split in table.splits.values()] == [2757, 920, 1146]


def test_ut_zappos_as_downloaded(tmp_path):
    write_benchmark(tmp_path, [{**row, "_image": f"Shoes/Brand/{row['image']}"} for row in ROWS])
    (tmp_path / "_images").mkdir()
    assert load_dataset(tmp_path).splits["train"].paths == (tmp_path / "_images/Shoes/Brand/a.jpg",)
    (tmp_path / "images").mkdir()
    assert load_dataset(tmp_path).splits["train"].paths == (tmp_path / "images/a.jpg",)


def test_a_list_of_pairs_warns_of_two_spellings_of_one_word(tmp_path, caplog):
    (tmp_path / "pairs.csv").write_text("state,object\nripe.,apple\nripe,banana\n")
    assert len(read_pairs(tmp_path / "pairs.csv").listed["test"]) == 2
    assert "'ripe' and 'ripe.' count as different labels" in caplog.text
