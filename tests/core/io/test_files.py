import itertools
import os
import subprocess
import sys

import pytest

from czsl_core import CzslError
from czsl_core.io import atomic_dir
from czsl_core.io.atomic_dir import staged_folder
from czsl_core.io.eviction import evict, mark_used
from czsl_core.io.files import read_checked, write_checked
from czsl_core.io.locking import exclusive


def write(target, text, fail=False):
    with staged_folder(target, owned={"ours"}) as folder:
        (folder / "ours").write_text(text)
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
    monkeypatch.setattr(atomic_dir.sys, "platform", platform)
    write(tmp_path / "out", "new")
    assert {path.name: path.read_text() for path in tmp_path.glob("*/*")} == {"ours": "new", "notes": "mine"}


def test_a_damaged_cache_file_reads_as_missing(tmp_path):
    path = tmp_path / "entry"
    write_checked(path, b"payload")
    assert read_checked(path) == b"payload"
    path.write_bytes(b"P" + path.read_bytes()[1:])
    assert read_checked(path) is None


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_kill_at_each_step_of_a_swap_loses_nothing(tmp_path, platform):
    code = f"""
import os, pathlib, sys, types
from czsl_core import CzslError
from czsl_core.io import atomic_dir
from czsl_core.io.eviction import evict, mark_used
from czsl_core.io.locking import exclusive
atomic_dir.sys = types.SimpleNamespace(platform="{platform}")
steps_left = int(sys.argv[2])
def hook(event, _):
    global steps_left
    if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
        steps_left -= 1
    if steps_left == 0:
        os._exit(9)
import fcntl
sys.addaudithook(hook)
with atomic_dir.staged_folder(pathlib.Path(sys.argv[1]), ["ours"]) as folder:
    (folder / "ours").write_text("new")
"""
    for step in itertools.count(1):
        out = tmp_path / str(step) / "out"
        write(out, "old")
        (out / "notes").write_text("mine")
        status = subprocess.run([sys.executable, "-c", code, out, str(step)]).returncode
        atomic_dir.recover_interrupted_replace(out)
        assert (out / "ours").read_text() in ("old", "new")
        write(out, "next")
        assert {path.name: path.read_text() for path in out.parent.glob("*/*")} == {"ours": "next", "notes": "mine"}
        assert list(out.parent.iterdir()) == [out]
        if status != 9:
            break
    assert status == 0
    assert step > 6


def test_a_write_under_way_is_not_taken_for_a_leftover(tmp_path):
    with staged_folder(tmp_path / "out", {"ours"}) as folder:
        (folder / "ours").write_text("slow")
        write(tmp_path / "out", "quick")
    assert (tmp_path / "out" / "ours").read_text() == "slow"


def test_only_the_temporary_files_of_safetensors_are_dropped(tmp_path):
    write(tmp_path / "out", "old")
    for name in (".tmp_notes", ".tmpA1b2C3"):
        (tmp_path / "out" / name).touch()
    write(tmp_path / "out", "new")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"ours", ".tmp_notes"}


def test_an_output_has_one_writer_at_a_time(tmp_path):
    (tmp_path / ".out.lock").touch()  # as a killed command leaves it
    (tmp_path / "link").symlink_to("out")
    with exclusive(tmp_path / "out"), pytest.raises(CzslError, match="Another command"), exclusive(tmp_path / "link"):
        pass
    with exclusive(tmp_path / "out"):
        write(tmp_path / "out", "next")
    assert {path.name for path in tmp_path.iterdir()} == {"out", "link"}


def test_the_least_recently_used_files_are_evicted_first(tmp_path):
    for seconds, name in enumerate("abcd"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (seconds, seconds))
    mark_used(tmp_path / "a")
    assert evict(tmp_path.iterdir(), 25, in_use_since=1000) == 20
    assert {path.name for path in tmp_path.iterdir()} == {"a", "d"}
    assert evict(tmp_path.iterdir(), 0, in_use_since=1000) == 10
