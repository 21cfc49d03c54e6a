"""The features of generated videos and real clips: from the store, or else from `evaluate.encoder`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load, save

from pipeline_lib.console import progress, silenced
from pipeline_lib.dataset.probe import Scanned
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.evaluation.scores import VideoFeatures, motion_and_flicker
from pipeline_lib.extraction.cache_keys import latent_key
from pipeline_lib.extraction.decode import decode_all
from pipeline_lib.media.read import read_all
from pipeline_lib.models.loading.hub import Repository
from pipeline_lib.parallel.devices import claim_devices, is_out_of_memory
from pipeline_lib.project import ENCODER, Project
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.utils.archives import source_signature
from pipeline_lib.utils.hashing import digest, file_sha256
from pipeline_lib.utils.object_storage import storage_errors_first
from pipeline_lib.window import Window

FEATURE_CACHE_VERSION = 1  # Raise it when a change to the code gives other features for the same input.
_FRAMES = 8  # of each video, that the encoder sees


class FrameEncoder:
    """An image model of transformers, such as DINOv2, or the image half of one such as CLIP."""

    def __init__(self, repository: Repository, device: torch.device) -> None:
        # Here, since these take seconds to import, and stored features need none of it.
        from transformers import AutoImageProcessor, AutoModel
        from transformers.utils import logging

        logging.disable_progress_bar()
        self._device = device
        try:
            self._processor = AutoImageProcessor.from_pretrained(
                repository.folder, backend="pil", trust_remote_code=False
            )
            model, loading = AutoModel.from_pretrained(
                repository.folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            # A classifier's checkpoint has no weights for the pooling layer, which would be random.
            self._is_pooled = not loading["missing_keys"]
            if lacking := [name for name in loading["missing_keys"] if not name.startswith("pooler.")]:
                raise ValueError(f"it has no weights for {min(lacking)}")
            self._model = getattr(model, "vision_model", model).to(device)
            self.features_of(np.zeros((1, 32, 32, 3), np.uint8))
        except Exception as error:  # transformers raises many kinds, and so do the readers that it calls.
            if is_out_of_memory(error):
                raise
            raise ReelmillError(
                f"{repository.name} ({ENCODER}) cannot be loaded as an image encoder: {first_line(error)[:200]}. Give "
                "one with safetensors weights, such as facebook/dinov2-small, or null for no scores. Training is kept."
            ) from error

    @torch.no_grad()
    def features_of(self, video: np.ndarray) -> VideoFeatures:
        """Of uint8 [T, H, W, 3]."""
        chosen = np.linspace(0, len(video) - 1, min(_FRAMES, len(video))).round().astype(int)
        inputs = self._processor(list(video[chosen]), input_data_format="channels_last", return_tensors="pt")
        output = self._model(pixel_values=inputs["pixel_values"].to(self._device))
        pooled = output.get("pooler_output") if self._is_pooled else None
        frames = output.last_hidden_state.mean(1) if pooled is None else pooled.flatten(1)
        return VideoFeatures(torch.nn.functional.normalize(frames, dim=1).cpu().numpy(), *motion_and_flicker(video))


@dataclass(frozen=True)
class RealClip:
    """A sample of the footage, as it is cropped for training."""

    row: Any  # of the latents table
    features: VideoFeatures


class FeatureCache:
    """Use it in a `with`. It takes a device, and loads the encoder, only if the store lacks something."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._model = project.side_models[ENCODER]
        self._model.find()
        self._identity = digest("features", FEATURE_CACHE_VERSION, self._model.identity(project.store))
        self._encoder: FrameEncoder | None = None
        self._stack = ExitStack()
        self._new: dict[str, VideoFeatures] = {}
        self.unread = 0  # real clips that have no features, since their files are gone or do not decode

    def __enter__(self) -> Self:
        store = self._project.store
        store.create()
        store.features.refresh()
        self._writer = self._stack.enter_context(store.features.writer({"model": self._model.name}))
        return self

    def __exit__(self, *error: Any) -> None:
        self._encoder = None
        self._stack.__exit__(*error)

    @property
    def encoded(self) -> int:
        """How many videos the store lacked."""
        return len(self._new)

    def of_video(self, path: Path) -> VideoFeatures:
        key = digest(self._identity, file_sha256(path))
        return self._stored(key) or self._encode(key, read_all(path))

    def of_clips(self, rows: pd.DataFrame, label: str) -> list[RealClip]:
        """For rows of the latents table, in their order, without those that cannot be read."""
        keys = [latent_key(row.sha256, Window.of(row), self._identity) for row in rows.itertuples()]
        found = {key: self._stored(key) for key in keys}
        is_missing = np.array([found[key] is None for key in keys], bool)
        missing = rows.assign(key=keys)[is_missing].drop_duplicates("key")
        with progress(label, len(missing)) as bar:
            for row, frames in self.read(missing):
                found[row.key] = self._encode(row.key, frames)
                bar.update()
        clips = [RealClip(row, each) for row, key in zip(rows.itertuples(), keys, strict=True) if (each := found[key])]
        self.unread += len(rows) - len(clips)
        return clips

    def read(self, rows: pd.DataFrame) -> Iterator[tuple[Any, np.ndarray]]:
        """Each row whose file is there and decodes, with its frames. Training needs only the store, so some may not."""
        project = self._project
        wanted: list[tuple[Any, Scanned]] = []
        for source, group in rows.groupby("source"):
            files = Probes(project.store, project.source_place(source)).scanned(group["path"], group["sha256"])
            for row, file in zip(group.itertuples(), files, strict=True):
                # A clip that is out of reach for a moment would change the scores.
                with storage_errors_first(), suppress(OSError, ReelmillError):
                    file.confirm(source_signature(file.path), decoded=True)
                    wanted.append((row, file))
        if wanted:
            with closing(decode_all([(file, Window.of(row)) for row, file in wanted], project.workers)) as results:
                for number, frames in results:
                    if not isinstance(frames, str):
                        yield wanted[number][0], frames

    def _stored(self, key: str) -> VideoFeatures | None:
        if key in self._new:
            return self._new[key]
        try:
            tensors = load(self._project.store.features.read(key))
        except CacheMiss:
            return None
        return VideoFeatures(tensors["frames"], *tensors["motion_and_flicker"].tolist())

    def _encode(self, key: str, video: np.ndarray) -> VideoFeatures:
        if self._encoder is None:
            with silenced(progress=sys.stderr.isatty()):
                repository = self._model.download()
            [device] = self._stack.enter_context(claim_devices(1, most=1, advice=f"Give a smaller {ENCODER}."))
            self._encoder = FrameEncoder(repository, device)
        features = self._new[key] = self._encoder.features_of(video)
        tensors = {"frames": features.frames, "motion_and_flicker": np.array([features.motion, features.flicker])}
        self._writer.add(key, save(tensors))
        return features
