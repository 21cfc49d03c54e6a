"""The demo's footage, moving shapes, and a judge that reads colour, shape and direction from pixels."""

from itertools import product
from pathlib import Path

import numpy as np

from pipeline_lib.console import say
from pipeline_lib.fileio import atomic, locked

COLOURS = {"red": (230, 50, 50), "green": (50, 210, 70), "blue": (60, 90, 240), "yellow": (235, 220, 50)}
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # as (y, x)
SHAPES = ("circle", "square")

PROMPTS = {
    f"a {colour} {SHAPES[(row + column) % 2]} moving {direction}": (colour, direction)
    for (row, colour), (column, direction) in product(enumerate(COLOURS), enumerate(DIRECTIONS))
}

_BACKGROUND = 20
_RADIUS_PX = 12
_SPEED_PX = 4
_FRAMES = 9
_FPS = 8
_LANES = 8  # Clips of one caption go side by side, so that none is another's duplicate.
_SIZES = [(64, 64)] * _LANES + [(64, 112)]  # one clip of each per caption
_MIN_TRAVEL_PX = 8
_MAX_OFFSET_PX = 6
_LIT = 110
_HALF_LIT = 125  # halfway from the background to the brightest channel of any colour
_MIN_OVERLAP = 0.8


def ensure_demo(folder: Path, lock_file: Path) -> None:
    """Write the footage unless it is there."""
    with locked(lock_file, "Another run is writing the demo's footage; waiting for it."):
        if not (folder.is_dir() and any(folder.iterdir())):
            say("Writing the demo's footage")
            with atomic(folder) as partial:
                _write(partial)


def _write(folder: Path) -> None:
    import imageio.v3 as iio  # Only the first run needs these.

    from pipeline_lib.media.write import write_mp4

    rng = np.random.default_rng(0)
    for colour, shape in product(COLOURS, SHAPES):
        for direction, (number, size) in product(DIRECTIONS, enumerate(_SIZES)):
            path = folder / f"{colour}-{shape}-{direction}-{number}.mp4"
            write_mp4(path, draw(colour, shape, direction, size, rng, number % _LANES), _FPS)
            path.with_suffix(".txt").write_text(f"a {colour} {shape} moving {direction}\n")
        for direction in ("left", "up"):
            path = folder / f"{colour}-{shape}-still-{direction}.png"
            iio.imwrite(path, draw(colour, shape, direction, _SIZES[0], rng)[_FRAMES // 2])
            path.with_suffix(".txt").write_text(f"a {colour} {shape}\n")


def draw(
    colour: str, shape: str, direction: str, size: tuple[int, int], rng: np.random.Generator, lane: int | None = None
) -> np.ndarray:
    """uint8 [T, H, W, 3] of one shape that stays in view."""
    heading = np.array(DIRECTIONS[direction])
    margin = _RADIUS_PX + np.abs(heading) * _SPEED_PX * (_FRAMES // 2)
    place = rng.random(2)
    if lane is not None:
        place = np.where(heading, place, (lane + 0.25 + place / 2) / _LANES)
    middle = margin + place * (np.array(size) - 2 * margin)
    centres = middle + heading * _SPEED_PX * (np.arange(_FRAMES)[:, None] - _FRAMES // 2)
    offsets = np.indices(size) + 0.5 - centres[:, :, None, None]
    distance = np.linalg.norm(offsets, ord=2 if shape == "circle" else np.inf, axis=1)
    cover = np.clip(_RADIUS_PX + 0.5 - distance, 0, 1)[..., None]
    return np.rint(_BACKGROUND + cover * (np.array(COLOURS[colour]) - _BACKGROUND)).astype(np.uint8)


def judge(frames: np.ndarray) -> tuple[str | None, str | None]:
    """The colour and direction seen in uint8 [T, H, W, 3]; None where there is none to see."""
    lit = frames.max(-1) > _LIT
    if not (lit[0].any() and lit[-1].any()):
        return None, None
    seen = frames[lit].mean(0)
    colour = min(COLOURS, key=lambda name: float(np.linalg.norm(seen - COLOURS[name])))
    travel = np.argwhere(lit[-1]).mean(0) - np.argwhere(lit[0]).mean(0)
    direction = max(DIRECTIONS, key=lambda name: float(travel @ DIRECTIONS[name]))
    return colour, direction if travel @ DIRECTIONS[direction] >= _MIN_TRAVEL_PX else None


def judge_shape(frames: np.ndarray) -> str | None:
    """Whether the outline in uint8 [T, H, W, 3] is a circle's or a square's, over all frames; None if it is neither.

    Each frame is compared with both shapes at its own centre and area, so that size and place give nothing away.
    """
    overlaps = []
    for lit in frames.max(-1) > _HALF_LIT:
        if not lit.any():
            return None
        offsets = np.indices(lit.shape) - np.argwhere(lit).mean(0)[:, None, None]
        radius = np.linalg.norm(offsets, axis=0)
        rings = np.abs(offsets).max(0) + radius / 1000  # The radius only orders the pixels of one ring.
        ideals = [each <= np.sort(each, axis=None)[lit.sum() - 1] for each in (radius, rings)]
        overlaps.append([(ideal & lit).sum() / (ideal | lit).sum() for ideal in ideals])
    mean = np.mean(overlaps, axis=0)
    return SHAPES[mean.argmax()] if mean.max() >= _MIN_OVERLAP else None


def judge_continuation(frames: np.ndarray, real: np.ndarray) -> tuple[bool, bool]:
    """Whether the shape is within half its radius of the real one in every frame after the first, and of its colour."""
    lit = frames[1:].max(-1) > _LIT
    really_lit = real[1:].max(-1) > _LIT
    if not lit.any((1, 2)).all():
        return False, False
    offsets = [
        np.argwhere(ours).mean(0) - np.argwhere(theirs).mean(0) for ours, theirs in zip(lit, really_lit, strict=True)
    ]
    return bool(np.linalg.norm(offsets, axis=1).max() <= _MAX_OFFSET_PX), judge(frames[1:])[0] == judge(real)[0]
