"""The on-disk format that runs and bundles share: a folder with a versioned JSON index that checksums every file."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from czsl_core.errors import CorruptFileError, CzslError
from czsl_core.io.atomic_dir import recover_interrupted_replace, staged_folder
from czsl_core.io.files import sha256
from czsl_core.io.schema import read_record
from czsl_core.limits import MAX_TEXT_BYTES

T = TypeVar("T")
Stamp = dict[str, tuple[int, int, int]]

_ID_LENGTH = 12
_FORMAT_KEYS = ("format", "format_version", "checksums")  # the rest of an index is its record


@dataclass(frozen=True)
class FolderFormat:
    """Describes one kind of folder, such as a run or a bundle, and writes and verifies folders of that kind.

    Attributes:
        version: The format version that this release writes, and the newest that it reads.
        index: The name of the JSON index file.
        upgrade: Given a verified record and its version, changes it in place to what this release would have written.
        optional_files: Files that are checksummed if they exist.
        folders: Subfolders whose contents have checksums of their own.
        notes: Files for people. They have no checksum, so they may be edited or deleted.
    """

    kind: str
    version: int
    index: str
    files: tuple[str, ...]
    upgrade: Callable[[dict[str, Any], int], None]
    optional_files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def matches(self, folder: Path) -> bool:
        """Tell whether a folder has this format's index file, without verifying it."""
        recover_interrupted_replace(folder)
        return (folder / self.index).is_file()

    def check_target(self, folder: Path, force: bool) -> None:
        """Check that an output folder may be written: it is new, empty or, with `force`, of this kind."""
        recover_interrupted_replace(folder)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            folder.stat()  # raises for a loop of links
        resolved = folder.resolve()
        if Path.cwd().is_relative_to(resolved):
            raise CzslError(
                f"A {self.kind} replaces its whole folder, so {folder} cannot be the current one. Choose a new folder."
            )
        if resolved.is_mount():
            raise CzslError(
                f"A {self.kind} replaces its whole folder, so {folder} cannot be a mount point. "
                f"Choose a folder inside it, such as {folder / self.kind}."
            )
        parent = next(parent for parent in resolved.parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise CzslError(f"{folder} cannot be written, as {parent} is no writable folder. Choose another --out.")
        if not folder.exists():
            return
        if folder.is_dir() and not any(folder.iterdir()):
            return
        try:
            self._read_index(folder)
        except CzslError:
            raise CzslError(
                f"{folder} exists and is not a {self.kind}, so it is never replaced. Choose another --out."
            ) from None
        if not force:
            raise CzslError(f"{folder} already contains a {self.kind}. Choose another --out, or add --force.")

    def staging(self, folder: Path) -> AbstractContextManager[Path]:
        """Provide an empty folder that atomically replaces `folder` if the block succeeds, keeping the user's files."""
        owned = {self.index, *self.files, *self.optional_files, *self.folders, *self.notes}
        return staged_folder(folder, owned)

    def write_index(self, folder: Path, record: Any) -> None:
        """Write the dataclass `record` as the index, with checksums of itself and of the files, which must exist."""
        optional = [name for name in self.optional_files if (folder / name).exists()]
        names = [*self.files, *optional]
        index = {"format": f"czsl-{self.kind}", "format_version": self.version, **dataclasses.asdict(record)}
        index["checksums"] = {name: sha256(folder / name) for name in names}
        index["checksums"][self.index] = _index_checksum(index)

        path = folder / self.index
        text = json.dumps(index, indent=1, ensure_ascii=False, allow_nan=False)
        path.write_text(text + "\n", encoding="utf-8")
        for name in names:  # safetensors writes files that only their owner can read
            (folder / name).chmod(path.stat().st_mode)

    def open(self, folder: Path, cls: type[T]) -> tuple[T, dict[str, str]]:
        """Verify a folder, and return its record as the dataclass `cls` and the SHA-256 of each file but the index.

        A file that is missing or was changed raises `CorruptFileError`.
        """
        index = self._read_index(folder)
        path = folder / self.index
        version = index.get("format_version")
        if isinstance(version, int) and version > self.version:
            raise CzslError(
                f"{path} has format {version}, and this release reads up to {self.version}. Upgrade czsl-export."
            )
        checksums = self._verify_index(path, index)
        with ThreadPoolExecutor(2) as pool:  # so that a bundle's second encoder does not delay its start
            names = sorted({*self.files, *checksums})
            list(pool.map(lambda name: self._verify_file(folder, name, checksums.get(name)), names))
        body = {key: value for key, value in index.items() if key not in _FORMAT_KEYS}
        try:
            self.upgrade(body, index["format_version"])
        except (KeyError, TypeError, AttributeError):
            raise self._corrupt(path, "lacks a part of its format") from None
        return read_record(cls, body, str(path)), checksums

    def identify(self, folder: Path) -> str:
        """Name a folder's exact contents, by the start of its index's SHA-256."""
        return sha256(folder / self.index)[:_ID_LENGTH]

    def stamp(self, folder: Path) -> Stamp:
        """Note each file's inode, size and modification time, to tell cheaply whether any is changed later."""
        stamp = {}
        for name in (self.index, *self.files, *self.optional_files):
            with contextlib.suppress(OSError):
                status = (folder / name).stat()
                stamp[name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return stamp

    def _read_index(self, folder: Path) -> dict[str, Any]:
        """Parse the index, and check only that it is of this kind."""
        recover_interrupted_replace(folder)
        path = folder / self.index
        if not folder.exists():
            raise CzslError(f"{folder} does not exist. Give the folder of a {self.kind}.")
        if not path.is_file():
            raise CzslError(f"{folder} is not a {self.kind}: it has no {self.index}.")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise self._corrupt(path, f"is over {MAX_TEXT_BYTES / 1e6:.0f} MB")
        try:
            index = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            raise self._corrupt(path, "is not valid JSON") from None
        if not isinstance(index, dict) or index.get("format") != f"czsl-{self.kind}":
            raise CzslError(f"{folder} is not a {self.kind}: its {self.index} is another program's.")
        return index

    def _verify_index(self, path: Path, index: dict[str, Any]) -> dict[str, str]:
        """Verify the index's own checksum, and return those of the other files."""
        checksums = index.get("checksums")
        if not isinstance(checksums, dict):
            raise self._corrupt(path, "was altered")
        for name in checksums:
            if name not in (self.index, *self.files, *self.optional_files):
                raise self._corrupt(path, f"lists '{name}', which is no part of a {self.kind}")
        own_checksum = checksums.pop(self.index, None)  # it was computed before it was added to the index
        if own_checksum != _index_checksum(index):
            raise self._corrupt(path, "was altered")
        return checksums

    def _verify_file(self, folder: Path, name: str, checksum: str | None) -> None:
        path = folder / name
        if not path.is_file():
            raise self._corrupt(path, "is missing")
        if sha256(path) != checksum:
            raise self._corrupt(path, "does not match its checksum")

    def _corrupt(self, path: Path, problem: str) -> CorruptFileError:
        return CorruptFileError(f"{path} {problem}. Copy the {self.kind} again, or rerun the command that wrote it.")


def _index_checksum(index: dict[str, Any]) -> str:
    canonical = json.dumps(index, sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()
