"""The choices that a dataset's files leave open. They are saved with its split, so that later commands read alike."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from czsl_core.data.sidecar import find_sidecar, write_sidecar
from czsl_core.errors import CzslError
from czsl_core.io.schema import read_record, to_json
from czsl_core.io.text import read_text
from czsl_core.log import log
from czsl_core.types import StrPath

_FILE_NAME = "czsl-options.json"


@dataclass(frozen=True)
class ReadOptions:
    """How to read a dataset. None stands for the saved choice, if there is one.

    Attributes:
        object_first: Whether folders are named `object_state` or `object/state`.
        image_root: The folder of a CSV's photos, if its paths are another machine's. It may be relative to the CSV.
    """

    object_first: bool | None = None
    image_root: str | None = None

    @classmethod
    def given(cls, source: StrPath, object_first: bool | None, image_root: StrPath | None) -> "ReadOptions":
        """Check a caller's choices. Here `image_root` is relative to the working directory, and not to the CSV."""
        path = Path(source).absolute()
        if object_first and path.is_file():
            raise CzslError(f"--object-first is for folders. The header of {source} says which column is which.")
        if image_root is None:
            return cls(object_first)
        if path.is_dir():
            raise CzslError(f"--image-root is for the paths in a CSV file, and {source} is a folder.")
        root = Path(image_root).absolute()
        if not root.is_dir():
            raise CzslError(f"{image_root} is not a folder. Give --image-root the one that holds the photos.")
        if root.is_relative_to(path.parent):  # then the data can be moved as a whole
            root = root.relative_to(path.parent)
        return cls(object_first, os.fspath(root))

    def with_saved(self, source: Path) -> "ReadOptions":
        """Complete these options with those that were saved for a dataset. A given choice overrides a saved one."""
        path = find_sidecar(source, _FILE_NAME)
        if path is None:
            return self
        try:
            saved = read_record(ReadOptions, json.loads(read_text(path)), str(path))
        except json.JSONDecodeError as error:
            raise CzslError(f"{path} is not valid JSON. Delete it, and give its options again.") from error
        given = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(saved, **given)

    def save(self, source: Path) -> None:
        """Save these options with a dataset for later commands, if they change anything."""
        options = self.with_saved(source)
        if options != ReadOptions().with_saved(source):
            path = write_sidecar(source, _FILE_NAME, to_json(options).encode())
            log.info("Saved how to read the data in %s", path)
