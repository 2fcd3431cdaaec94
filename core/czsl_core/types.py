"""Type aliases that every package uses."""

import os
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any  # the command line reads this module before it may import numpy
StrPath = str | os.PathLike[str]
NamedPair = tuple[str, str]  # (state, object), such as ("sliced", "apple")
Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels
Kind = Literal["state", "object"]
# The part of an answer that is acted on.
Decide = Literal["pair", "state", "object"]
# In the closed world only the listed pairs can be predicted. In the open world, any state with any object can.
World = Literal["closed", "open"]
