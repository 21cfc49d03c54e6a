"""Find fades, dissolves and wipes, in small grey pictures from the one decoding pass.

A transition differs from motion only over its whole length, so each kind is sought in two steps. A cheap signal
proposes spans, and then the pictures of each must show that no motion or change of light explains it.
A false transition is worse than a missed one; `python -m tests.survey_transitions` counts both.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from pipeline_lib.dataset.frame_stats import Transition

_SIDE = 64  # of the pictures, whatever their shape was
_BLACK = 20  # the highest level of a bar or a blank frame; with a wrong range tag they are at 16
_LONGEST_S = 4.0
_HELD_FRAMES = 4096  # A longer video is searched in parts, which overlap by a quarter.
_MARGIN = 0.06  # of its length is added to each end of a dissolve or a wipe, which are faint there
_SAME_SPAN = 0.2  # Proposals count as one if their ends differ by this share of their length.
_MIN_DETAIL = 1.4  # levels
_CHANGED = 8  # levels
_MIN_CHANGED = 0.4  # a share of the picture
_MAX_ALIKE = 0.35  # the correlation of two shots' details


class Span(NamedTuple):
    """The last frame before a transition, and the first one after it."""

    before: int
    after: int

    @property
    def length(self) -> int:
        return self.after - self.before


class Proposals(NamedTuple):
    """Spans that may be transitions, as arrays of one length."""

    before: np.ndarray
    after: np.ndarray
    shapes: np.ndarray  # places in `_wipe_shapes`; 0 for a dissolve
    scores: np.ndarray


class TransitionMarker:
    """Takes the luma of each frame from `first` on, once the frame is measured, and fills in its `transition`."""

    def __init__(self, frames: np.ndarray, first: int) -> None:
        self._frames = frames
        self._first = first
        self._pictures: list[np.ndarray] = []

    def add(self, luma: np.ndarray) -> None:
        self._pictures.append(cv2.resize(luma, (_SIDE, _SIDE)))
        if len(self._pictures) == _HELD_FRAMES:
            self.finish()
            done = _HELD_FRAMES * 3 // 4
            self._first += done
            del self._pictures[:done]

    def finish(self) -> None:
        if len(self._pictures) < 3:
            return
        frames = self._frames[self._first : self._first + len(self._pictures)]
        pictures = _within_bars(np.stack(self._pictures))
        period_s = max(float(frames["time"][-1] - frames["time"][0]) / (len(frames) - 1), 1e-3)
        longest = round(_LONGEST_S / period_s)
        marks = frames["transition"]
        for span in _fades(frames, pictures):
            marks[span.before + 1 : span.after] = Transition.FADE
        for kind, find in [(Transition.DISSOLVE, _dissolves), (Transition.WIPE, _wipes)]:
            for span in find(pictures, longest):
                if not (marks[span.before + 1 : span.after] == Transition.FADE).any():
                    margin = round(_MARGIN * span.length)
                    marks[max(0, span.before - margin) : span.after + margin + 1] = kind


def _within_bars(pictures: np.ndarray) -> np.ndarray:
    lit = pictures.max(0) > _BLACK
    rows = np.flatnonzero(lit.any(1))
    columns = np.flatnonzero(lit.any(0))
    if min(len(rows), len(columns)) < _SIDE // 8 or len(rows) == len(columns) == _SIDE:
        return pictures
    inside = pictures[:, rows[0] + 1 : rows[-1], columns[0] + 1 : columns[-1]]
    return np.stack([cv2.resize(picture, (_SIDE, _SIDE)) for picture in inside])


def _lengths(longest: int, step: float) -> np.ndarray:
    """The lengths to try, in frames. Each is about `step` times the last."""
    lengths = []
    length = 4
    while length <= longest:
        lengths.append(length)
        length = max(length + 1, round(length * step))
    return np.array(lengths, int)


def _confirmed(proposals: Proposals, confirms: Callable[[Span, int], bool]) -> Iterator[Span]:
    """The proposals that `confirms` accepts, given a span and its shape. They are tried with the best first."""
    before, after, shapes, scores = proposals
    waiting = np.argsort(-scores, kind="stable")
    while len(waiting):
        span = Span(int(before[waiting[0]]), int(after[waiting[0]]))
        shape = int(shapes[waiting[0]])
        if confirms(span, shape):
            yield span
            shared = np.minimum(after[waiting], span.after) - np.maximum(before[waiting], span.before)
            is_around = (shared >= 0.8 * span.length) & (after[waiting] - before[waiting] > 1.5 * span.length)
            # Half of a straight wipe may pass for a wipe of another shape.
            is_settled = (shared > 0) & ~(is_around & (shapes[waiting] != shape))
        else:
            apart = abs(before[waiting] - span.before) + abs(after[waiting] - span.after)
            is_settled = (apart <= _SAME_SPAN * span.length) & (shapes[waiting] == shape)
        waiting = waiting[~is_settled]


def _detail(picture: np.ndarray) -> np.ndarray:
    """A band-pass of a picture: without noise, or the broad shading in which unrelated pictures are often alike."""
    levels = picture.astype(np.float32)
    return cv2.GaussianBlur(levels, (7, 7), 1.1) - cv2.GaussianBlur(levels, (19, 19), 3.3)


def _is_flat(picture: np.ndarray) -> bool:
    """Whether a picture has too little detail to show motion, like a wall or the sky."""
    return bool(np.median(abs(_detail(picture))) < _MIN_DETAIL)


def _are_two_shots(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether much of two pictures differs, and so do their edges, which a change of light leaves in place."""
    changed = np.count_nonzero(cv2.absdiff(first, second) > _CHANGED) / first.size
    return bool(changed >= _MIN_CHANGED) and abs(_correlation(_detail(first), _detail(second))) <= _MAX_ALIKE


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two results of `_detail`, whose means are about 0."""
    return float(np.vdot(first, second)) / max(cv2.norm(first) * cv2.norm(second), 1e-6)


# Fades. A frame's depth is how far its levels reach from black, or from white.
_NEARLY_BLANK = 100  # A short fade may skip its blank frame, and come only this near.
_MIN_DEPTH = 40  # that a fade adds
_MIN_CONTRAST = 5  # the standard deviation of the shot's levels
_LEVELLED = 0.25  # A fade is over once its pace is this share of what it was...
_PACE_S = 0.15  # ...for this long.
_LARGEST_STEP = 0.75  # of the whole change; more in one frame is a cut
_OUT_OF_STEP = 0.09  # how far the mean and the contrast may stray from the depth, as shares of their rise


def _fades(frames: np.ndarray, pictures: np.ndarray) -> Iterator[Span]:
    """The spans of fades, each with the blank frames that it leads from or to."""
    times = frames["time"]
    for depth in (frames["highlights"].astype(int), 255 - frames["shadows"].astype(int)):
        if depth.min() > _NEARLY_BLANK or np.ptp(depth) < _MIN_DEPTH:
            continue
        around = np.pad(depth, 2, constant_values=255)
        nearest = np.sort([around[1:-3], around[3:-1]], 0)
        further = np.minimum(around[:-4], around[4:])
        is_dip = (depth <= nearest[0]) & (depth < 0.8 * nearest[1]) & (depth < 0.6 * further)
        is_blank = (depth <= _BLACK) | (is_dip & (depth <= _NEARLY_BLANK))
        for first, stop in np.flatnonzero(np.diff(is_blank, prepend=False, append=False)).reshape(-1, 2).tolist():
            blankest = first + np.flatnonzero(depth[first:stop] <= depth[first:stop].min() + 2)
            low = int(blankest[0])
            high = int(blankest[-1])
            fade_out = _fade_length(depth[low::-1], pictures[low::-1], times[low] - times[low::-1])
            fade_in = _fade_length(depth[high:], pictures[high:], times[high:] - times[high])
            if fade_out or fade_in:
                before = low - (fade_out or _brief_rise(depth[low::-1]))
                after = high + (fade_in or _brief_rise(depth[high:]))
                yield Span(before, after)


def _brief_rise(depth: np.ndarray) -> int:
    """The frames to mark on the other side of a fade's blank frames, which may be too quick to show as a fade."""
    return 2 if len(depth) > 2 and depth[1] < 0.95 * depth[2] else 1


def _fade_length(depth: np.ndarray, pictures: np.ndarray, seconds: np.ndarray) -> int:
    """The frames from the first, which is blank, to the shot at full strength; 0 if that is no fade."""
    if len(depth) < 3 or depth[0] > _BLACK + 1.3 * np.diff(depth[:3]).max():
        return 0
    stop = int(np.searchsorted(seconds, _LONGEST_S + 2 * _PACE_S))
    risen = depth[:stop] - depth[0]
    seconds = seconds[:stop]
    coming = np.maximum(np.interp(seconds + _PACE_S, seconds, risen), np.append(risen[1:], 0)) - risen
    is_over = (coming * seconds <= _LEVELLED * _PACE_S * risen) & (risen >= _MIN_DEPTH / 2)
    end = int(is_over.argmax())
    while end + 1 < stop and (risen[end + 1] - risen[end]) * end > _LEVELLED * risen[end] > 0:
        end += 1
    if risen[end] < max(_MIN_DEPTH, depth[0]) or seconds[end] > _LONGEST_S + _PACE_S:
        return 0
    strength = risen[: end + 1] / risen[end]
    if np.diff(strength).max() > _LARGEST_STEP or np.diff(strength).min() < -0.1:
        return 0
    # A thing that enters a blank picture raises its depth too, but not its mean and its contrast in step with that.
    mean = pictures[: end + 1].mean((1, 2))
    contrast = pictures[: end + 1].std((1, 2))
    if depth[0] > _BLACK and (_is_flat(pictures[end]) or contrast[0] * depth[end] < contrast[end] * depth[0] / 2):
        return 0  # A frame that is not quite blank must show the shot, faintly.
    for levels in (abs(mean - mean[0]), contrast - contrast[0]):
        if levels[-1] < _MIN_CONTRAST or abs(levels / levels[-1] - strength).mean() > _OUT_OF_STEP:
            return 0
    return end


# Dissolves. Two unrelated pictures, mixed a to 1 - a, have a² and (1 - a)² of their edges' energy, however they move.
_MIN_ENERGY = 2.0  # in squared levels
_ENERGY_ERROR = 0.16  # the root mean square of the log of the energy over what is expected
_SLOW_FRAMES = 40
_SLOW_ENERGY_ERROR = 0.2  # In a longer dissolve, the shots' own energy drifts more.
_BLOCK = 24
_BLOCK_PLACES = (8, 20, 32)
_MIN_MIXED = 0.095  # Plain footage seldom passes 0.08.


def _dissolves(pictures: np.ndarray, longest: int) -> Iterator[Span]:
    energy = np.array([_edge_energy(picture) for picture in pictures], np.float32) + _MIN_ENERGY
    lengths = _lengths(longest, 1.12)
    before, which = np.nonzero(np.arange(len(energy))[:, None] + lengths < len(energy))
    length = lengths[which]
    inner = np.rint(np.linspace(1 / 8, 7 / 8, 7)[:, None] * length).astype(int).clip(1, length - 1)
    mix = inner / length
    expected = (1 - mix) ** 2 * energy[before] + mix**2 * energy[before + length]
    error = np.sqrt((np.log(energy[before + inner] / expected) ** 2).mean(0))
    fits = error < np.where(length < _SLOW_FRAMES, _ENERGY_ERROR, _SLOW_ENERGY_ERROR)
    proposals = Proposals(before[fits], (before + length)[fits], np.zeros(fits.sum(), int), -error[fits])
    return _confirmed(proposals, lambda span, _: _is_dissolve(pictures, span))


def _edge_energy(picture: np.ndarray) -> float:
    smooth = cv2.GaussianBlur(picture, (5, 5), 0)
    down = cv2.norm(smooth[3:], smooth[:-3])
    across = cv2.norm(smooth[:, 3:], smooth[:, :-3])
    return (down**2 + across**2) / smooth.size


def _is_dissolve(pictures: np.ndarray, span: Span) -> bool:
    if not _are_two_shots(pictures[span.before], pictures[span.after]):
        return False
    # Some way into a dissolve each shot still dominates, and it has less far to move to the middle.
    far = _mixture(pictures, span, inset=0.2)
    return far >= _MIN_MIXED / 2 and (far + _mixture(pictures, span, inset=0.3)) / 2 >= _MIN_MIXED


def _mixture(pictures: np.ndarray, span: Span, inset: float) -> float:
    """How much better blocks of the middle picture match a sum of blocks from both sides than one alone.

    It is 0.5 for an even mixture of static pictures. A picture that is blurred or dimmed matches either side alone.
    """
    frames = int(inset * span.length)
    first = _detail(pictures[span.before + frames])
    last = _detail(pictures[span.after - frames])
    even = np.clip(first.std() / (first.std() + last.std() + 1e-6), 0.43, 0.57)  # towards the fainter shot
    middle = _detail(pictures[span.before + round(even * span.length)])
    mixed = []
    for top in _BLOCK_PLACES:
        for left in _BLOCK_PLACES:
            block = middle[top : top + _BLOCK, left : left + _BLOCK]
            one = _best_match(block, first)
            other = _best_match(block, last)
            p = _correlation(block, one)
            q = _correlation(block, other)
            r = _correlation(one, other)
            explained = (p**2 + q**2 - 2 * p * q * r) / max(1 - r**2, 1e-3)  # R² of the regression on both
            mixed.append(explained * (explained - max(p, q) ** 2))
    return float(np.mean(mixed))


def _best_match(block: np.ndarray, picture: np.ndarray) -> np.ndarray:
    left, top = cv2.minMaxLoc(cv2.matchTemplate(picture, block, cv2.TM_CCORR_NORMED))[3]
    return picture[top : top + _BLOCK, left : left + _BLOCK]


# Wipes. The picture is divided into strips along the edge, and each changes far more while the edge crosses it.
_STRIPS = 16
_CELL = 4
_REPEATED = 3  # levels; no cell of a repeated frame changes by more
_MIN_BURST = 0.55  # the log of a strip's change over what is usual, in each quarter of the way
_MIN_SLOW_BURST = 0.25
_MIN_UNEXPLAINED = 3.5  # how many times more change is left after motion compensation at the edge than beside it
_QUICK_FRAMES = 12
_MIN_UNEXPLAINED_IF_QUICK = 5.5  # Optical flow loses a thing that passes in fewer frames.


@cache
def _wipe_shapes() -> np.ndarray:
    """[shapes, side, side]: the share of a wipe's length at which its edge reaches each pixel; then each reversed."""
    y, x = (np.indices((_SIDE, _SIDE)) + 0.5) / _SIDE
    straight = [x, y, (x + y) / 2, (x + 1 - y) / 2]
    corners = [np.maximum(across, down) for across in (x, 1 - x) for down in (y, 1 - y)]
    centred = [abs(2 * x - 1), abs(2 * y - 1), np.hypot(x - 0.5, y - 0.5) * 2**0.5]
    shapes = np.stack(straight + corners + centred)
    return np.concatenate([shapes, 1 - shapes])


@cache
def _strip_weights() -> np.ndarray:
    """[strips, shapes, cells], which averages cells over each strip. The reversed shapes are left out."""
    forwards, _ = np.split(_wipe_shapes(), 2)
    is_in = (forwards * _STRIPS).astype(int) == np.arange(_STRIPS)[:, None, None, None]
    cells = _SIDE // _CELL
    pixels = is_in.reshape(-1, cells, _CELL, cells, _CELL).sum((2, 4)).reshape(_STRIPS, -1, cells**2)
    return (pixels / pixels.sum(2, keepdims=True)).astype(np.float32)


def _wipes(pictures: np.ndarray, longest: int) -> Iterator[Span]:
    cells = cv2.resize(pictures.reshape(-1, _SIDE), None, fx=1 / _CELL, fy=1 / _CELL, interpolation=cv2.INTER_AREA)
    steps = abs(np.diff(cells.reshape(len(pictures), -1).astype(np.float32), axis=0))
    moving = np.flatnonzero(steps.max(1) > _REPEATED)  # Repeats would halt the edge.
    lengths = _lengths(min(longest, len(moving)), 1.06)
    if not len(lengths):
        return
    # Not a matrix product, for which every worker would start a thread on every core.
    change = np.log1p(np.einsum("tc,ksc->tks", steps[moving], _strip_weights()))
    burst = change - _moving_average(change, 2 * max(3, longest // 10) + 1)
    burst -= np.sort(burst, 1)[:, _STRIPS // 2, None]  # what all strips share is the camera's doing
    burst = np.concatenate([burst, burst[:, ::-1]], 2)

    is_slow = lengths >= 2 * _STRIPS  # The edge then stays in each strip for several frames, and stands out less.
    quick = _edge_paths(burst, lengths[~is_slow], _MIN_BURST)
    slow = _edge_paths(_moving_average(burst, 3), lengths[is_slow], _MIN_SLOW_BURST)
    proposals = Proposals(*map(np.concatenate, zip(quick, slow, strict=True)))
    distinct = pictures[np.append(moving, moving[-1] + 1)]
    for span in _confirmed(proposals, lambda span, shape: _is_wipe(distinct, span, _wipe_shapes()[shape])):
        before = int(moving[span.before])
        after = int(moving[span.after - 1]) + 1
        if after - before <= longest:
            yield Span(before, after)


def _moving_average(values: np.ndarray, steps: int) -> np.ndarray:
    return cv2.blur(values.reshape(len(values), -1), (1, steps)).reshape(values.shape)


def _edge_paths(burst: np.ndarray, lengths: np.ndarray, threshold: float) -> Proposals:
    """The paths of an edge that meet a burst in every strip. `burst` is [steps, strips, shapes]."""
    midway, shape = np.nonzero(burst[:, _STRIPS // 2] > threshold)
    crossings = ((np.arange(_STRIPS) + 0.5) / _STRIPS * lengths[:, None]).astype(int)
    first = midway[:, None] - crossings[:, _STRIPS // 2]
    seed, which = np.nonzero((first >= 0) & (first + lengths <= len(burst)))
    first = first[seed, which]
    shape = shape[seed]
    score = np.zeros(len(seed))
    for strips in np.arange(_STRIPS).reshape(4, -1):
        quarter = burst[first[:, None] + crossings[:, strips][which], strips, shape[:, None]].mean(1)
        goes_on = quarter > threshold
        first = first[goes_on]
        which = which[goes_on]
        shape = shape[goes_on]
        score = (score + quarter)[goes_on]
    return Proposals(first, first + lengths[which], shape, score)


def _is_wipe(pictures: np.ndarray, span: Span, reached: np.ndarray) -> bool:
    """Whether the edge uncovers what no motion brings there. The edge of a thing that passes moves with the thing."""
    first = pictures[span.before]
    last = pictures[span.after]
    if not _are_two_shots(first, last) or _is_flat(first) or _is_flat(last):
        return False
    apart = max(1, round(span.length / 12))
    threshold = _MIN_UNEXPLAINED if span.length >= _QUICK_FRAMES else _MIN_UNEXPLAINED_IF_QUICK
    at_edge = []
    beside = []
    for at in dict.fromkeys(round(share * (span.length - apart)) for share in (0.5, 0.33, 0.67, 0.16, 0.84)):
        unexplained = _unexplained(pictures[span.before + at], pictures[span.before + at + apart])
        behind = at / span.length - reached
        ahead = reached - (at + apart) / span.length
        sides = [unexplained[(away > 0.05) & (away < 0.3)] for away in (behind, ahead)]
        at_edge.append(unexplained[(behind <= 0) & (ahead <= 0)].mean())
        beside.append(max(side.mean() for side in sides if side.size))
        if np.mean(at_edge / np.add(beside, 1)) < threshold / 2:
            return False
    # A thing that passes was on its way before, or goes on afterwards.
    for at in (span.before - 1 - apart, span.after + 1):
        if 0 <= at < len(pictures) - apart:
            outside = _unexplained(pictures[at], pictures[at + apart]).mean()
            beside = [max(each, outside) for each in beside]
    return bool(np.median(at_edge / np.add(beside, 1)) >= threshold)


def _unexplained(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Each pixel's change that is left after motion compensation."""
    matcher = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    matcher.setFinestScale(1)
    sources = matcher.calc(later, earlier, None) + np.indices(later.shape, np.float32)[::-1].transpose(1, 2, 0)
    moved = cv2.remap(earlier, sources[..., 0], sources[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return np.minimum(cv2.absdiff(later, moved), cv2.absdiff(later, earlier))
