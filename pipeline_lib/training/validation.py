"""Validation loss at fixed noise levels with fixed noise, so that steps and experiments can be compared."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
import torch

from pipeline_lib.conditioning.masks import IDENTITY, MaskGenerator
from pipeline_lib.extraction.jobs import extras_of
from pipeline_lib.extraction.reader import ConditioningReader
from pipeline_lib.memory.estimate import BatchShape
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.protocols import NoiseSchedule, Predict
from pipeline_lib.parallel.devices import explaining_memory
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws
from pipeline_lib.tables import largest_buckets
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.utils.hashing import digest

Item = TypeVar("Item")

_SEED = 0x5EED_0000_0000  # Beyond the range of `seed`, so that no run has trained on this noise.


@dataclass(frozen=True)
class DataParallelSplit:
    """How a list of work is shared among groups of ranks."""

    group: int
    groups: int
    lock_step: bool

    def take(self, items: Sequence[Item]) -> Iterator[tuple[Item, bool]]:
        """This group's items, each with whether it counts. In lock step, a group that runs out repeats one."""
        for first in range(0, len(items), self.groups):
            if first + self.group < len(items):
                yield items[first + self.group], True
            elif self.lock_step:
                yield items[first], False


class ValidationSet:
    def __init__(self, project: Project, latents: pd.DataFrame, identity: ModelIdentity) -> None:
        settings = project.params.evaluate
        self._project, shares = project, project.masks.probabilities
        # With no frame given, experiments compare whatever their masks. But it must be a task that was trained.
        self.mask = IDENTITY if IDENTITY in shares else max(shares, key=shares.__getitem__)
        self._extras = extras_of(project, identity)
        self._given = ConditioningReader(project, identity, MaskGenerator({self.mask: 1}))
        # Ids are hashes, so the first few are a fair draw.
        self.rows = largest_buckets(latents, "holdout")[: settings.loss_samples]
        lowest, highest = project.model.spec.sigmas
        self.sigmas = lowest + (highest - lowest) * (np.arange(settings.loss_timesteps) + 0.5) / settings.loss_timesteps
        levels, sizes = range(len(self.sigmas)), map(project.params.runtime.per_pass, self.rows["batch_size"])
        self.passes = [
            (row, levels[first : first + size]) for row, size in enumerate(sizes) for first in levels[::size]
        ]

    @property
    def shapes(self) -> set[BatchShape]:
        sizes = self.rows[["frames", "height", "width"]].to_numpy().tolist()
        return {BatchShape(len(levels), *sizes[row]) for row, levels in self.passes}

    @property
    def key(self) -> str:
        """Two losses compare if they were measured under the same."""
        return digest(*self._item_keys(), len(self.sigmas), self._project.params.exports_ema)

    @property
    def set_key(self) -> str:
        """The same for any two models, which may differ in whether their EMA is measured."""
        return digest(*self._item_keys(), self.sigmas.tolist(), self.mask)

    def _item_keys(self) -> tuple[list[str], list[list[str]]]:
        return self.rows["latent_key"].tolist(), self.rows["text_keys"].map(list).tolist()

    def check_items(self) -> None:
        """Raise now if the store has lost one."""
        for row in self.rows.itertuples():
            for key in (row.latent_key, *(extra.key for extra in self._extras.of(row.latent_key, row.frames))):
                self._project.store.latents.read(key)
            self._project.store.text.read(row.text_keys[0])

    @torch.no_grad()
    def losses(
        self,
        predict: Predict,
        noise_schedule: NoiseSchedule,
        device: torch.device,
        turns: DataParallelSplit,
        after_pass: Callable[[], object],
    ) -> np.ndarray:
        """[rows, levels], with zeros where it was another group's turn."""
        reader = BatchReader(self.rows, self._project.store, self._project.model.spec, self._given)
        losses = np.zeros((len(self.rows), len(self.sigmas)))
        for (row, levels), counts in turns.take(self.passes):
            picks = [
                SampleRef(
                    row, Draws(_SEED, level, reader.sample_id(row)), float(self.sigmas[level]), reader.text_key(row)
                )
                for level in levels
            ]
            batch = reader.read(picks)
            with explaining_memory(partial(sampling_advice, "the validation loss", batch.shape)):
                found = batch.losses(predict, noise_schedule, device)
            if counts:
                losses[row, levels] = found.cpu().numpy()
            after_pass()
        return losses


def sampling_advice(work: str, shape: BatchShape) -> str:
    keys = ["runtime.max_batch: 1"] * (shape.samples > 1) + ["a lower runtime.memory_gib or train.fp8, for a LoRA"]
    return f"in {work}, at {shape}. Try {', '.join(keys)}; or runtime.plugin: fsdp2 on several GPUs."
