"""Type aliases that every package uses."""

import os
from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
StrPath = str | os.PathLike[str]
NamedPair = tuple[str, str]  # (state, object), such as ("sliced", "apple")
Kind = Literal["state", "object"]
# In the closed world only the listed pairs can be predicted. In the open world, any state with any object can.
World = Literal["closed", "open"]
