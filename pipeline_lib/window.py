"""The part of a file that one latent is made from."""

import math
from dataclasses import dataclass
from typing import Any

CROP_COLUMNS = ("crop_top", "crop_bottom", "crop_left", "crop_right")
WINDOW_COLUMNS = ("unit", "start", "step", "frames", "height", "width", *CROP_COLUMNS, "until", "corrections")
NO_CROP = (0, 0, 0, 0)
ON_SHOW = 0.0
"""As a window's `until`: it takes the frames on show, as in release 1. A plan gives it where those are the nearest."""


@dataclass(frozen=True)
class Window:
    """`frames` frames from `start`, `step` apart; less `crop`, resized to cover `height` × `width`, and centred."""

    unit: str  # of start and step: "seconds" or "frames"
    start: float
    step: float
    frames: int
    height: int
    width: int
    crop: tuple[int, int, int, int] = NO_CROP  # displayed pixels off the top, bottom, left and right
    until: float = math.inf  # in seconds: its clip's end, or ON_SHOW
    corrections: str = ""  # its file's; see `MediaInfo`

    @classmethod
    def of(cls, row: Any) -> "Window":
        """From a row of the samples table."""
        crop = row.crop_top, row.crop_bottom, row.crop_left, row.crop_right
        return cls(row.unit, row.start, row.step, row.frames, row.height, row.width, crop, row.until, row.corrections)
