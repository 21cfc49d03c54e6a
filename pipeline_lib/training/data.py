"""From rows of the latents table to tensors, with every random draw made."""

import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipeline_lib.conditioning.captions import draw_caption
from pipeline_lib.conditioning.visual import VisualConditioning, dummy_conditioning, with_padding_frames
from pipeline_lib.extraction.reader import ConditioningReader
from pipeline_lib.memory.estimate import BatchShape
from pipeline_lib.models.latents import PackedText, normalise, sample_posterior
from pipeline_lib.models.protocols import CPU, Inputs, NoiseSchedule, Predict
from pipeline_lib.models.spec import ALL_SIGMAS, ModelSpec
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.sampling.steps import MicroBatch, Position, Step, StepStream
from pipeline_lib.store import Store
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.store.tensors import read_tensor
from pipeline_lib.utils.prefetch import prefetch

_TINY = 1e-12


@dataclass(frozen=True)
class Batch:
    clean: Tensor  # [B, C, T, H, W], normalised
    noise: Tensor
    sigma: Tensor  # [B]
    text: PackedText
    given: VisualConditioning
    paths: list[str]
    shape: BatchShape
    ids: Sequence[int] = ()  # of its samples

    def pinned(self, device: torch.device) -> "Batch":
        """So that the host need not wait while it is copied to a GPU."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # A new thread starts on the first GPU.
            return self._mapped(Tensor.pin_memory)

    def losses(self, predict: Predict, noise_schedule: NoiseSchedule, device: torch.device) -> Tensor:
        """[B]: each sample's mean squared error on the frames that it is to generate."""
        batch = self._on(device)
        prediction, target = (
            predict(*batch.inputs(noise_schedule, device)),
            noise_schedule.target(batch.clean, batch.noise, batch.sigma),
        )
        return batch.given.mean_of_generated((prediction - target).square())

    def inputs(self, noise_schedule: NoiseSchedule, device: torch.device) -> Inputs:
        batch = self._on(device)
        noisy = noise_schedule.noisy(batch.clean, batch.noise, batch.sigma)
        return batch.given.inputs(noisy, noise_schedule.timestep(batch.sigma), batch.text.padded())

    def _on(self, device: torch.device) -> "Batch":
        return self._mapped(lambda each: each.to(device, non_blocking=True))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self,
            clean=change(self.clean),
            noise=change(self.noise),
            sigma=change(self.sigma),
            text=self.text.changed(change),
            given=self.given.changed(change),
        )


@functools.cache
def padding_batch(spec: ModelSpec, sp_size: int) -> Batch:
    """For a rank that has no sample for a pass. Three tokens a device: one would need its own compiled graph."""
    return dummy_batch(
        spec, BatchShape(1, 1, *(spec.fixed_size or (3 * spec.size_multiple, sp_size * spec.size_multiple)))
    )


def dummy_batch(spec: ModelSpec, size: BatchShape) -> Batch:
    shape, samples = spec.latent_shape(*size[1:]), [Draws(0, 0, number) for number in range(size.samples)]
    # Noise, since a norm's gradient at zero is huge, and zero times an overflow is not zero.
    noise, text = (
        torch.from_numpy(np.stack([draws.normal(Purpose.NOISE, each) for draws in samples]))
        for each in (shape, (1, spec.text_dim))
    )
    given = VisualConditioning.join([dummy_conditioning(spec, shape, draws) for draws in samples])
    return Batch(noise, noise, torch.full([size.samples], 0.5), PackedText.of(list(text), spec), given, [], size)


@dataclass(frozen=True)
class SampleRef:
    """One sample as it is to be seen this time."""

    row: int
    draws: Draws
    sigma: float
    text_key: str


class BatchReader:
    def __init__(
        self, rows: pd.DataFrame, store: Store, spec: ModelSpec, given: ConditioningReader | None = None
    ) -> None:
        """Without `given`, every frame is generated from the text alone."""
        self._keys, self._paths = rows["latent_key"].to_numpy(), rows["path"].to_numpy()
        self._ids, self._text_keys = rows["sample_id"].to_numpy(), rows["text_keys"].to_numpy()
        self._shapes = rows[["frames", "height", "width"]].to_numpy()
        self._store, self._spec, self._given = store, spec, given

    def sample_id(self, row: int) -> int:
        return int(self._ids[row])

    def shape(self, rows: Sequence[int] | np.ndarray) -> BatchShape:
        return BatchShape(len(rows), *self._shapes[rows[0]].tolist())

    def captions(self, row: int) -> int:
        return len(self._text_keys[row])

    def text_key(self, row: int, caption: int = 0) -> str:
        return str(self._text_keys[row][caption])

    def read(self, picks: Sequence[SampleRef]) -> Batch:
        moments = torch.stack([read_tensor(self._store.latents, self._keys[pick.row]).float() for pick in picks])

        def normal(purpose: Purpose, like: Tensor) -> Tensor:
            return torch.from_numpy(np.stack([pick.draws.normal(purpose, tuple(like.shape[1:])) for pick in picks]))

        drawn = sample_posterior(moments, normal(Purpose.POSTERIOR, moments.chunk(2, dim=1)[0]))
        clean = with_padding_frames(normalise(drawn, self._spec), self._spec)
        given = [
            self._given.read(self._keys[pick.row], own, pick.draws) if self._given else VisualConditioning()
            for pick, own in zip(picks, moments, strict=True)
        ]
        return Batch(
            clean=clean,
            noise=normal(Purpose.NOISE, clean),
            sigma=torch.tensor([pick.sigma for pick in picks]),
            text=PackedText.of([read_tensor(self._store.text, pick.text_key) for pick in picks], self._spec),
            given=VisualConditioning.join(given),
            paths=[self._paths[pick.row] for pick in picks],
            shape=self.shape([pick.row for pick in picks]),
            ids=[self.sample_id(pick.row) for pick in picks],
        )


def sample_sigma(draws: Draws, distribution: str, shift: float, within: tuple[float, float] = ALL_SIGMAS) -> float:
    """`within` cuts the distribution off, and keeps its shape."""
    rng = draws.rng(Purpose.TIMESTEP)
    lowest, highest = (sigma / (shift - (shift - 1) * sigma) for sigma in within)
    if distribution == "uniform":
        level = rng.random() if within == ALL_SIGMAS else rng.uniform(lowest, highest)
    elif within == ALL_SIGMAS:
        level = 1 / (1 + math.exp(-rng.standard_normal()))
    else:
        share = rng.uniform(_below(lowest), _below(highest))
        level = 1 / (1 + math.exp(-NormalDist().inv_cdf(min(max(share, _TINY), 1 - _TINY))))
    return shift * level / (1 + (shift - 1) * level)


def _below(level: float) -> float:
    """The share of a logit-normal distribution that lies below this."""
    return NormalDist().cdf(math.log(level / (1 - level))) if 0 < level < 1 else level


@dataclass(frozen=True)
class LoadedStep:
    batches: list[Batch]  # this rank's
    most_batches: int  # that any rank has
    samples: int  # over all ranks
    after: Position
    shapes: list[BatchShape]  # of the micro-batches, over all ranks
    obstacle: CacheMiss | None = None  # to loading the next step, known in time to save this one


@dataclass(frozen=True)
class StepLoader:
    """Ranks that share sequences form a group, and get the same batches."""

    project: Project
    rows: pd.DataFrame
    empty_text_key: str
    stream: StepStream
    group: int = 0
    groups: int = 1
    given: ConditioningReader | None = None
    device: torch.device = CPU

    def steps(self, start: Position, number: int) -> Generator[LoadedStep, None, None]:
        reader = BatchReader(self.rows, self.project.store, self.project.model.spec, self.given)
        steps = islice(self.stream.steps(self.project.params.train.batches_per_step, start), number)
        with closing(prefetch(lambda step: self._load(step, reader), steps, threads=1)) as loaded:
            current = next(loaded, None)
            while current:
                try:
                    following = next(loaded, None)
                except CacheMiss as error:
                    following, current = None, replace(current, obstacle=error)
                yield current
                current = following

    def _load(self, step: Step, reader: BatchReader) -> LoadedStep:
        if torch.get_num_threads() > 1:  # For this thread. A second team of them slowed a CPU's steps by a quarter.
            torch.set_num_threads(1)
        shares = [list(self._passes(share)) for share in step.shares(self.groups)]
        batches = [reader.read([self._pick(row, epoch, reader) for row in rows]) for epoch, rows in shares[self.group]]
        shapes = [reader.shape(micro.rows) for micro in step.batches]
        pinned = [batch.pinned(self.device) for batch in batches]
        return LoadedStep(pinned, max(map(len, shares)), step.samples, step.after, shapes)

    def _passes(self, share: list[MicroBatch]) -> Iterator[tuple[int, np.ndarray]]:
        """The epoch and the rows of each."""
        for micro in share:
            size = self.project.params.runtime.per_pass(len(micro.rows))
            for first in range(0, len(micro.rows), size):
                yield micro.epoch, micro.rows[first : first + size]

    def _pick(self, row: int, epoch: int, reader: BatchReader) -> SampleRef:
        params = self.project.params
        draws = Draws(params.seed, epoch, reader.sample_id(row))
        caption = draw_caption(draws, reader.captions(row), params.train.caption_dropout)
        text_key = self.empty_text_key if caption is None else reader.text_key(row, caption)
        distribution, sigmas = params.train.timesteps.distribution, self.project.model.spec.sigmas
        return SampleRef(row, draws, sample_sigma(draws, distribution, self.project.timestep_shift, sigmas), text_key)
