"""The validation loss, at fixed noise levels with fixed noise, so that steps and experiments can be compared."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

from pipeline_lib.conditioning.cached import usual_mask
from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.conditioning.control import NONE, usual_control
from pipeline_lib.conditioning.masks import MaskGenerator
from pipeline_lib.config.schema import Params
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.inputs import Predict
from pipeline_lib.models.noise_schedule import NoiseSchedule
from pipeline_lib.parallel.devices import explaining_memory
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.randomness import Draws
from pipeline_lib.tables import HAS_AUDIO, Rows, largest_buckets
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.training.loss import add_noise, mse_losses
from pipeline_lib.utils.hashing import digest

_SEED = 0x5EED_0000_0000  # Beyond the range of `seed`, so that no run has trained on this noise.


class ValidationSet:
    """The held-out samples, each at every noise level of each expert that is trained."""

    def __init__(self, latents: Rows, cache: CacheReader, params: Params) -> None:
        settings = params.evaluate
        self._cache = cache
        self._measures_ema = params.exports_ema
        self.mask = usual_mask(params)
        self.control = usual_control(params)
        # Ids are hashes, so the first few are a fair choice.
        self.rows = largest_buckets(latents, "holdout").head(settings.loss_samples).read()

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
            for key in (row.latent_key, *(each.key for each in self._cache.keys.beside(EncodedWindow.of(row)))):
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
        with_other_controls: bool = False,
    ) -> np.ndarray:
        """[video or audio, rows, noise levels], with zeros for other ranks' passes and another expert's levels.

        With `pad`, all ranks run equally many passes. `with_other_controls` gives each row its partner's control.
        """
        reader = BatchReader(self.rows, self._cache, MaskGenerator({self.mask: 1}))
        losses = np.zeros((2, len(self.rows), len(self.sigmas)))
        for (row, levels), counts in dims.share_of(self.passes[expert], pad):
            partner = self.partners.get(row) if with_other_controls else None
            samples = []
            for level in levels:
                draws = Draws(_SEED, level % self._levels_each, reader.sample_id(row))
                sigma = float(self.sigmas[level])
                samples.append(SampleRef(row, draws, sigma, reader.text_key(row), self.control, partner))
            batch = reader.read(samples)
            with explaining_memory(partial(inference_advice, "the validation loss", batch.shape)):
                found = torch.stack(mse_losses(model, add_noise(batch, schedule, device)))
            if counts:
                losses[: len(found), row, levels] = found.cpu().numpy()
            after_pass()
        return losses

    def parts(self, losses: np.ndarray) -> dict[str, float]:
        """The losses that are reported beside the video's mean, by name: each expert's own, and the sound's."""
        video, audio = losses
        parts = {expert: float(video[:, levels].mean()) for expert, levels in reversed(self._levels.items()) if expert}
        if (has_audio := (self.rows["audio"] == HAS_AUDIO).to_numpy()).any():
            parts["audio"] = float(audio[has_audio].mean())
        return parts

    @cached_property
    def partners(self) -> dict[int, int]:
        """Under a control: for each row that has one, the next row of the same shape from another file."""
        if self.control == NONE:
            return {}
        files = self.rows["sha256"].tolist()
        partners = {}
        for alike in self.rows.groupby(["frames", "height", "width"]).indices.values():
            for place, row in enumerate(alike.tolist()):
                others = (each for each in np.roll(alike, -place).tolist() if files[each] != files[row])
                if (partner := next(others, None)) is not None:
                    partners[row] = partner
        return partners

    def _item_keys(self) -> list[object]:
        keys: list[object] = [self.rows["latent_key"].tolist(), self.rows["text_keys"].map(list).tolist()]
        if inputs := self._cache.keys.inputs:
            windows = map(EncodedWindow.of, self.rows.itertuples())
            files = [[(each.role, each.content) for each in window.inputs.every] for window in windows]
            keys.append([self.control, files, inputs.loss_floor])
        return keys


def inference_advice(work: str, shape: BatchShape) -> str:
    """What to do if `work`, which takes no gradients, runs out of memory."""
    keys = "a lower runtime.memory_gib or train.fp8, for a LoRA"
    if shape.samples > 1:
        keys = f"runtime.max_batch: 1, {keys}"
    return f"in {work}, at {shape}. Try {keys}; or runtime.plugin: fsdp2 on several GPUs."
