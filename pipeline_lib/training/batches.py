"""From rows of the latents table to tensors, with every random draw made."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipeline_lib.conditioning.given import Given, stand_in, with_lead_in
from pipeline_lib.extraction.given import GivenReader
from pipeline_lib.extraction.items import read_tensor
from pipeline_lib.memory.activations import Pass
from pipeline_lib.models.protocols import Inputs, Objective, Predict
from pipeline_lib.models.spec import ALL_SIGMAS, ModelSpec
from pipeline_lib.models.tensors import PackedText, draw_latents, normalise
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.store import Store

_TINY = 1e-12


@dataclass(frozen=True)
class Batch:
    clean: Tensor  # [B, C, T, H, W], normalised
    noise: Tensor
    sigma: Tensor  # [B]
    text: PackedText
    given: Given
    paths: list[str]
    shape: Pass
    ids: Sequence[int] = ()  # of its samples

    def pinned(self, device: torch.device) -> "Batch":
        """So that the host need not wait while it is copied to a GPU."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # A new thread starts on the first GPU.
            return self._mapped(Tensor.pin_memory)

    def losses(self, predict: Predict, objective: Objective, device: torch.device) -> Tensor:
        """[B]: each sample's mean squared error on the frames that it is to generate."""
        batch = self._on(device)
        prediction, target = (
            predict(*batch.inputs(objective, device)),
            objective.target(batch.clean, batch.noise, batch.sigma),
        )
        return batch.given.mean_of_generated((prediction - target).square())

    def inputs(self, objective: Objective, device: torch.device) -> Inputs:
        batch = self._on(device)
        noisy = objective.noisy(batch.clean, batch.noise, batch.sigma)
        return batch.given.inputs(noisy, objective.timestep(batch.sigma), batch.text.padded())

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
def filler(spec: ModelSpec, sp_size: int) -> Batch:
    """For a rank that has no sample for a pass. Three tokens a device: one would need its own compiled graph."""
    return made_up(spec, Pass(1, 1, *(spec.fixed_size or (3 * spec.size_multiple, sp_size * spec.size_multiple))))


def made_up(spec: ModelSpec, size: Pass) -> Batch:
    shape, samples = spec.latent_shape(*size[1:]), [Draws(0, 0, number) for number in range(size.samples)]
    # Noise, since a norm's gradient at zero is huge, and zero times an overflow is not zero.
    noise, text = (
        torch.from_numpy(np.stack([draws.normal(Purpose.NOISE, each) for draws in samples]))
        for each in (shape, (1, spec.text_dim))
    )
    given = Given.join([stand_in(spec, shape, draws) for draws in samples])
    return Batch(noise, noise, torch.full([size.samples], 0.5), PackedText.of(list(text), spec), given, [], size)


@dataclass(frozen=True)
class Pick:
    """One sample as it is to be seen this time."""

    row: int
    draws: Draws
    sigma: float
    text_key: str


class BatchReader:
    def __init__(self, rows: pd.DataFrame, store: Store, spec: ModelSpec, given: GivenReader | None = None) -> None:
        """Without `given`, every frame is generated from the text alone."""
        self._keys, self._paths = rows["latent_key"].to_numpy(), rows["path"].to_numpy()
        self._ids, self._text_keys = rows["sample_id"].to_numpy(), rows["text_keys"].to_numpy()
        self._shapes = rows[["frames", "height", "width"]].to_numpy()
        self._store, self._spec, self._given = store, spec, given

    def sample_id(self, row: int) -> int:
        return int(self._ids[row])

    def shape(self, rows: Sequence[int] | np.ndarray) -> Pass:
        return Pass(len(rows), *self._shapes[rows[0]].tolist())

    def captions(self, row: int) -> int:
        return len(self._text_keys[row])

    def text_key(self, row: int, caption: int = 0) -> str:
        return str(self._text_keys[row][caption])

    def read(self, picks: Sequence[Pick]) -> Batch:
        moments = torch.stack([read_tensor(self._store.latents, self._keys[pick.row]).float() for pick in picks])

        def normal(purpose: Purpose, like: Tensor) -> Tensor:
            return torch.from_numpy(np.stack([pick.draws.normal(purpose, tuple(like.shape[1:])) for pick in picks]))

        drawn = draw_latents(moments, normal(Purpose.POSTERIOR, moments.chunk(2, dim=1)[0]))
        clean = with_lead_in(normalise(drawn, self._spec), self._spec)
        given = [
            self._given.read(self._keys[pick.row], own, pick.draws) if self._given else Given()
            for pick, own in zip(picks, moments, strict=True)
        ]
        return Batch(
            clean=clean,
            noise=normal(Purpose.NOISE, clean),
            sigma=torch.tensor([pick.sigma for pick in picks]),
            text=PackedText.of([read_tensor(self._store.text, pick.text_key) for pick in picks], self._spec),
            given=Given.join(given),
            paths=[self._paths[pick.row] for pick in picks],
            shape=self.shape([pick.row for pick in picks]),
            ids=[self.sample_id(pick.row) for pick in picks],
        )


def draw_sigma(draws: Draws, distribution: str, shift: float, within: tuple[float, float] = ALL_SIGMAS) -> float:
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
