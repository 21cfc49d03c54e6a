"""Cut clips into windows, and list each window with every bucket that it can reach."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pipeline_lib.config.phases import Phase
from pipeline_lib.config.schema import Bucket, Buckets
from pipeline_lib.console import pluralize
from pipeline_lib.randomness import ids_of, scramble
from pipeline_lib.sampling.shapes import Grid
from pipeline_lib.tables import (
    CLIPS,
    SAMPLES,
    LazyTable,
    Rows,
    Spill,
    check_row_count,
    completed,
    content_ids,
    lazy,
    ranks_among_copies,
)
from pipeline_lib.window import CROP_COLUMNS, FRAME_FOLDER, ON_SHOW, SPEED_TOLERANCE, takes_those_on_show

_END_SLACK_S = 0.002  # Rounded durations must not add a frame.
_NUMBER_COLUMNS = (
    "start",
    "end",
    "is_image",
    "height",
    "width",
    "frames",
    "first_frame",
    "repeats",
    "period",
    *CROP_COLUMNS,
)
_ROWS_AT_ONCE = 2**17
_UNWEIGHTED = "no phase gives a weight to a bucket that it fits (train.phases)"
_TEXT_COLUMNS = ("source", "path", "sha256", "captions", "split", "corrections", "extra_inputs")


@dataclass(frozen=True)
class Plan:
    """The samples table, and what was left out of it."""

    table: LazyTable
    counts: dict[str, int]  # of clips, samples, and samples for validation
    # The source, path and reason of each clip that fits no bucket, and a video's times.
    dropped: list[dict[str, Any]]
    notes: dict[str, int]  # what happens to clips that the user may not expect -> how many

    @functools.cached_property
    def samples(self) -> pd.DataFrame:
        """The whole table, in memory."""
        return self.table.read()

    def summary(self) -> dict[str, Any]:
        return self.counts | {"rows": len(self.table), "notes": self.notes, "dropped": self.dropped}


@dataclass(frozen=True)
class _BucketFit:
    """How each clip would sit in one row of the bucket table."""

    bucket: Bucket
    large_enough: np.ndarray
    long_enough: np.ndarray
    sizes: np.ndarray  # [clips, 2]
    aspects: np.ndarray


def plan_samples(clips: Rows, buckets: Buckets, grid: Grid, phases: Sequence[Phase] = ()) -> Plan:
    """A row for each sample and each bucket that it can be assigned to, in any phase."""
    table = completed(lazy(clips), CLIPS)
    kept = table.filter(table["kept"])
    # Neither ids nor order depend on names. Copies go by their captions.
    content = content_ids(kept)
    kept = kept.assign(content=content, copy=ranks_among_copies(kept, content, kept["start"].to_numpy()))
    buckets = _usable(buckets, grid)
    samples = Spill(SAMPLES)
    counts = Counter[str]()
    notes = Counter[str]()
    dropped = []
    for batch in kept.batches([*_NUMBER_COLUMNS, *_TEXT_COLUMNS, "content", "copy"], kept.cuts(batches=1 / 4)):
        part = _plan_batch(batch, buckets, grid, phases, samples)
        counts.update(part.counts)
        notes.update(part.notes)
        dropped += part.dropped
    dropped.sort(key=lambda row: (row["source"], row["path"], row.get("start", 0)))
    unsorted = samples.finish()
    order = np.lexsort((unsorted["choice"], unsorted["sample_id"]))
    return Plan(unsorted.take(order), dict(counts), dropped, dict(+notes))


class _Planned(NamedTuple):
    """A batch of clips' share of a `Plan`."""

    counts: dict[str, int]
    dropped: list[dict[str, Any]]
    notes: dict[str, int]


def _plan_batch(every: pd.DataFrame, buckets: Buckets, grid: Grid, phases: Sequence[Phase], samples: Spill) -> _Planned:
    """Adds the clips' rows to `samples`. Texts are left out until then: they are most of the memory."""
    clips = every[[*_NUMBER_COLUMNS, "content"]].assign(
        row=np.arange(len(every)), has_rate=(every["corrections"] != FRAME_FOLDER).to_numpy(bool)
    )
    available, fits = _fits(clips, buckets, grid)
    reach = _reachable_buckets(fits, phases)
    window_frames = (reach * np.array([fit.bucket.frames for fit in fits])).max(1, initial=0)
    as_image = (window_frames == 1) & ~clips["is_image"].to_numpy()
    tiles = np.where(window_frames > 1, available // window_frames.clip(1), window_frames)
    clip_of, first_frame = _windows(tiles, buckets.max_windows)
    first_frame *= window_frames[clip_of]

    copy = every["copy"].to_numpy()
    start_ms = np.rint(clips["start"].to_numpy() * 1000)
    clips["clip_id"] = scramble(clips["content"].to_numpy(), start_ms, copy)
    ids = scramble(clips["content"].to_numpy()[clip_of], start_ms[clip_of], copy[clip_of], first_frame)
    repeats = np.where(every["split"] == "train", clips["repeats"], 1)[clip_of]
    fix = "lower buckets.max_windows or data.repeats, or have fewer rows in buckets.table"
    check_row_count(samples.rows + int(repeats @ reach.sum(1)[clip_of]), "the samples table would have at least", fix)
    window, repeat = _repeat_with_numbers(repeats)
    clip_of = clip_of[window]
    first_frame = first_frame[window]
    ids = np.where(repeat, scramble(ids[window], repeat), ids[window])
    choice = reach.cumsum(1, np.int16) - 1
    for column, fit in enumerate(fits):
        here = np.flatnonzero(reach[clip_of, column])
        for first in range(0, len(here), _ROWS_AT_ONCE):
            some = here[first : first + _ROWS_AT_ONCE]
            rows = _rows(clips, clip_of[some], first_frame[some], fit, buckets)
            texts = {name: every[name].array.take(clip_of[some]) for name in _TEXT_COLUMNS}
            samples.add(rows.assign(sample_id=ids[some], choice=choice[clip_of[some], column], **texts))

    unplaced = clips.assign(available=available, fits=_fits_any(fits))[window_frames == 0]
    names = every[["source", "path"]].take(unplaced["row"]).itertuples()
    dropped = []
    for name, clip in zip(names, unplaced.itertuples(), strict=True):
        reason = _UNWEIGHTED if clip.fits else why_no_bucket(clip, buckets, grid)
        entry = {"source": name.source, "path": name.path, "reason": reason}
        if clip.end:
            entry |= {"start": clip.start, "end": clip.end}
        dropped.append(entry)
    slow = (window_frames > 1) & (available > 1.05 * clips["frames"].to_numpy() + 1)
    reaches_image = reach[:, [fit.bucket.frames == 1 for fit in fits]].any(1)
    bucket_pixels = np.stack([fit.sizes.prod(1) for fit in fits], 1)
    shrinks = 2 * (reach * bucket_pixels).max(1, initial=0) < (clips["height"] * clips["width"]).to_numpy()
    notes = {
        "clips that lose over half their pixels in their largest bucket (buckets.table)": shrinks & (window_frames > 0),
        "videos that keep_prob turns into an image in some epochs (buckets.table)": reaches_image & (window_frames > 1),
        "videos that fill no video bucket and give one image (buckets.table)": as_image,
        "clips with more windows than are used (buckets.max_windows)": tiles > buckets.max_windows,
        "clips of a lower frame rate, whose frames repeat (buckets.fps)": slow,
        "exact copies of another file, trained on once per copy": (copy > 0) & (window_frames > 0),
    }
    counts = {
        "clips": len(np.unique(clip_of)),
        "samples": len(clip_of),
        "held_out_samples": int((every["split"] == "holdout").to_numpy()[clip_of].sum()),
    }
    return _Planned(counts, dropped, {note: int(flags.sum()) for note, flags in notes.items()})


def clip_buckets(clips: pd.DataFrame, buckets: Buckets, grid: Grid, phases: Sequence[Phase] = ()) -> pd.DataFrame:
    """For any clip: its `clip_id`, and the `frames`, `height` and `width` of its first bucket, or a `reason`."""
    own = clips[list(_NUMBER_COLUMNS)].assign(has_rate=(clips["corrections"] != FRAME_FOLDER).to_numpy(bool))
    available, fits = _fits(own, buckets, grid)
    reach = _reachable_buckets(fits, phases)
    shapes = np.stack([np.insert(fit.sizes, 0, fit.bucket.frames, axis=1) for fit in fits], 1)
    found = pd.DataFrame(shapes[np.arange(len(own)), reach.argmax(1)], columns=["frames", "height", "width"])
    found["reason"] = ""
    is_unplaced = ~reach.any(1)
    unplaced = own.assign(available=available, fits=_fits_any(fits))[is_unplaced].itertuples()
    found.loc[is_unplaced, "reason"] = [
        _UNWEIGHTED if clip.fits else why_no_bucket(clip, _usable(buckets, grid), grid) for clip in unplaced
    ]
    # An exact copy of another file has another id, and is given the first one's here.
    start_ms = np.rint(own["start"].to_numpy() * 1000)
    return found.assign(clip_id=scramble(ids_of(clips["sha256"]), start_ms, np.zeros(len(own), np.int64)))


def _usable(buckets: Buckets, grid: Grid) -> Buckets:
    return buckets.model_copy(update={"table": [row for row in buckets.table if grid.stills or row.frames > 1]})


def _fits(clips: pd.DataFrame, buckets: Buckets, grid: Grid) -> tuple[np.ndarray, list[_BucketFit]]:
    """The frames that each clip can give, and how the clips sit in each bucket, the largest first."""
    available = _available_frames(clips, buckets)
    table = _largest_first(_usable(buckets, grid).table)
    return available, [_fit(clips, available, bucket, buckets, grid) for bucket in table]


def _largest_first(table: list[Bucket]) -> list[Bucket]:
    """Buckets by their pixels, but with every video bucket before any for images: motion is what is to be learned."""
    return sorted(table, key=lambda row: (row.frames > 1, row.resolution**2 * row.frames, row.frames), reverse=True)


def _available_frames(clips: pd.DataFrame, buckets: Buckets) -> np.ndarray:
    if buckets.frame_interval:
        return (clips["frames"].to_numpy() - 1) // buckets.frame_interval + 1
    seconds = (clips["end"] - clips["start"]).to_numpy()
    frames = np.ceil((seconds - _END_SLACK_S) * buckets.fps).astype(np.int64).clip(1)
    # A source a little slower than a multiple keeps its cadence, and so lasts for fewer frames than its time would.
    source_frames = clips["frames"].to_numpy()
    period = clips["period"].to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(period > 0, 1 / period, source_frames / seconds) / buckets.fps
        stride = np.rint(ratio).clip(1)
        is_slower = (ratio < stride - 1e-6) & (ratio >= stride * (1 - SPEED_TOLERANCE))
        frames = np.where(is_slower, np.minimum(frames, (source_frames - 1) // stride + 1), frames).astype(np.int64)
    return np.where((source_frames > 1) & clips["has_rate"], frames, source_frames.clip(1))


def _fit(clips: pd.DataFrame, available: np.ndarray, bucket: Bucket, buckets: Buckets, grid: Grid) -> _BucketFit:
    named = grid.sizes(bucket.resolution, buckets.aspect_ratios)
    sizes = np.array(list(named))
    own = clips[["height", "width"]].to_numpy(np.int64)
    fills = (sizes <= own[:, None]).all(-1)
    mismatch = np.abs(np.log(sizes[:, 1] / sizes[:, 0]) - np.log(own[:, 1:] / own[:, :1]))
    best = np.where(fills, mismatch, np.inf).argmin(1)
    aspects = np.array(list(named.values()), object)[best]
    return _BucketFit(bucket, fills.any(1), available >= bucket.frames, sizes[best], aspects)


def _fits_any(fits: list[_BucketFit]) -> np.ndarray:
    return np.asarray(np.any([fit.large_enough & fit.long_enough for fit in fits], axis=0))


def _reachable_buckets(fits: list[_BucketFit], phases: Sequence[Phase]) -> np.ndarray:
    """bool [clips, buckets]: those that a clip fits and can be assigned to. No other is worth encoding."""
    fitting = np.stack([fit.large_enough & fit.long_enough for fit in fits], 1)
    reach = np.zeros_like(fitting)
    for weights in [phase.bucket_weights for phase in phases] or [None]:
        reach |= _reached_by_weight(fitting, fits, weights) if weights else _reached_by_keep_prob(fitting, fits)
    return reach


def _reached_by_weight(
    fitting: np.ndarray, fits: list[_BucketFit], weights: Mapping[tuple[int, int], float]
) -> np.ndarray:
    reach = fitting & np.array([weights[fit.bucket.resolution, fit.bucket.frames] > 0 for fit in fits])
    is_image = np.array([fit.bucket.frames == 1 for fit in fits])
    return reach & ~(is_image & (reach & ~is_image).any(1, keepdims=True))


def _reached_by_keep_prob(fitting: np.ndarray, fits: list[_BucketFit]) -> np.ndarray:
    keep_prob = np.array([fit.bucket.keep_prob for fit in fits])
    is_last = fitting.cumsum(1) == fitting.sum(1, keepdims=True)
    certain = fitting & (keep_prob == 1)
    return fitting & (certain.cumsum(1) - certain == 0) & ((keep_prob > 0) | is_last)


def _windows(tiles: np.ndarray, max_windows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's clip and tile. Tiles lie end to end, so a new `max_windows` finds some already encoded."""
    taken = np.minimum(tiles, max_windows)
    clip_of, number = _repeat_with_numbers(taken)
    return clip_of, number * (tiles[clip_of] - 1) // (taken[clip_of] - 1).clip(1)


def _repeat_with_numbers(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index `counts[index]` times, and the number of each repeat: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    indexes = np.repeat(np.arange(len(counts)), counts)
    return indexes, np.arange(len(indexes)) - (counts.cumsum() - counts)[indexes]


def _rows(
    clips: pd.DataFrame, chosen: np.ndarray, first: np.ndarray, fit: _BucketFit, buckets: Buckets
) -> pd.DataFrame:
    rows = clips.iloc[chosen]
    height, width = fit.sizes[chosen].T
    stretch = (width / height) / (rows["width"] / rows["height"]).to_numpy()
    by_frame = ~rows["has_rate"].to_numpy() | bool(buckets.frame_interval)
    interval = float(buckets.frame_interval or 1)
    start = rows["first_frame"].to_numpy() + first * interval
    step = np.full(len(rows), interval)
    # A first frame is the same at any rate, and is then written the same, so that its key is too.
    is_image_bucket = fit.bucket.frames == 1
    until = np.full(len(rows), ON_SHOW)
    if not buckets.frame_interval:
        start = np.where(by_frame, start, rows["start"].to_numpy() + first / buckets.fps)
        step_s = 1 / buckets.fps
        step[~by_frame] = step_s
        if not is_image_bucket:
            differs = ~by_frame & ~takes_those_on_show(rows["period"].to_numpy(), start, step_s, fit.bucket.frames)
            # An end far past the window would only tie its key to the cut there.
            until[differs] = np.minimum(rows["end"].to_numpy(), start + 2 * step_s * fit.bucket.frames)[differs]
    return rows[["clip_id", *CROP_COLUMNS]].assign(
        **fit.bucket.model_dump(),
        unit=np.where(by_frame & ~(is_image_bucket & (start == 0)), "frames", "seconds"),
        start=start,
        until=until,
        step=0.0 if is_image_bucket else step,
        height=height,
        width=width,
        aspect=fit.aspects[chosen],
        crop_loss=1 - np.minimum(stretch, 1 / stretch),
    )


_cached_sizes = functools.cache(Grid.sizes)


def why_no_bucket(clip: Any, buckets: Buckets, grid: Grid) -> str:
    """The reason for dropping a row of the clips table, which has the frames that it can give as `available`."""
    multiple = grid.size_multiple
    too_small = f"too small ({clip.width}×{clip.height})"
    key = "frame_interval" if buckets.frame_interval else "fps"
    too_short = f"too short ({pluralize(clip.available, 'frame')} at buckets.{key} {getattr(buckets, key):g})"
    if not grid.stills and clip.is_image:
        return "it is an image, and an image-to-video model (model.name) learns nothing from images"
    if not grid.stills and clip.available <= grid.frame_multiple:
        return f"{too_short}: an image-to-video model (model.name) needs {grid.frame_multiple + 1}"
    if grid.fixed_size and (clip.height < grid.fixed_size[0] or clip.width < grid.fixed_size[1]):
        return f"{too_small}: the model (model.name) takes only {grid.fixed_size[1]}×{grid.fixed_size[0]}"
    if min(clip.height, clip.width) < multiple:
        return f"{too_small}: the model needs {multiple} pixels a side"

    def fills(resolution: int) -> bool:
        sizes = _cached_sizes(grid, resolution, tuple(buckets.aspect_ratios))
        return any(height <= clip.height and width <= clip.width for height, width in sizes)

    short_enough = [row.frames for row in buckets.table if row.frames <= clip.available]
    small_enough = [row.resolution for row in buckets.table if fills(row.resolution)]
    frames = max(short_enough, default=grid.frames_within(clip.available))
    own = range(math.isqrt(clip.height * clip.width) // multiple * multiple, 0, -multiple)
    resolution = max(small_enough) if small_enough else next(filter(fills, own))

    if not short_enough and clip.is_image:
        cause = "it is an image, and no bucket has 1 frame"
    elif short_enough and (clip.is_image or not small_enough):
        cause = too_small
    else:
        cause = too_short if small_enough else f"{too_short} and {too_small}"
    return f"{cause}; add {{resolution: {resolution}, frames: {frames}}} to buckets.table"
