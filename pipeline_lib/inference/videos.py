"""Generate the validation videos that are asked for, from what the store holds."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.audio import Audio
from pipeline_lib.conditioning.control import Control
from pipeline_lib.conditioning.masks import MaskGenerator
from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.config.schema import Params
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.inference.denoise import Conditions, Denoising, decode_video, draws_for
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.media.write import write_gif, write_mp4, write_overview
from pipeline_lib.models.family import Family
from pipeline_lib.models.inputs import Text, pad_text
from pipeline_lib.models.spec import ControlInput
from pipeline_lib.models.vae import VAE
from pipeline_lib.utils.hashing import digest

_OVERVIEW_CELLS = 32


class VideoGenerator:
    """In three phases, so that the text encoder, the transformer and the VAE need not share the device."""

    def __init__(self, requests: list[VideoRequest], cache: CacheReader, params: Params) -> None:
        self.requests = requests
        self._cache = cache
        self._settings = params.evaluate
        self._fps = params.buckets.fps
        self._is_ema = params.exports_ema
        self.batches: list[list[VideoRequest]] = []  # the same on any number of ranks
        for _, group in groupby(requests, lambda request: request.batch_key):
            alike = list(group)
            self.batches += params.runtime.split_into_passes(alike, alike[0].batch_size)

    @property
    def prompts(self) -> set[str]:
        """Those whose embeddings must be cached first."""
        return {text for each in self.requests for text in (each.prompt, self._settings.negative_prompt)}

    def settings_of(self, request: VideoRequest) -> str:
        """A digest of what decides a video beside its prompt and the step. Videos compare only if it is the same."""
        keys = {"steps", "guidance", "guidance_2", "shift", "negative_prompt"}
        given: object = request.clip and request.clip.encoded.latent_key
        if request.clip and self._cache.spec.control:
            given = [given, request.control, [each.content for each in request.clip.encoded.inputs.every]]
        return digest(self._settings.model_dump(include=keys), list(map(int, request.shape)), given, self._is_ema)

    def start(self, batch: list[VideoRequest], family: Family, device: torch.device) -> Denoising:
        draws = [draws_for(request.prompt, request.take) for request in batch]
        shift = None if self._settings.shift == "auto" else self._settings.shift
        visual = self._conditioning(batch[0]) if family.spec.control else None
        return Denoising.start(family, batch[0].shape, self._settings.steps, draws, device, shift, visual)

    def conditions(self, batch: list[VideoRequest]) -> Conditions:
        return Conditions(
            text=self._text([request.prompt for request in batch]),
            negative_text=self._text([self._settings.negative_prompt] * len(batch)),
            visual=VisualConditioning.join([self._conditioning(request) for request in batch]),
            guidance=self._cache.spec.cfg_scale(self._settings.guidance),
            guidance_2=self._settings.guidance_2,
        )

    def write(
        self, generated: dict[VideoRequest, Tensor], vae: VAE, folder: Path, sounds: Mapping[VideoRequest, Audio]
    ) -> None:
        for request, latents in generated.items():
            frames = decode_video(latents, request.shape[0], self.image_frames(request), vae, self._cache.spec)
            write_mp4(folder / request.files["mp4"], frames, self._fps, audio=sounds.get(request))
            write_gif(folder / request.files["gif"], frames, self._fps)

    def image_frames(self, request: VideoRequest) -> list[int]:
        """The latent frames that it is given as images. VACE generates those too."""
        if self._cache.spec.control is ControlInput.CHANNELS:
            return []
        latent_frames = self._cache.spec.latent_frames(request.shape[0])
        draws = draws_for(request.prompt, request.take)
        mask = self._cache.mask(latent_frames, MaskGenerator({request.mask: 1}), draws)
        return list(self._cache.keys.conditions.image_frames(mask))

    def control_of(self, request: VideoRequest) -> Control:
        """How the control of a request on a clip is made."""
        assert request.clip
        draws = draws_for(request.prompt, request.take)
        return self._cache.control(request.clip.encoded, request.control, MaskGenerator({request.mask: 1}), draws)

    def write_overview(self, folder: Path) -> None:
        """Once all are written: `samples.gif`, of those that have the first one's shape."""
        shown = [folder / each.files["mp4"] for each in self.requests if each.shape == self.requests[0].shape]
        write_overview(folder / "samples.gif", shown[:_OVERVIEW_CELLS], self._fps)

    def _conditioning(self, request: VideoRequest) -> VisualConditioning:
        if request.clip is None:
            return VisualConditioning()
        window = request.clip.encoded
        masks = MaskGenerator({request.mask: 1})
        draws = draws_for(request.prompt, request.take)
        return self._cache.conditioning(window, self._cache.moments(window.latent_key), masks, draws, request.control)

    def _text(self, prompts: list[str]) -> Text:
        return pad_text([self._cache.text(self._cache.keys.of_caption(each)) for each in prompts], self._cache.spec)
