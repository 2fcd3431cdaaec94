"""Type aliases that every package uses."""

import os
from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
StrPath = str | os.PathLike[str]
NamedPair = tuple[str, str]
Kind = Literal["state", "object"]
World = Literal["closed", "open"]
