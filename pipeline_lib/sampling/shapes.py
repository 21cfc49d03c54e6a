"""The shapes that a model takes, and the height and width of a bucket."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """Frame counts are `frame_multiple`·k + 1, and sides are multiples of `size_multiple`."""

    frame_multiple: int
    size_multiple: int
    fixed_size: tuple[int, int] | None = None  # the only height and width, if there is just one
    stills: bool = True  # whether the model can train on images

    def sizes(self, resolution: int, aspects: Sequence[str]) -> dict[tuple[int, int], str]:
        """The sizes of a row of the bucket table, each with its aspect."""
        if self.fixed_size is None:
            return bucket_sizes(resolution, aspects, self.size_multiple)
        height, width = self.fixed_size
        unit = math.gcd(*self.fixed_size)
        return {self.fixed_size: f"{width // unit}:{height // unit}"}

    def frames_within(self, frames: int) -> int:
        """The largest frame count that the model takes, up to `frames`."""
        return frames - (frames - 1) % self.frame_multiple


def bucket_size(resolution: int, aspect: str, multiple: int) -> tuple[int, int]:
    """The height and width, in multiples of `multiple`, closest to the aspect and to resolution² but not above it."""
    across, down = map(float, aspect.split(":"))
    ratio = across / down
    cells = (resolution / multiple) ** 2

    def around(side: float) -> list[int]:
        return [min(max(1, rounded(side)), max(1, int(cells))) for rounded in (math.floor, math.ceil)]

    def error(size: tuple[int, int]) -> float:
        return abs(math.log(size[1] / size[0] / ratio)) + abs(math.log(size[0] * size[1] / cells))

    sizes = [(h, w) for h in around(math.sqrt(cells / ratio)) for w in around(math.sqrt(cells * ratio))]
    allowed = [(h, w) for h, w in sizes if h * w <= cells and (h == w or ratio != 1)]
    rows, columns = min(allowed or [(1, 1)], key=error)
    return rows * multiple, columns * multiple


def bucket_sizes(resolution: int, aspects: Sequence[str], multiple: int) -> dict[tuple[int, int], str]:
    """Each distinct size with its aspect. Where aspects round to one size, the nearest names it."""
    sizes: dict[tuple[int, int], list[tuple[float, str]]] = {}
    for aspect in aspects:
        across, down = map(float, aspect.split(":"))
        height, width = bucket_size(resolution, aspect, multiple)
        sizes.setdefault((height, width), []).append((abs(math.log(width / height * down / across)), aspect))
    return {size: min(names)[1] for size, names in sorted(sizes.items())}
