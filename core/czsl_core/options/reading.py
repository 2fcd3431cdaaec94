"""The choices that a dataset's files leave open. They are saved with its split, so that later commands read alike."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from czsl_core.errors import CzslError
from czsl_core.io.schema import read_record, to_json
from czsl_core.io.sidecar import find_sidecar, write_sidecar
from czsl_core.io.text import read_text
from czsl_core.log import log
from czsl_core.options.flags import Flag
from czsl_core.types import StrPath

_FILE_NAME = "czsl-options.json"


@dataclass(frozen=True)
class ReadOptions:
    """How to read a dataset. None stands for the saved choice, if there is one."""

    object_first: Annotated[
        bool | None,
        Flag("Which name comes first in folders such as Tomato___blight.", spelling="--object-first/--state-first"),
    ] = None
    image_root: Annotated[
        str | None, Flag("The folder of a CSV's photos, if its paths are another machine's.", "DIR")
    ] = None

    @classmethod
    def given(cls, source: StrPath, keywords: Mapping[str, Any]) -> "ReadOptions":
        """Check a caller's choices, and make `image_root` relative to the CSV if it lies beside that."""
        options = cls(**keywords)
        path = Path(source).absolute()
        if options.object_first and path.is_file():
            raise CzslError(f"--object-first is for folders. The header of {source} says which column is which.")
        if options.image_root is None:
            return options
        if path.is_dir():
            raise CzslError(f"--image-root is for the paths in a CSV file, and {source} is a folder.")
        root = Path(options.image_root).absolute()
        if not root.is_dir():
            raise CzslError(f"{options.image_root} is not a folder. Give --image-root the one that holds the photos.")
        if root.is_relative_to(path.parent):  # then the data can be moved as a whole
            root = root.relative_to(path.parent)
        return dataclasses.replace(options, image_root=os.fspath(root))

    def with_saved(self, source: Path) -> "ReadOptions":
        """Complete these options with those that were saved for a dataset. A given choice overrides a saved one."""
        path = find_sidecar(source, _FILE_NAME)
        if path is None:
            return self
        try:
            saved = read_record(ReadOptions, json.loads(read_text(path)), str(path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise CzslError(f"{path} is not valid JSON. Delete it, and give its options again.") from error
        given = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(saved, **given)

    def save(self, source: Path) -> None:
        """Save these options with a dataset for later commands, if they change anything."""
        options = self.with_saved(source)
        if options != ReadOptions().with_saved(source):
            path = write_sidecar(source, _FILE_NAME, to_json(options).encode())
            log.info("Saved how to read the data in %s", path)
