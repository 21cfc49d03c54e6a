"""The data loader: from rows of the latents table to each step's batches, with every random number already sampled."""

import copy
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline_lib.conditioning.cached import trained_masks
from pipeline_lib.conditioning.cached_inputs import EncodedWindow, draw_kind
from pipeline_lib.conditioning.captions import draw_caption
from pipeline_lib.conditioning.control import NONE, trained_controls
from pipeline_lib.conditioning.masks import MaskGenerator
from pipeline_lib.conditioning.visual import VisualConditioning, dummy_conditioning, with_padding_frames
from pipeline_lib.config.phases import Phase, phases_of
from pipeline_lib.config.schema import Params
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.memory.plan import run_flops
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.inputs import PackedText, pack_text
from pipeline_lib.models.latents import normalise, sample_posterior
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.sampling.steps import MicroBatch, Position, Step, StepStream
from pipeline_lib.sampling.turns import expert_at
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.tables import Rows, lazy
from pipeline_lib.training.loss import sample_sigma
from pipeline_lib.utils.prefetch import prefetch


@dataclass(frozen=True)
class AudioBatch:
    clean: Tensor  # [B, C, L], normalised; zeros for a sample without sound
    noise: Tensor
    has_audio: Tensor  # bool [B]
    fps: float  # of the video that it goes with

    def map(self, change: Callable[[Tensor], Tensor]) -> "AudioBatch":
        return AudioBatch(change(self.clean), change(self.noise), change(self.has_audio), self.fps)


@dataclass(frozen=True)
class Batch:
    """Samples of one bucket, which go through the model at once."""

    clean: Tensor  # [B, C, T, H, W], normalised; after any reference images
    noise: Tensor
    sigma: Tensor  # [B]
    text: dict[str, PackedText]
    conditioning: VisualConditioning
    draws: Sequence[Draws]  # each sample's, which hold its id
    paths: list[str]
    shape: BatchShape
    loss_weights: Tensor | None = None  # [B, 1, T, H, W], if any sample has a loss mask
    audio: AudioBatch | None = None

    def pinned(self, device: torch.device) -> "Batch":
        """So that the host need not wait while it is copied to a GPU."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # A new thread starts on the first GPU.
            return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda each: each.to(device, non_blocking=True))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self,
            clean=change(self.clean),
            noise=change(self.noise),
            sigma=change(self.sigma),
            text={name: packed.map(change) for name, packed in self.text.items()},
            conditioning=self.conditioning.map(change),
            loss_weights=None if self.loss_weights is None else change(self.loss_weights),
            audio=self.audio and self.audio.map(change),
        )


@dataclass(frozen=True)
class SampleRef:
    """One sample as it is to be seen this time."""

    row: int
    draws: Draws
    sigma: float
    text_key: str
    control: str = NONE  # its kind
    control_row: int | None = None  # another row of the same shape, whose control it gets in the place of its own


class BatchReader:
    """What it has of the rows is in NumPy's and Arrow's arrays alone, which the ranks of a machine share."""

    def __init__(self, rows: Rows, cache: CacheReader, masks: MaskGenerator) -> None:
        rows = lazy(rows)
        self._texts = rows.arrow(["latent_key", "text_keys", "path", *(["extra_inputs"] if cache.keys.inputs else [])])
        self._ids = rows["sample_id"].to_numpy()
        self._sizes = rows.compute(lambda batch: batch.to_numpy(np.int32), ["frames", "height", "width"])
        self._cache = cache
        self._masks = masks

    def sample_id(self, row: int) -> int:
        return int(self._ids[row])

    def shape(self, rows: Sequence[int] | np.ndarray) -> BatchShape:
        return BatchShape(len(rows), *self._sizes[rows[0]].tolist())

    def captions(self, row: int) -> int:
        return len(self._text("text_keys", row))

    def text_key(self, row: int, caption: int = 0) -> str:
        return str(self._text("text_keys", row)[caption])

    def with_masks(self, masks: MaskGenerator) -> "BatchReader":
        reader = copy.copy(self)
        reader._masks = masks
        return reader

    def window(self, row: int) -> EncodedWindow:
        frames, height, width = self._sizes[row].tolist()
        extra_inputs = self._text("extra_inputs", row) if self._cache.keys.inputs else ""
        return EncodedWindow(self._text("latent_key", row), frames, height, width, extra_inputs)

    def _text(self, column: str, row: int) -> Any:
        return self._texts[column][int(row)].as_py()

    def read(self, samples: Sequence[SampleRef]) -> Batch:
        cache = self._cache
        draws = [sample.draws for sample in samples]
        windows = [self.window(sample.row) for sample in samples]
        moments = torch.stack([cache.moments(each.latent_key).float() for each in windows])
        conditioning = VisualConditioning.join(list(map(self._conditioning, samples, windows, moments)))
        clean = with_padding_frames(sample_latents(moments, draws, cache.spec), cache.spec)
        if conditioning.references is not None:
            clean = torch.cat([conditioning.references, clean], dim=2)
        return Batch(
            clean=clean,
            noise=_normal(draws, Purpose.NOISE, clean.shape[1:]),
            sigma=torch.tensor([sample.sigma for sample in samples]),
            text=pack_text([cache.text(sample.text_key) for sample in samples], cache.spec),
            conditioning=conditioning,
            draws=draws,
            paths=[self._text("path", sample.row) for sample in samples],
            shape=self.shape([sample.row for sample in samples]),
            loss_weights=self._loss_weights(windows, conditioning.reference_frames),
            audio=self._audio(windows, draws) if cache.spec.audio else None,
        )

    def _conditioning(self, sample: SampleRef, window: EncodedWindow, moments: Tensor) -> VisualConditioning:
        other = None if sample.control_row is None else self.window(sample.control_row)
        return self._cache.conditioning(window, moments, self._masks, sample.draws, sample.control, other)

    def _loss_weights(self, windows: list[EncodedWindow], reference_frames: int) -> Tensor | None:
        """A sample without a mask counts everywhere, and so do reference images."""
        masks = [self._cache.loss_weights(each) for each in windows]
        if (some := next((each for each in masks if each is not None), None)) is None:
            return None
        weights = torch.stack([torch.ones_like(some) if each is None else each for each in masks])
        weights = with_padding_frames(weights, self._cache.spec)
        return functional.pad(weights, (0, 0, 0, 0, reference_frames, 0), value=1)

    def _audio(self, windows: list[EncodedWindow], draws: Sequence[Draws]) -> AudioBatch:
        shape = self._cache.spec.audio_shape(windows[0].frames)
        clean = torch.zeros(len(windows), *shape)
        has_audio = torch.zeros(len(windows), dtype=torch.bool)
        for number, (window, own_draws) in enumerate(zip(windows, draws, strict=True)):
            if (moments := self._cache.audio_moments(window)) is not None:
                clean[number] = sample_posterior(moments[None], _normal([own_draws], Purpose.AUDIO_POSTERIOR, shape))[0]
                has_audio[number] = True
        return AudioBatch(clean, _normal(draws, Purpose.AUDIO_NOISE, shape), has_audio, self._cache.spec.fps)


@dataclass(frozen=True)
class StepData:
    """One optimizer step's data."""

    batches: list[Batch]  # this rank's
    most_batches: int  # that any rank has
    samples: int  # over all ranks
    after: Position
    shapes: list[BatchShape]  # of the micro-batches, over all ranks
    expert: str = ""  # that it trains, where there are two
    begins_phase: str = ""  # the name of that of train.phases whose first step it is
    load_error: CacheMiss | None = None  # of the next step, known in time to save this one


@dataclass(frozen=True)
class TrainingSamples:
    """All that ranks need of the training split. It is made once, before they start."""

    stream: StepStream
    reader: BatchReader
    flops: float  # of the whole run

    @classmethod
    def of(cls, rows: Rows, cache: CacheReader, params: Params) -> Self:
        stream = StepStream(rows, cache.spec.flops, params.seed)
        return cls(stream, BatchReader(rows, cache, trained_masks(params)), run_flops(stream, params))


class StepLoader:
    """One rank's batches for each step, read ahead of the device. Ranks that share sequences get the same."""

    def __init__(
        self, samples: TrainingSamples, cache: CacheReader, params: Params, dims: ParallelDims, device: torch.device
    ) -> None:
        self._stream = samples.stream
        self._reader = samples.reader
        self._phases = phases_of(params)
        self._empty_text_key = cache.keys.of_caption("")
        self._controls = trained_controls(params)
        self._spec = cache.spec
        self._params = params
        self._dims = dims
        self._device = device

    def steps(self, start: Position, number: int, steps_done: int = 0) -> Generator[StepData, None, None]:
        steps = islice(self._stream.run(self._phases, self._params.train.batches_per_step, start, steps_done), number)
        with closing(prefetch(self._load, enumerate(steps, steps_done + 1), threads=1)) as loaded:
            current = next(loaded, None)
            while current:
                try:
                    following = next(loaded, None)
                except CacheMiss as error:
                    following = None
                    current = replace(current, load_error=error)
                yield current
                current = following

    def _load(self, numbered: tuple[int, tuple[Phase, Step]]) -> StepData:
        number, (phase, step) = numbered
        reader = self._reader.with_masks(MaskGenerator(phase.masks))
        experts = list(self._spec.trained_experts)
        expert = experts[expert_at(number) % len(experts)]
        if torch.get_num_threads() > 1:  # For this thread. A second pool of them slowed a CPU's steps by a quarter.
            torch.set_num_threads(1)
        shares = [list(self._passes(share)) for share in step.shares(self._dims.dp_size)]
        batches = [
            reader.read([self._sample(row, epoch, expert) for row in rows]).pinned(self._device)
            for epoch, rows in shares[self._dims.dp_rank]
        ]
        shapes = [self._reader.shape(micro.rows) for micro in step.batches]
        begins_phase = phase.name if number == phase.first_step and len(self._phases) > 1 else ""
        return StepData(batches, max(map(len, shares)), step.samples, step.after, shapes, expert, begins_phase)

    def _passes(self, share: list[MicroBatch]) -> Iterator[tuple[int, np.ndarray]]:
        """The epoch and the rows of each."""
        for micro in share:
            for alike in self._of_one_length(micro):
                for rows in self._params.runtime.split_into_passes(alike, len(micro.rows)):
                    yield micro.epoch, rows

    def _of_one_length(self, micro: MicroBatch) -> list[np.ndarray]:
        """A micro-batch's rows, by how much their controls and reference images add to the sequence."""
        spec = self._spec
        if spec.has_control_tokens:
            added = [int(draw_kind(self._controls, self._draws(row, micro.epoch)) != NONE) for row in micro.rows]
        elif spec.references:
            added = [len(self._reader.window(row).inputs.references) for row in micro.rows]
        else:
            return [micro.rows]
        return [micro.rows[np.equal(added, each)] for each in sorted(set(added))]

    def _draws(self, row: int, epoch: int) -> Draws:
        return Draws(self._params.seed, epoch, self._reader.sample_id(row))

    def _sample(self, row: int, epoch: int, expert: str) -> SampleRef:
        train = self._params.train
        timesteps = train.timesteps
        draws = self._draws(row, epoch)
        caption = draw_caption(draws, self._reader.captions(row), train.caption_dropout)
        text_key = self._empty_text_key if caption is None else self._reader.text_key(row, caption)
        distribution = timesteps.distribution
        shift = self._spec.sample_shift(timesteps, self._spec.tokens(*self._reader.shape([row])[1:]))
        if timesteps.uniform_share and draws.rng(Purpose.UNIFORM_TIMESTEP).random() < timesteps.uniform_share:
            distribution = "uniform"
            shift = 1.0
        sigma = sample_sigma(draws, distribution, shift, self._spec.trained_experts[expert])
        return SampleRef(row, draws, sigma, text_key, draw_kind(self._controls, draws))


def sample_latents(moments: Tensor, draws: Sequence[Draws], spec: ModelSpec) -> Tensor:
    """From the cached posteriors, [B, 2C, T, H, W], to a normalised sample of each."""
    shape = (moments.shape[1] // 2, *moments.shape[2:])
    return normalise(sample_posterior(moments, _normal(draws, Purpose.POSTERIOR, shape)), spec)


@functools.cache
def padding_batch(spec: ModelSpec, sp_size: int) -> Batch:
    """For a rank that has no sample for a pass. Three tokens a device: one would need its own compiled graph."""
    height, width = spec.fixed_size or (3 * spec.size_multiple, sp_size * spec.size_multiple)
    return dummy_batch(spec, BatchShape(1, 1, height, width))


def dummy_batch(spec: ModelSpec, size: BatchShape) -> Batch:
    """Of noise, since a norm's gradient at zero is huge, and zero times an overflow is not zero."""
    shape = spec.latent_shape(*size[1:])
    draws = [Draws(0, 0, number) for number in range(size.samples)]
    captions = [
        {name: _normal([each], Purpose.NOISE, (width,)) for name, (_, width) in spec.text_shapes().items()}
        for each in draws
    ]
    conditioning = VisualConditioning.join([dummy_conditioning(spec, shape, each) for each in draws])
    noise = _normal(draws, Purpose.NOISE, (shape[0], conditioning.reference_frames + shape[1], *shape[2:]))
    sigma = torch.full([size.samples], 0.5)
    audio = None
    if spec.audio:
        audio_noise = _normal(draws, Purpose.AUDIO_NOISE, spec.audio_shape(size.frames))
        audio = AudioBatch(audio_noise, audio_noise, torch.ones(size.samples, dtype=torch.bool), spec.fps)
    return Batch(noise, noise, sigma, pack_text(captions, spec), conditioning, draws, [], size, audio=audio)


def _normal(draws: Sequence[Draws], purpose: Purpose, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.stack([each.normal(purpose, tuple(shape)) for each in draws]))
