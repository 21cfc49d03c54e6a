"""The trainer's own schedule for a million synthetic clips, on ranks that are simulated."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd

from pipeline_lib.bench.cases import PUBLISHED
from pipeline_lib.bench.timing import Comparison, medians_in_turns
from pipeline_lib.config.schema import Bucket, Buckets
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.sampling.epochs import Epochs
from pipeline_lib.sampling.plan import plan_samples
from pipeline_lib.sampling.statistics import passes_of, waiting_share
from pipeline_lib.sampling.steps import Position, StepStream

CLIPS = 1_000_000
_RANKS = (8, 64, 512)
_BATCHES_EACH = (1, 4)
_FPS = 16
_IMAGE_SHARE = 0.15
# Height, width and share of the footage.
_SOURCES = (
    (1080, 1920, 0.3),
    (720, 1280, 0.2),
    (1920, 1080, 0.15),
    (480, 854, 0.1),
    (480, 640, 0.1),
    (360, 640, 0.05),
    (640, 480, 0.05),
    (512, 512, 0.05),
)
# Resolution, frames, batch size and keep_prob. Batches are sized to fill memory, so their costs differ widely.
_TABLE = (
    (960, 81, 1, 0.1),
    (960, 33, 2, 0.2),
    (624, 81, 2, 0.4),
    (624, 49, 3, 0.6),
    (624, 17, 8, 0.5),
    (256, 81, 12, 1.0),
    (256, 49, 16, 1.0),
    (256, 17, 32, 1.0),
    (960, 1, 16, 0.5),
    (624, 1, 32, 0.7),
    (256, 1, 64, 1.0),
)


@dataclass(frozen=True)
class Waiting:
    ranks: int
    batches_each: int  # micro-batches per rank and step
    scheduled: float  # share of device time
    at_random: float  # the same, with the same micro-batches assigned in a random order


def made_up_stream(clips: int = CLIPS) -> StepStream:
    spec = PUBLISHED["step"].spec
    table = [Bucket.model_validate(dict(zip(Bucket.model_fields, row, strict=True))) for row in _TABLE]
    buckets = Buckets(table=table, fps=_FPS, max_windows=1)
    plan = plan_samples(_mixed_clips(clips, np.random.default_rng(0)), buckets, spec.grid)
    return StepStream(plan.samples, spec.flops, seed=0)


def bench_epoch(stream: StepStream, repeats: int) -> Iterator[Comparison]:
    """Time the start of an epoch, and a resume late in one, each until its first step is ready."""
    [by_rows], [batches] = medians_in_turns(1, lambda: _row_by_row(stream.epochs, epoch=0))
    late = Position(1000, len(batches) * 9 // 10)
    starts = (partial(lambda start: next(stream.steps(8, start)), start) for start in (Position(), late))
    (starting, resuming), _ = medians_in_turns(repeats, *starts)
    samples = sum(map(len, batches))
    yield Comparison(f"an epoch's schedule, {samples:,} samples", starting, "a Python loop over the rows", by_rows)
    yield Comparison("resuming late in epoch 1,000", resuming, "starting epoch 0", starting)


def _row_by_row(epochs: Epochs, epoch: int) -> list[list[int]]:
    """The baseline: an epoch's batches by a Python loop. As in ours, a sample's draws depend on its id alone."""
    choices = defaultdict(list)
    landed = defaultdict(list)
    for row, (sample, bucket) in enumerate(zip(epochs.ids.tolist(), epochs.buckets.tolist(), strict=True)):
        choices[sample].append((row, bucket))
    keep_probs = epochs.keep_probs.tolist()
    sizes = epochs.batch_sizes.tolist()
    for sample, own in choices.items():
        rng = Draws(epochs.seed, epoch, sample).rng(Purpose.KEEP)
        row, bucket = next((each for each in own if rng.random() < keep_probs[each[1]]), own[-1])
        landed[bucket].append((rng.random(), row))
    batches = []
    for bucket, drawn in landed.items():
        drawn.sort()
        batches += [drawn[first : first + sizes[bucket]] for first in range(0, len(drawn), sizes[bucket])]
    batches.sort(key=lambda batch: hash(batch[0][0]) % 2**20)
    return [[row for _, row in batch] for batch in batches]


def bench_waiting(stream: StepStream) -> Iterator[Waiting]:
    """The share of time that ranks wait for each other, over one epoch and the step that joins it to the next."""
    rng = np.random.default_rng(0)
    in_epoch = len(stream.epochs.batches(0))
    for ranks in _RANKS:
        for each in _BATCHES_EACH:
            steps = islice(stream.steps(ranks * each, Position()), math.ceil(in_epoch / (ranks * each)))
            passes = passes_of(steps, ranks)
            shuffled = rng.permutation(passes.ravel()).reshape(passes.shape)
            yield Waiting(ranks, each, waiting_share(passes), waiting_share(shuffled))


def _mixed_clips(number: int, rng: np.random.Generator) -> pd.DataFrame:
    """Rows of the clips table: images, and videos with a median length of 4.5 s."""
    sources = np.array(_SOURCES)
    height, width = sources[rng.choice(len(sources), number, p=sources[:, 2]), :2].astype(np.int64).T
    is_image = rng.random(number) < _IMAGE_SHARE
    seconds = np.where(is_image, 0, rng.lognormal(math.log(4.5), 0.7, number))
    names = [f"{each:016x}" for each in rng.integers(2**63, size=number).tolist()]
    shapes = {"height": height, "width": width, "is_image": is_image, "frames": (seconds * 30).astype(np.int64) + 1}
    rows = pd.DataFrame(shapes | {"path": names, "sha256": names, "end": seconds, "captions": [["-"]] * number})
    return rows.assign(source="", start=0.0, kept=True, split="train")
