"""What runs and bundles share: a folder with a versioned JSON index that checksums every file."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from czsl_core.errors import CorruptFileError, CzslError
from czsl_core.io.atomic_dir import recover_interrupted_replace, staged_folder
from czsl_core.io.files import sha256
from czsl_core.io.schema import read_record
from czsl_core.limits import MAX_TEXT_BYTES

T = TypeVar("T")


@dataclass(frozen=True)
class FolderFormat:
    kind: str
    version: int
    index: str
    files: tuple[str, ...]
    optional_files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # whose contents have checksums of their own
    # Keys that a later version added, each with that version. A record that needs none stays in version 1.
    added_keys: Mapping[str, int] = field(default_factory=dict)

    def matches(self, folder: Path) -> bool:
        """Whether the folder is meant to be of this kind, whole or not."""
        recover_interrupted_replace(folder)
        return (folder / self.index).is_file()

    def check_target(self, folder: Path, force: bool) -> None:
        """Refuse to write over anything but an empty folder or, with `force`, one of this kind."""
        recover_interrupted_replace(folder)
        if Path.cwd().is_relative_to(folder.resolve()):
            raise CzslError(
                f"A {self.kind} replaces its whole folder, so {folder} cannot be the current one. Name a new one."
            )
        parent = next(parent for parent in folder.resolve().parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise CzslError(f"{folder} cannot be written, as {parent} is no writable folder. Choose another --out.")
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        try:
            self._read_index(folder)
        except CzslError:
            raise CzslError(
                f"{folder} exists and is not a {self.kind}, so it is never replaced. Choose another --out."
            ) from None
        if not force:
            raise CzslError(f"{folder} already holds a {self.kind}. Choose another --out, or add --force.")

    def staging(self, folder: Path) -> AbstractContextManager[Path]:
        return staged_folder(folder, {self.index, *self.files, *self.optional_files, *self.folders})

    def write_index(self, folder: Path, record: Any) -> None:
        """Write the index: the dataclass `record`, and checksums of the files and of the index itself."""
        names = [*self.files, *(name for name in self.optional_files if (folder / name).exists())]
        body = {k: v for k, v in dataclasses.asdict(record).items() if v is not None or k not in self.added_keys}
        version = max(self.added_keys.get(key, 1) for key in body) if self.added_keys else self.version
        index = {"format": f"czsl-{self.kind}", "format_version": version, **body}
        index["checksums"] = {name: sha256(folder / name) for name in names}
        index["checksums"][self.index] = _digest(index)
        text = json.dumps(index, indent=1, ensure_ascii=False, allow_nan=False)
        (folder / self.index).write_text(text + "\n", encoding="utf-8")
        for name in names:  # safetensors writes files that only their owner can read
            (folder / name).chmod((folder / self.index).stat().st_mode)

    def open(self, folder: Path, cls: type[T]) -> tuple[T, dict[str, str]]:
        """Check every file, and return the record and the checksums."""
        index = self._read_index(folder)
        path = folder / self.index
        version, checksums = index.get("format_version"), index.get("checksums")
        if isinstance(version, int) and version > self.version:
            raise CzslError(
                f"{path} has format {version}, and this release reads up to {self.version}. Upgrade czsl-export."
            )
        for name in checksums if isinstance(checksums, dict) else ():
            if name not in (self.index, *self.files, *self.optional_files):
                raise self._damaged(path, f"lists '{name}', which is no part of a {self.kind}")
        if not isinstance(checksums, dict) or checksums.pop(self.index, None) != _digest(index):
            raise self._damaged(path, "was altered")
        for name in sorted({*self.files, *checksums}):
            if not (folder / name).is_file():
                raise self._damaged(folder / name, "is missing")
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise self._damaged(folder / name, f"is a link that leaves the {self.kind}")
            if sha256(folder / name) != checksums.get(name):
                raise self._damaged(folder / name, "does not match its checksum")
        body = {k: v for k, v in index.items() if k not in ("format", "format_version", "checksums")}
        return read_record(cls, body, str(path)), checksums

    def _read_index(self, folder: Path) -> dict[str, Any]:
        recover_interrupted_replace(folder)
        path = folder / self.index
        if not folder.exists():
            raise CzslError(f"{folder} does not exist. Give the folder of a {self.kind}.")
        if not path.is_file():
            raise CzslError(f"{folder} is not a {self.kind}: it has no {self.index}.")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise self._damaged(path, f"is over {MAX_TEXT_BYTES / 1e6:.0f} MB")
        try:
            index = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            raise self._damaged(path, "is not valid JSON") from None
        if not isinstance(index, dict) or index.get("format") != f"czsl-{self.kind}":
            raise CzslError(f"{folder} is not a {self.kind}: its {self.index} is another program's.")
        return index

    def _damaged(self, path: Path, problem: str) -> CorruptFileError:
        return CorruptFileError(f"{path} {problem}. Copy the {self.kind} again, or make it anew.")


def _digest(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
