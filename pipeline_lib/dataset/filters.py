"""From a file's measures and the thresholds to its clips: cut, cropped, scored and judged."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline_lib.config.schema import Curate
from pipeline_lib.dataset.duplicates import fingerprint
from pipeline_lib.dataset.frame_stats import LONGEST_SIDE, Measures, Transition
from pipeline_lib.dataset.reasons import ReasonCode
from pipeline_lib.window import NO_CROP, TIME_SLACK_S

_STRAIGHT = 0.5  # the share of a line that must be lit, in some frame, for the black beside it to be a bar
_PIXEL_SLACK = 0.25
_MIN_REMAINING = 0.2  # of each side; a cinema film in a phone's frame has 0.23


class Clip(NamedTuple):
    start: float
    end: float
    first_frame: int
    frames: int
    reason: str
    crop_top: int = 0
    crop_bottom: int = 0
    crop_left: int = 0
    crop_right: int = 0
    motion: float = math.nan
    sharpness: float = math.nan
    highlights: float = math.nan
    shadows: float = math.nan


def clips_of(file: Any, measures: Measures, settings: Curate) -> Iterator[tuple[Clip, np.ndarray | None]]:
    """The clips of a row of the files table, which has a `start` and an `end`. A kept one has a fingerprint."""
    frames = measures.frames
    damaged = ReasonCode.UNDECODABLE.reason(f": {measures.problem}")
    if not len(frames):
        yield Clip(file.start, file.end, 0, file.frames, damaged), None
        return
    first = max(0, int(np.searchsorted(frames["time"], file.start + TIME_SLACK_S, "right")) - 1)
    stop = max(first + 1, int(np.searchsorted(frames["time"], file.end - TIME_SLACK_S)))
    part = frames[first:stop]
    begins = part["decodes"][1:] != part["decodes"][:-1]
    transition = part["transition"]
    if not (settings.split_scenes and settings.drop_transitions):
        transition = np.full_like(transition, Transition.NONE)
    begins |= transition[1:] != transition[:-1]
    if settings.split_scenes:
        begins |= (part["cut"][1:] >= settings.cut_threshold) & (transition[1:] == Transition.NONE)
    bounds = [first, *(first + 1 + np.flatnonzero(begins)).tolist(), stop]
    # A shot that only fades in or out is still its file's one scene, however short.
    has_scenes = np.count_nonzero(transition[np.array(bounds[:-1]) - first] == Transition.NONE) > 1
    usual_crop = _bars(part[transition == Transition.NONE], file, settings) if has_scenes else NO_CROP
    for begin, end in pairwise(bounds):
        own = frames[begin:end]
        start_s = file.start if begin == first else float(own["time"][0])
        end_s = file.end if end == stop else float(frames["time"][end])
        if not own["decodes"][0]:
            yield Clip(start_s, end_s, begin, len(own), damaged), None
            continue
        if kind := transition[begin - first]:
            reason = ReasonCode.TRANSITION.reason(f": a {Transition(kind).name.lower()}")
            yield Clip(start_s, end_s, begin, len(own), reason), None
            continue
        # A dark scene may not show the bars that the rest of its film does.
        top, bottom, left, right = np.maximum(_bars(own, file, settings), usual_crop).tolist()
        clip = Clip(start_s, end_s, begin, len(own), "", top, bottom, left, right, *_scores(own, begin))
        is_sliver = has_scenes and end_s - start_s < settings.min_seconds - TIME_SLACK_S
        reason = ReasonCode.SLIVER.value if is_sliver else _drop_reason(clip, settings)
        yield clip._replace(reason=reason), None if reason else fingerprint(own, start_s, end_s)


def _scores(frames: np.ndarray, first: int) -> tuple[float, float, float, float]:
    """Motion, sharpness, highlights and shadows."""
    moved = frames["motion"][1:]
    within = moved[frames["compared_with"][1:] >= first]
    if len(within):
        motion = float(within.mean())
    elif len(moved):
        motion = float(moved.mean())
    else:
        motion = math.nan
    sharpness, highlights, shadows = (
        float(np.sort(frames[name])[len(frames) // 2]) for name in ("sharpness", "highlights", "shadows")
    )
    return round(motion, 6), round(sharpness, 4), round(highlights / 255, 4), round(shadows / 255, 4)


def _drop_reason(clip: Clip, settings: Curate) -> str:
    if settings.drop_dark and clip.highlights < settings.min_highlights:
        return "too dark (curate.min_highlights)"
    if settings.drop_bright and clip.shadows > settings.max_shadows:
        return "too bright (curate.max_shadows)"
    if settings.drop_static and clip.motion < settings.min_motion:
        return "static (curate.min_motion)"
    if settings.drop_blurred and clip.sharpness < settings.min_sharpness:
        return "blurred (curate.min_sharpness)"
    return ""


def _bars(frames: np.ndarray, file: Any, settings: Curate) -> tuple[int, ...]:
    """The black bars at the top, bottom, left and right, in displayed pixels.

    A bar is black in every frame, and ends in a straight edge or has a twin that does.
    """
    frames = frames[frames["decodes"] & (frames["dark"][:, 0] < 255)]
    if not settings.crop_bars or not len(frames):
        return NO_CROP
    dark = frames["dark"].min(0).astype(int)
    if not dark.any():
        return NO_CROP
    scale = max(1, max(file.height, file.width) / LONGEST_SIDE)
    sides = np.array([file.height, file.height, file.width, file.width]) / scale
    left = 1 - (dark + dark[[1, 0, 3, 2]]) / sides  # the share of each side that is within the bars
    lit = np.where(frames["dark"] <= dark + 1, frames["edge"], 0).max(0) / 255 / left[[2, 3, 0, 1]]
    straight = lit >= _STRAIGHT
    twinned = abs(dark - dark[[1, 0, 3, 2]]) <= 2
    # On all four sides, only a centred frame is bars; anything else is a thing on a black ground.
    if (left < _MIN_REMAINING).any() or (dark.all() and not (straight.all() and twinned.all())):
        return NO_CROP
    is_bar = (straight | (twinned & straight[[1, 0, 3, 2]])) & (dark >= settings.min_bar * sides) & (dark > 0)
    # The first lit line may be part bar: shrinking mixes the two, and compression lets colour bleed.
    blend = [np.median(frames["blend"][frames["dark"][:, side] == dark[side], side]) / 255 for side in range(4)]
    thickness = np.ceil((dark + np.array(blend)) * scale - (_PIXEL_SLACK if scale > 1 else 0.5))
    return tuple(np.where(is_bar, thickness, 0).astype(int).tolist())
