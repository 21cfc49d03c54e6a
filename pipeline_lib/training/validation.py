"""The validation loss, at fixed noise levels with fixed noise, so that steps and experiments can be compared."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch

from pipeline_lib.conditioning.cached import trained_masks
from pipeline_lib.conditioning.masks import IDENTITY, MaskGenerator
from pipeline_lib.config.schema import Params
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.inputs import Predict
from pipeline_lib.models.noise_schedule import NoiseSchedule
from pipeline_lib.parallel.devices import explaining_memory
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.randomness import Draws
from pipeline_lib.tables import largest_buckets
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.training.loss import add_noise, mse_loss
from pipeline_lib.utils.hashing import digest

_SEED = 0x5EED_0000_0000  # Beyond the range of `seed`, so that no run has trained on this noise.


class ValidationSet:
    """The held-out samples, each at every noise level of each expert that is trained."""

    def __init__(self, latents: pd.DataFrame, cache: CacheReader, params: Params) -> None:
        settings = params.evaluate
        self._cache = cache
        self._measures_ema = params.exports_ema
        # Without conditioning frames, experiments compare whatever their masks. But it must be a task that was trained.
        masks = trained_masks(params).probabilities
        self.mask = IDENTITY if IDENTITY in masks else max(masks, key=masks.__getitem__)
        # Ids are hashes, so the first few are a fair choice.
        self.rows = largest_buckets(latents, "holdout")[: settings.loss_samples]

        steps = self._levels_each = settings.loss_timesteps
        sigmas: list[float] = []
        self._levels: dict[str, range] = {}
        for expert, (lowest, highest) in reversed(cache.spec.trained_experts.items()):
            self._levels[expert] = range(len(sigmas), len(sigmas) + steps)
            sigmas.extend(lowest + (highest - lowest) * (np.arange(steps) + 0.5) / steps)
        self.sigmas = np.array(sigmas)
        self.passes = {
            expert: [
                (row, some)
                for row, batch_size in enumerate(self.rows["batch_size"])
                for some in params.runtime.split_into_passes(levels, batch_size)
            ]
            for expert, levels in self._levels.items()
        }
        """For each expert: each pass's row, and the numbers of its noise levels."""

    @property
    def shapes(self) -> set[BatchShape]:
        sizes = self.rows[["frames", "height", "width"]].to_numpy().tolist()
        return {BatchShape(len(levels), *sizes[row]) for passes in self.passes.values() for row, levels in passes}

    @property
    def key(self) -> str:
        """Two losses of one run compare if they were measured under the same key."""
        return digest(*self._item_keys(), len(self.sigmas), self._measures_ema)

    @property
    def set_key(self) -> str:
        """The same for any two models, which may differ in whether their EMA is measured."""
        return digest(*self._item_keys(), self.sigmas.tolist(), self.mask)

    def check_items(self) -> None:
        """Raise now if the store has lost one."""
        store = self._cache.store
        for row in self.rows.itertuples():
            conditions = self._cache.keys.conditions.of(row.latent_key, row.frames)
            for key in (row.latent_key, *(each.key for each in conditions)):
                store.latents.read(key)
            store.text.read(row.text_keys[0])

    @torch.no_grad()
    def losses(
        self,
        model: Predict,
        schedule: NoiseSchedule,
        device: torch.device,
        dims: ParallelDims,
        pad: bool,
        after_pass: Callable[[], object],
        expert: str = "",
    ) -> np.ndarray:
        """[rows, noise levels], with zeros for other ranks' passes and another expert's levels.

        With `pad`, all ranks run equally many passes.
        """
        reader = BatchReader(self.rows, self._cache, MaskGenerator({self.mask: 1}))
        losses = np.zeros((len(self.rows), len(self.sigmas)))
        for (row, levels), counts in dims.share_of(self.passes[expert], pad):
            samples = []
            for level in levels:
                draws = Draws(_SEED, level % self._levels_each, reader.sample_id(row))
                samples.append(SampleRef(row, draws, float(self.sigmas[level]), reader.text_key(row)))
            batch = reader.read(samples)
            with explaining_memory(partial(inference_advice, "the validation loss", batch.shape)):
                found = mse_loss(model, add_noise(batch, schedule, device))
            if counts:
                losses[row, levels] = found.cpu().numpy()
            after_pass()
        return losses

    def parts(self, losses: np.ndarray) -> dict[str, float]:
        """The losses that are reported beside the mean of all, by name: each expert's own."""
        return {expert: float(losses[:, levels].mean()) for expert, levels in reversed(self._levels.items()) if expert}

    def _item_keys(self) -> tuple[list[str], list[list[str]]]:
        return self.rows["latent_key"].tolist(), self.rows["text_keys"].map(list).tolist()


def inference_advice(work: str, shape: BatchShape) -> str:
    """What to do if `work`, which takes no gradients, runs out of memory."""
    keys = "a lower runtime.memory_gib or train.fp8, for a LoRA"
    if shape.samples > 1:
        keys = f"runtime.max_batch: 1, {keys}"
    return f"in {work}, at {shape}. Try {keys}; or runtime.plugin: fsdp2 on several GPUs."
