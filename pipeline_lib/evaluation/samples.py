"""Samples for the evaluation prompts."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipeline_lib.config.schema import DEMO
from pipeline_lib.dataset import demo
from pipeline_lib.evaluation.generation import denoise
from pipeline_lib.extraction.encode import encode_all
from pipeline_lib.extraction.items import read_tensor
from pipeline_lib.extraction.jobs import Share, caption_keys, missing_texts
from pipeline_lib.fileio import safe_name
from pipeline_lib.hashing import digest
from pipeline_lib.media.write import write_gif, write_mp4, write_overview
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.protocols import Codec, Family, Predict
from pipeline_lib.models.tensors import denormalise, pad_text
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws, Purpose, ids_of
from pipeline_lib.tables import largest_buckets

_AUTOMATIC_PROMPTS = 4
_OVERVIEW_CELLS = 32


@dataclass(frozen=True)
class Request:
    prompt: str
    take: int
    name: str

    @property
    def files(self) -> dict[str, str]:
        return {kind: f"samples/{self.name}.{kind}" for kind in ("mp4", "gif")}


class Samples:
    """In three phases, so that the text encoder, transformer and VAE need not share the device."""

    def __init__(self, project: Project, latents: pd.DataFrame, identity: ModelIdentity) -> None:
        """Embeds the prompts that the store lacks."""
        self._project = project
        settings = project.params.evaluate
        trained, held_out = (largest_buckets(latents, split) for split in ("train", "holdout"))
        prompts = _automatic_prompts(pd.concat([held_out, trained])) if settings.prompts == "auto" else settings.prompts
        self._requests = [
            Request(prompt, take, f"{number:02}-{safe_name(prompt)}-{take}")
            for number, prompt in enumerate(dict.fromkeys(prompts))
            for take in range(settings.samples_per_prompt)
        ]
        usual = _fullest_bucket(trained)
        self._shape = (settings.frames or usual[0], settings.height or usual[1], settings.width or usual[2])
        size = project.params.runtime.per_pass(usual[3]) if self._shape == usual[:3] else 1
        # The same batches on any number of ranks.
        self.batches = [self._requests[first : first + size] for first in range(0, len(self._requests), size)]

        texts = {*prompts, settings.negative_prompt} if self._requests else set()
        self._keys = caption_keys(texts, project, identity)
        if missing := missing_texts(self._keys, project):
            encode_all(project, identity, Share(texts=missing))
            project.store.text.refresh()

    def generate(
        self,
        batch: list[Request],
        predict: Predict,
        family: Family,
        device: torch.device,
        after_step: Callable[[], object],
    ) -> dict[Request, Tensor]:
        """Normalised latents, on the CPU."""
        settings = self._project.params.evaluate
        shape = self._project.model.spec.latent_shape(*self._shape)
        # By the prompt's text, so that experiments, and edits to other prompts, share the noise.
        ids = ids_of(digest(request.prompt) for request in batch)
        draws = [Draws(0, request.take, int(each)) for request, each in zip(batch, ids, strict=True)]
        noise = torch.from_numpy(np.stack([each.normal(Purpose.GENERATION, shape) for each in draws])).to(device)
        text = self._text([request.prompt for request in batch]).to(device)
        negative = self._text([settings.negative_prompt] * len(batch)).to(device)
        guidance = self._project.guidance
        latents = denoise(predict, family.scheduler(), noise, text, negative, settings.steps, guidance, after_step)
        return dict(zip(batch, latents.cpu().split(1), strict=True))

    def write(self, generated: dict[Request, Tensor], codec: Codec, folder: Path) -> None:
        fps = self._project.params.buckets.fps
        for request, latents in generated.items():
            frames = codec.decode(denormalise(latents, self._project.model.spec))[0].cpu().numpy()
            write_mp4(folder / request.files["mp4"], frames, fps)
            write_gif(folder / request.files["gif"], frames, fps)

    def finish(self, folder: Path) -> list[dict[str, Any]]:
        """Once all are written: writes `samples.gif`, and returns each sample's prompt and files."""
        shown = [folder / request.files["mp4"] for request in self._requests[:_OVERVIEW_CELLS]]
        write_overview(folder / "samples.gif", shown, self._project.params.buckets.fps)
        return [{"prompt": request.prompt, **request.files} for request in self._requests]

    def _text(self, prompts: list[str]) -> Tensor:
        embeddings = [read_tensor(self._project.store.text, self._keys[prompt]) for prompt in prompts]
        return pad_text(embeddings, self._project.model.spec)


def _automatic_prompts(rows: pd.DataFrame) -> list[str]:
    """Held-out rows come first, since captions that training never saw show the most."""
    if (rows["source"] == DEMO).all():
        return list(demo.PROMPTS)
    return list(rows["captions"].explode().drop_duplicates()[:_AUTOMATIC_PROMPTS])


def _fullest_bucket(rows: pd.DataFrame) -> tuple[int, ...]:
    """Frames, height, width and batch size; of a video bucket, if there is one."""
    videos = rows[rows["frames"] > 1]
    sizes = (videos if len(videos) else rows).groupby(["frames", "height", "width", "batch_size"]).size()
    return tuple(map(int, sizes.idxmax()))
