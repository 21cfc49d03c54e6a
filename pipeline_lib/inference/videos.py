"""Make the samples that are asked for, from what the store holds."""

from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.conditioning.masks import MaskGenerator
from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.extraction.encode import encode_all
from pipeline_lib.extraction.jobs import ExtractionWork, caption_keys, missing_texts
from pipeline_lib.extraction.reader import ConditioningReader
from pipeline_lib.inference.denoise import Conditions, Denoising, decode_sample, draws_for
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.media.write import write_gif, write_mp4, write_overview
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.latents import pad_text
from pipeline_lib.models.protocols import VAE, Family
from pipeline_lib.project import Project
from pipeline_lib.store.tensors import read_tensor

_OVERVIEW_CELLS = 32


class VideoGenerator:
    """In three phases, so that the text encoder, transformer and VAE need not share the device."""

    def __init__(self, project: Project, identity: ModelIdentity, requests: list[VideoRequest]) -> None:
        """Embeds the prompts that the store lacks."""
        self._project, self._identity, self.requests = project, identity, requests
        self.batches: list[list[VideoRequest]] = []  # the same on any number of ranks
        for (_, batch_size), group in groupby(self.requests, lambda request: (request.shape, request.batch_size)):
            alike, size = list(group), project.params.runtime.per_pass(batch_size)
            self.batches += [alike[first : first + size] for first in range(0, len(alike), size)]

        texts = {text for each in self.requests for text in (each.prompt, project.params.evaluate.negative_prompt)}
        self._keys = caption_keys(texts, project, identity)
        project.store.references.add(project.root, self._keys.values())
        project.store.text.refresh()
        if missing := missing_texts(self._keys, project):
            encode_all(project, identity, ExtractionWork(texts=missing))
            project.store.text.refresh()

    def start(self, batch: list[VideoRequest], family: Family, device: torch.device) -> Denoising:
        shape, steps = self._project.model.spec.latent_shape(*batch[0].shape), self._project.params.evaluate.steps
        draws = [draws_for(request.prompt, request.take) for request in batch]
        return Denoising.start(family.scheduler(), shape, steps, draws, device)

    def conditions(self, batch: list[VideoRequest]) -> Conditions:
        text = self._text([request.prompt for request in batch])
        negative = self._text([self._project.params.evaluate.negative_prompt] * len(batch))
        return Conditions(
            text, negative, VisualConditioning.join([self._given(request) for request in batch]), self._project.guidance
        )

    def write(self, generated: dict[VideoRequest, Tensor], vae: VAE, folder: Path) -> None:
        fps, spec = self._project.params.buckets.fps, self._project.model.spec
        for request, latents in generated.items():
            frames = decode_sample(latents, request.shape[0], self.stills(request), vae, spec)
            write_mp4(folder / request.files["mp4"], frames, fps)
            write_gif(folder / request.files["gif"], frames, fps)

    def stills(self, request: VideoRequest) -> list[int]:
        """The latent frames that it is given as images."""
        length = self._project.model.spec.latent_frames(request.shape[0])
        return self._reader(request).stills(length, draws_for(request.prompt, request.take))

    def finish(self, folder: Path) -> None:
        """Once all are written: writes `samples.gif`, of those that have the first one's shape."""
        shown = [folder / each.files["mp4"] for each in self.requests if each.shape == self.requests[0].shape]
        write_overview(folder / "samples.gif", shown[:_OVERVIEW_CELLS], self._project.params.buckets.fps)

    def _given(self, request: VideoRequest) -> VisualConditioning:
        if request.clip is None:
            return VisualConditioning()
        key, draws = request.clip.latent_key, draws_for(request.prompt, request.take)
        return self._reader(request).read(key, read_tensor(self._project.store.latents, key), draws)

    def _reader(self, request: VideoRequest) -> ConditioningReader:
        return ConditioningReader(self._project, self._identity, MaskGenerator({request.mask: 1}))

    def _text(self, prompts: list[str]) -> Tensor:
        embeddings = [read_tensor(self._project.store.text, self._keys[prompt]) for prompt in prompts]
        return pad_text(embeddings, self._project.model.spec)
