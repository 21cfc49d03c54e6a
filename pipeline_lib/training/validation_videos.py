"""Validation videos that are generated during training.

The ranks leave latents, since the VAE never shares a device with the transformer. A process of the lowest priority
decodes them on the CPU, and what it has not reached by the end is decoded on the device.
"""

import json
import multiprocessing
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from pipeline_lib.config.schema import Params
from pipeline_lib.console import quiet_libraries, warn
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.fileio import atomic, read_json, write_json
from pipeline_lib.inference.denoise import decode_video
from pipeline_lib.inference.prompts import VideoRequest, requests_for, spread
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.lifetime import end_quietly_with
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.constraints import generates_in_training
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.inputs import Predict
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.precision import CPU, encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.models.vae import VAE, AudioVAE
from pipeline_lib.parallel.devices import claim_devices, explaining_memory
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.tables import Rows
from pipeline_lib.training.validation import inference_advice
from pipeline_lib.utils.hardware import usable_cores


def videos_during_training(params: Params, spec: ModelSpec, latents: Rows) -> list[VideoRequest]:
    """Those to generate every `runtime.sample_every` steps."""
    if not generates_in_training(params, spec):
        return []
    return spread(requests_for(params, spec, latents), params.runtime.sample_count)


class ValidationVideos:
    def __init__(self, params: Params, model: LocatedModel, run_folder: Path) -> None:
        self._params = params
        self._model = model
        self.folder = run_folder / "samples"

    def generate(
        self,
        step: int,
        videos: VideoGenerator,
        expert_named: Callable[[str], AbstractContextManager[Predict]],
        device: torch.device,
        dims: ParallelDims,
        after_step: Callable[[], object],
    ) -> None:
        """Denoise this rank's share, and leave the latents to be decoded. Every rank must call it."""
        family = open_family(self._model)
        share = [(*each, videos.start([each[0]], family, device)) for each in dims.share_of(videos.requests, pad=True)]
        for name, (down_to, _) in self._model.spec.trained_experts.items():
            with expert_named(name) as predict:
                for request, _, denoising in share:
                    with explaining_memory(partial(_advice, request)):
                        denoising.run(predict, videos.conditions([request]), down_to, after_step)
        for request, counts, denoising in share:
            if counts and dims.leads_sp_group:
                entry = {"step": step, "prompt": request.prompt, "frames": request.shape[0]}
                entry |= {"settings": videos.settings_of(request), "stills": videos.image_frames(request)}
                tensors = {"value": denoising.video, "audio": denoising.audio}
                labels = {"entry": json.dumps(entry)}
                with atomic(self.folder / f"{step:09}-{request.name}.safetensors") as partial_file:
                    partial_file.write_bytes(
                        save(
                            {name: each.cpu().contiguous() for name, each in tensors.items() if each is not None},
                            labels,
                        )
                    )

    def pending(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.safetensors"))

    def has(self, step: int, videos: VideoGenerator) -> bool:
        return all(any(self.folder.glob(f"{step:09}-{request.name}.*")) for request in videos.requests)

    def decoded(self) -> list[dict[str, Any]]:
        """Each one's step, prompt and file, by step."""
        found = []
        for video in sorted(self.folder.glob("[!.]*.mp4")):
            with suppress(OSError, ReelmillError):  # Its description is written second.
                found.append(read_json(video.with_suffix(".json")) | {"mp4": video})
        return found

    def start_decoding(self) -> BaseProcess:
        process = multiprocessing.get_context("spawn").Process(
            target=self._decode_in_background, args=(os.getpid(),), daemon=True
        )
        process.start()
        return process

    def decode_the_rest(self) -> None:
        if self.pending():
            with claim_devices(1, most=1) as [device]:
                dtype = encoding_dtype(self._params.extract.precision, device)
                vaes = self._open_vaes(device, dtype)
                for path in self.pending():
                    try:
                        self._decode(path, *vaes)
                    except Exception as error:  # Whatever it is, it is not worth the run's result.
                        warn(f"the video {path} is left out: {first_line(error)}")
                        path.rename(path.with_suffix(".damaged"))

    def _decode_in_background(self, parent: int) -> None:
        end_quietly_with(parent)
        quiet_libraries()
        torch.set_num_threads(max(1, usable_cores() // 4))
        with suppress(Exception):  # It is tried again at the end, where a failure is explained.
            vae, audio_vae = self._open_vaes(CPU, torch.float32)
            vae.use_tiles()
            for path in self.pending():
                self._decode(path, vae, audio_vae)

    def _open_vaes(self, device: torch.device, dtype: torch.dtype) -> tuple[VAE, AudioVAE | None]:
        family = open_family(self._model)
        return family.vae(device, dtype), family.audio_vae(device) if family.spec.audio else None

    def _decode(self, path: Path, vae: VAE, audio_vae: AudioVAE | None) -> None:
        with safe_open(path, "pt") as file:
            latents, entry = file.get_tensor("value").clone(), json.loads(file.metadata()["entry"])
            audio = audio_vae.decode(file.get_tensor("audio")[0]) if audio_vae else None
        frames = decode_video(latents, entry.pop("frames"), entry.pop("stills"), vae, self._model.spec)
        with atomic(path.with_suffix(".mp4")) as partial_file:
            write_mp4(partial_file, frames, self._params.buckets.fps, audio=audio)
        write_json(path.with_suffix(".json"), entry)
        path.unlink()


def _advice(request: VideoRequest) -> str:
    advice = inference_advice("a validation video", BatchShape(1, *request.shape))
    return f"{advice} runtime.sample_every: null generates none in training."
