"""The part of a file that one latent is made from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Window:
    """`frames` frames from `start`, `step` apart, resized to cover `height` × `width` and centre-cropped."""

    unit: str  # of start and step: "seconds" or "frames"
    start: float
    step: float
    frames: int
    height: int
    width: int

    @classmethod
    def of(cls, row: Any) -> "Window":
        """From a row of the samples table."""
        return cls(row.unit, row.start, row.step, row.frames, row.height, row.width)
