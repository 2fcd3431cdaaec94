"""The size of a camera's frames."""

import re
from dataclasses import dataclass

from czsl_core.errors import CzslError
from czsl_core.limits import MAX_FRAME_SIDE


@dataclass(frozen=True)
class FrameSize:
    """The size of a camera's frames, in pixels. Each side is from 1 to `MAX_FRAME_SIDE`."""

    width: int
    height: int

    def __post_init__(self) -> None:
        if not all(1 <= side <= MAX_FRAME_SIDE for side in (self.width, self.height)):
            raise CzslError(f"A frame's sides must be from 1 to {MAX_FRAME_SIDE}, not {self}.")

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def parse(cls, text: str) -> "FrameSize":
        """Read a width and a height, such as `1920x1080`."""
        match = re.fullmatch(r"(\d{1,9})x(\d{1,9})", text)
        if match is None:
            raise CzslError(f"A frame size is a width and a height, such as 1920x1080, not '{text}'.")
        return cls(int(match[1]), int(match[2]))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of an RGB frame's array."""
        return self.height, self.width, 3
