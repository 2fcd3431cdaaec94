import json

import pytest

from czsl_core.errors import CzslError, Damaged
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle

FILES = [*BUNDLE_FORMAT.files, "manifest.json"]


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_named(bundle_copy, name):
    (bundle_copy / name).write_bytes((bundle_copy / name).read_bytes()[:-9])
    with pytest.raises(Damaged, match=name):
        Bundle.open(bundle_copy)


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(bundle_copy, name):
    (bundle_copy / name).unlink()
    with pytest.raises(CzslError, match=name):
        Bundle.open(bundle_copy)


def test_an_edited_manifest_is_refused_but_a_reformatted_one_is_not(bundle_copy):
    edit_manifest(bundle_copy, lambda manifest: None)
    assert Bundle.open(bundle_copy).manifest.vocabulary.states[0] == "blue"
    edit_manifest(bundle_copy, lambda manifest: manifest["vocabulary"]["states"].reverse())
    with pytest.raises(Damaged, match=r"manifest\.json was altered"):
        Bundle.open(bundle_copy)


def test_a_newer_format_asks_for_an_upgrade(bundle_copy):
    edit_manifest(bundle_copy, lambda manifest: manifest.update(format_version=99))
    with pytest.raises(CzslError, match=r"format 99.*Upgrade"):
        Bundle.open(bundle_copy)


def test_only_a_bundle_is_replaced_and_only_with_force(bundle_copy, tmp_path):
    BUNDLE_FORMAT.check_target(bundle_copy, force=True)
    with pytest.raises(CzslError, match="--force"):
        BUNDLE_FORMAT.check_target(bundle_copy, force=False)
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(CzslError, match="never replaced"):
        BUNDLE_FORMAT.check_target(tmp_path, force=True)
