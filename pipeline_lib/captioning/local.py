"""Captions from a vision-language model in transformers, with one process per device."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PROCESSOR_MAPPING, AutoConfig, AutoModelForImageTextToText
from transformers.utils import logging as transformers_logging

from pipeline_lib.captioning.request import Answer, CaptionJob, decoded
from pipeline_lib.config.schema import Caption, Params
from pipeline_lib.console import pluralize, progress, say
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.models.loading.hub import Repository
from pipeline_lib.models.precision import dtype_name, encoding_dtype
from pipeline_lib.parallel.devices import explaining_memory, is_out_of_memory
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.store import Store
from pipeline_lib.utils.hardware import decoder_processes

_MEMORY_ADVICE = (
    "while captioning. Lower caption.max_images or caption.resolution, take a smaller caption.model, or use a server "
    "(caption.url)."
)


@dataclass(frozen=True)
class _Share:
    params: Params
    repository: Repository
    store: Store
    jobs: Sequence[CaptionJob]


def caption_on_devices(params: Params, repository: Repository, store: Store, jobs: Sequence[CaptionJob]) -> None:
    """Stores the answers."""
    with claim_workers(params.runtime, store, len(jobs), is_independent=True) as launcher:
        say(f"Captioning {pluralize(len(jobs), 'clip')} with {repository.name} on {launcher.description}")
        shares = [_Share(params, repository, store, jobs[rank :: launcher.size]) for rank in range(launcher.size)]
        launcher.run(_caption_share, shares)


def _caption_share(worker: Worker, share: _Share) -> None:
    settings = share.params.caption
    decoders = decoder_processes(share.params.runtime.workers, worker.local_world_size)
    with explaining_memory(lambda: _MEMORY_ADVICE):
        model = VisionLanguageModel(share.repository, settings, worker.device)
        with (
            share.store.captions.writer({"model": settings.model, "dtype": dtype_name(model.dtype)}) as writer,
            progress("caption", len(share.jobs), counted=worker.world_size == 1, shown=worker.rank == 0) as bar,
            closing(decoded(share.jobs, decoders)) as ready,
        ):
            for job, frames in ready:
                answer = frames if isinstance(frames, Answer) else model.answer(frames, job.prompt)
                job.store(answer, writer, settings)
                bar.update()


class VisionLanguageModel:
    """It takes one clip at a time and decodes greedily, so that a caption does not depend on the other clips."""

    def __init__(self, repository: Repository, settings: Caption, device: torch.device) -> None:
        self.dtype = encoding_dtype("auto", device)
        self._name = repository.name
        self._max_tokens = settings.max_tokens
        self._device = device
        transformers_logging.disable_progress_bar()
        try:
            config = AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
            self._processor = _without_videos(PROCESSOR_MAPPING[type(config)]).from_pretrained(repository.folder)
            # With use_kernels, transformers would fetch code from the hub for a GPU, and fail where it cannot.
            self._model, loading = AutoModelForImageTextToText.from_pretrained(
                repository.folder,
                dtype=self.dtype,
                device_map=device,
                use_safetensors=True,
                use_kernels=False,
                output_loading_info=True,
            )
            if loading["missing_keys"]:
                raise ValueError(f"it has no weights for {min(loading['missing_keys'])}")
        except Exception as error:  # transformers raises many kinds, and so do the readers that it calls.
            if is_out_of_memory(error):
                raise
            raise ReelmillError(
                f"{repository.name} (caption.model) cannot be loaded as a vision-language model: {first_line(error)}. "
                "Give one that transformers' AutoModelForImageTextToText loads. "
                f"If it is one: {repository.refetch_advice}."
            ) from error
        if hasattr(self._processor.image_processor, "do_image_splitting"):  # Or each frame would become 17 tiles.
            self._processor.image_processor.do_image_splitting = False

    @torch.no_grad()
    def answer(self, frames: np.ndarray, prompt: str) -> Answer:
        images = [{"type": "image", "image": Image.fromarray(frame)} for frame in frames]
        messages = [{"role": "user", "content": [*images, {"type": "text", "text": prompt}]}]
        try:
            inputs = self._processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            ).to(self._device, dtype=self.dtype)
        except ValueError as error:
            if not self._processor.chat_template:
                cause = f"{self._name} (caption.model) has no chat template"
                raise ReelmillError(f"{cause}. Give the model's instruction-tuned version.") from error
            return Answer(f"the model does not take its frames: {first_line(error)}", failed=True)
        # One more than is allowed, to tell an answer that ends at the limit from one that would go on.
        output = self._model.generate(**inputs, do_sample=False, max_new_tokens=self._max_tokens + 1)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        text = self._processor.decode(tokens, skip_special_tokens=True)
        return Answer.of(text, was_cut_off=len(tokens) > self._max_tokens)


def _without_videos(processor_class: Any) -> Any:
    """Frames are given as images. transformers' video processors need torchvision, which is not a dependency."""

    def get_attributes(_: Any) -> list[str]:
        return [name for name in processor_class.get_attributes() if name != "video_processor"]

    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(get_attributes)})
