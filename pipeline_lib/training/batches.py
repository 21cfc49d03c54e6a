"""From rows of the latents table to tensors, with every random draw made."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipeline_lib.extraction.items import read_tensor
from pipeline_lib.models.protocols import Objective, Predict
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.models.tensors import draw_latents, normalise, pad_text
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.store import Store


@dataclass(frozen=True)
class Batch:
    clean: Tensor  # [B, C, T, H, W], normalised
    noise: Tensor
    sigma: Tensor  # [B]
    text: Tensor  # [B, L, D]
    paths: list[str]

    def losses(self, predict: Predict, objective: Objective, device: torch.device) -> Tensor:
        """[B]: each sample's mean squared error."""
        batch = self._on(device)
        prediction = predict(*batch.inputs(objective, device))
        return (prediction - objective.target(batch.clean, batch.noise, batch.sigma)).square().flatten(1).mean(1)

    def inputs(self, objective: Objective, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        batch = self._on(device)
        return objective.noisy(batch.clean, batch.noise, batch.sigma), objective.timestep(batch.sigma), batch.text

    def _on(self, device: torch.device) -> "Batch":
        clean, noise, sigma, text = (
            each.to(device, non_blocking=True) for each in (self.clean, self.noise, self.sigma, self.text)
        )
        return Batch(clean, noise, sigma, text, self.paths)


@functools.cache
def filler(spec: ModelSpec, sp_size: int) -> Batch:
    """For a rank that has no sample for a pass. Three tokens a device: one would need its own compiled graph."""
    shape = spec.latent_shape(1, 3 * spec.size_multiple, sp_size * spec.size_multiple)
    # Noise, since a norm's gradient at zero is huge, and zero times an overflow is not zero.
    noise, text = (torch.from_numpy(Draws(0, 0, 0).normal(Purpose.NOISE, each)) for each in (shape, (1, spec.text_dim)))
    return Batch(noise[None], noise[None], torch.tensor([0.5]), pad_text([text], spec), [])


@dataclass(frozen=True)
class Pick:
    """One sample as it is to be seen this time."""

    row: int
    draws: Draws
    sigma: float
    text_key: str


class BatchReader:
    def __init__(self, rows: pd.DataFrame, store: Store, spec: ModelSpec) -> None:
        self._keys, self._paths = rows["latent_key"].to_numpy(), rows["path"].to_numpy()
        self._ids, self._text_keys = rows["sample_id"].to_numpy(), rows["text_keys"].to_numpy()
        self._store, self._spec = store, spec

    def sample_id(self, row: int) -> int:
        return int(self._ids[row])

    def text_key(self, row: int) -> str:
        return str(self._text_keys[row][0])

    def read(self, picks: Sequence[Pick]) -> Batch:
        moments = torch.stack([read_tensor(self._store.latents, self._keys[pick.row]).float() for pick in picks])
        shape = (moments.shape[1] // 2, *moments.shape[2:])

        def normal(purpose: Purpose) -> Tensor:
            return torch.from_numpy(np.stack([pick.draws.normal(purpose, shape) for pick in picks]))

        return Batch(
            clean=normalise(draw_latents(moments, normal(Purpose.POSTERIOR)), self._spec),
            noise=normal(Purpose.NOISE),
            sigma=torch.tensor([pick.sigma for pick in picks]),
            text=pad_text([read_tensor(self._store.text, pick.text_key) for pick in picks], self._spec),
            paths=[self._paths[pick.row] for pick in picks],
        )


def draw_sigma(draws: Draws, distribution: str, shift: float) -> float:
    rng = draws.rng(Purpose.TIMESTEP)
    level = rng.random() if distribution == "uniform" else 1 / (1 + math.exp(-rng.standard_normal()))
    return shift * level / (1 + (shift - 1) * level)
