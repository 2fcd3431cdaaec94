from collections import Counter

from czsl_core.data import load_for_training
from czsl_core.images import checksum
from czsl_core.images.checksum import memoize_photo_checksums, photo_checksum
from czsl_core.io.files import sha256
from tests.support.datasets import unsplit_csv


def test_making_and_saving_a_split_hashes_each_photo_once(tmp_path, monkeypatch):
    reads = Counter()

    def counting(path):
        reads[path] += 1
        return sha256(path)

    monkeypatch.setattr(checksum, "sha256", counting)
    with memoize_photo_checksums():
        load_for_training(unsplit_csv(tmp_path), None, 0)
    assert reads == dict.fromkeys(tmp_path.glob("*.jpg"), 1)


def test_a_changed_photo_is_hashed_again(tmp_path):
    path = tmp_path / "a.jpg"
    with memoize_photo_checksums():
        for content in (b"short", b"much longer"):
            path.write_bytes(content)
            assert photo_checksum(path) == sha256(path)
