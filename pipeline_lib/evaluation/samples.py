"""Samples for the evaluation prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipeline_lib.config.schema import DEMO
from pipeline_lib.console import progress
from pipeline_lib.dataset import demo
from pipeline_lib.evaluation.generation import denoise
from pipeline_lib.extraction.encode import encode_texts
from pipeline_lib.extraction.items import read_tensor
from pipeline_lib.extraction.jobs import caption_keys, missing_texts
from pipeline_lib.fileio import safe_name
from pipeline_lib.hashing import digest
from pipeline_lib.media.write import write_gif, write_mp4, write_overview
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.protocols import Codec, Family, Predict
from pipeline_lib.models.tensors import denormalise, pad_text
from pipeline_lib.parallel.launch import Worker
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


class Samples:
    """In three phases, so that the text encoder, transformer and VAE need not share the device."""

    def __init__(self, project: Project, latents: pd.DataFrame, identity: ModelIdentity, device: torch.device) -> None:
        """Embeds the prompts that the store lacks."""
        self._project, self._device = project, device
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
        self._latents: list[Tensor] = []
        self._batch_size = project.params.runtime.per_pass(usual[3]) if self._shape == usual[:3] else 1

        texts = {*prompts, settings.negative_prompt} if self._requests else set()
        self._keys = caption_keys(texts, project, identity)
        encode_texts(Worker(0, 1, device), project, identity, missing_texts(self._keys, project))
        project.store.text.refresh()

    def __len__(self) -> int:
        return len(self._requests)

    def generate(self, predict: Predict, family: Family) -> None:
        settings, size = self._project.params.evaluate, self._batch_size
        shape = self._project.model.spec.latent_shape(*self._shape)
        groups = [self._requests[first : first + size] for first in range(0, len(self), size)]
        with progress("samples", len(groups) * settings.steps, counted=False) as bar:
            for group in groups:
                # By the prompt's text, so that experiments, and edits to other prompts, share the noise.
                ids = ids_of(digest(request.prompt) for request in group)
                draws = [Draws(0, request.take, int(each)) for request, each in zip(group, ids, strict=True)]
                noise = torch.from_numpy(np.stack([each.normal(Purpose.GENERATION, shape) for each in draws]))
                text = self._text([request.prompt for request in group])
                negative = self._text([settings.negative_prompt] * len(group))
                steps, guidance = settings.steps, self._project.guidance
                latents = denoise(
                    predict,
                    family.scheduler(),
                    noise.to(self._device),
                    text,
                    negative,
                    steps,
                    guidance,
                    bar.update,
                )
                self._latents += latents.cpu().split(1)

    def write(self, codec: Codec, folder: Path) -> list[dict[str, Any]]:
        """Writes `samples/` and `samples.gif`, and returns each sample's prompt and files."""
        fps, index = self._project.params.buckets.fps, []
        (folder / "samples").mkdir(parents=True, exist_ok=True)
        for request, latents in zip(self._requests, self._latents, strict=True):
            frames = codec.decode(denormalise(latents, self._project.model.spec))[0].cpu().numpy()
            files = {kind: f"samples/{request.name}.{kind}" for kind in ("mp4", "gif")}
            write_mp4(folder / files["mp4"], frames, fps)
            write_gif(folder / files["gif"], frames, fps)
            index.append({"prompt": request.prompt, **files})
        shown = [folder / entry["mp4"] for entry in index[:_OVERVIEW_CELLS]]
        write_overview(folder / "samples.gif", shown, fps)
        return index

    def _text(self, prompts: list[str]) -> Tensor:
        embeddings = [read_tensor(self._project.store.text, self._keys[prompt]) for prompt in prompts]
        return pad_text(embeddings, self._project.model.spec).to(self._device)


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
