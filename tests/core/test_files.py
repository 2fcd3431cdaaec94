import pytest

from czsl_core import files
from czsl_core.files import read_checked, staged_folder, write_checked


def write(target, text, fail=False):
    with staged_folder(target, owned={"ours"}) as staging:
        (staging / "ours").write_text(text)
        if fail:
            raise OSError("disk full")


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match="disk full"):
        write(tmp_path / "out", "new", fail=True)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    write(tmp_path / "out", "old")
    with pytest.raises(OSError, match="disk full"):
        write(tmp_path / "out", "new", fail=True)
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["old"]


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_replacing_keeps_what_the_user_added(tmp_path, monkeypatch, platform):
    write(tmp_path / "out", "old")
    (tmp_path / "out" / "notes").write_text("mine")
    monkeypatch.setattr(files.sys, "platform", platform)
    write(tmp_path / "out", "new")
    assert {path.name: path.read_text() for path in tmp_path.glob("*/*")} == {"ours": "new", "notes": "mine"}


def test_a_damaged_cache_file_reads_as_missing(tmp_path):
    path = tmp_path / "entry"
    write_checked(path, b"payload")
    assert read_checked(path) == b"payload"
    path.write_bytes(b"P" + path.read_bytes()[1:])
    assert read_checked(path) is None
