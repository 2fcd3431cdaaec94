import json
import shutil

import pytest

from czsl_core.errors import CorruptFileError, CzslError
from czsl_runtime.backends.onnx_cpu import OnnxCpu
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle
from czsl_runtime.selfcheck import check_backend

FILES = [*BUNDLE_FORMAT.files, "manifest.json"]


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_named(bundle_copy, name):
    (bundle_copy / name).write_bytes((bundle_copy / name).read_bytes()[:-9])
    with pytest.raises(CorruptFileError, match=name):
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
    with pytest.raises(CorruptFileError, match=r"manifest\.json was altered"):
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


@pytest.mark.parametrize("name", BUNDLE_FORMAT.files)
def test_one_changed_bit_is_named(bundle_copy, name):
    data = bytearray((bundle_copy / name).read_bytes())
    data[len(data) // 2] ^= 1
    (bundle_copy / name).write_bytes(data)
    with pytest.raises(CorruptFileError, match=f"{name} does not match"):
        Bundle.open(bundle_copy)


@pytest.mark.parametrize("path", ["../secret", "/etc/hostname"])
def test_a_manifest_cannot_list_a_file_outside(bundle_copy, path):
    edit_manifest(bundle_copy, lambda manifest: manifest["checksums"].update({path: "0"}))
    with pytest.raises(CorruptFileError, match=f"lists '{path}'"):
        Bundle.open(bundle_copy)


def test_a_link_is_followed_and_what_it_leads_to_is_verified(bundle_copy, tmp_path):
    encoder = bundle_copy / "encoder.onnx"
    moved = encoder.rename(tmp_path / "elsewhere")
    encoder.symlink_to(moved)
    moved.write_bytes(b"another file")
    with pytest.raises(CorruptFileError, match=r"encoder\.onnx does not match"):
        Bundle.open(bundle_copy)


def test_a_graph_cannot_read_weights_from_outside(stored_bundle, tmp_path):
    bundle = shutil.copytree(stored_bundle.with_name("bundle-format-1-int8"), tmp_path / "bundle")
    manifest = Bundle.open(bundle).manifest
    graph = bundle / "scorer-cpu.onnx"
    graph.write_bytes(graph.read_bytes().replace(b"matrices.safetensors", b"../other.safetensors"))
    BUNDLE_FORMAT.write_index(bundle, manifest)
    with pytest.raises(CorruptFileError, match=r"scorer-cpu\.onnx reads '\.\./other"):
        Bundle.open(bundle)


@pytest.mark.parametrize(
    "name",
    [f"bundle-format-{name}" for name in ("1", "1-int8", "1-relabelled", "2", "3", "3-framed")],
)
def test_bundles_of_earlier_formats_give_their_expected_outputs(stored_bundle, name):
    bundle = Bundle.open(stored_bundle.with_name(name))
    assert [check.passed for check in check_backend(bundle, OnnxCpu(bundle))] == [True] * 3


def test_a_relabelled_bundle_of_format_1_opens_whole(stored_bundle):
    bundle = Bundle.open(stored_bundle.with_name("bundle-format-1-relabelled"))
    assert bundle.scorer.vocabulary.beyond(bundle.manifest.trained_vocabulary).states == ("wet",)
    assert bundle.scorer.confidence.scale > 0
    assert len(bundle.validation().queries) == len(bundle.validation().labels) == 36
