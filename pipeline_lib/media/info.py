"""What is known of a media file."""

from dataclasses import dataclass, field

from pipeline_lib.errors import ReelmillError

Size = tuple[int, int]
"""Height and width, in pixels."""


class MediaError(ReelmillError):
    """A file that cannot be used. `reason` holds no path, so that it can go into a table."""

    def __init__(self, reason: str, path: object = None) -> None:
        super().__init__(reason if path is None else f"{path}: {reason}")
        self.reason = reason


def check_size(height: int, width: int, most_pixels: int) -> None:
    if height * width > most_pixels:
        raise MediaError(f"it is {width}×{height}, over {most_pixels:,} pixels a frame; shrink it")


@dataclass(frozen=True)
class MediaInfo:
    """Sizes are as displayed. An image has one frame and no duration."""

    is_image: bool
    width: int
    height: int
    frames: int
    duration: float
    # Seconds from one frame to the next, or 0 if that varies.
    period: float = field(default=0.0, compare=False)
    # What is done to its pixels that release 1 did not do, such as "deinterlaced". It is part of the store's keys.
    corrections: str = field(default="", compare=False)
