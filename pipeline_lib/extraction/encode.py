"""Encode clips and captions into the store, one process per device."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.conditioning.cached import CachedCondition, ConditionKind
from pipeline_lib.conditioning.control import Control
from pipeline_lib.conditioning.encode import videos_of
from pipeline_lib.conditioning.extra import control_video, loss_weights, packed_mask
from pipeline_lib.config.schema import Params
from pipeline_lib.console import pluralize, progress, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.decode import AUDIO, FRAMES, AudioFormat, Decoded, ToDecode, decode_with_inputs
from pipeline_lib.extraction.jobs import ClipJob, ExtractionWork, divide
from pipeline_lib.memory.encoding import batch_size
from pipeline_lib.models.family import ImageEncoder
from pipeline_lib.models.identity import ModelIdentity, check_identity
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.precision import allow_tf32, dtype_name, encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.spec import PROMPT_EMBEDS, ModelSpec
from pipeline_lib.models.vae import AudioVAE, tiled
from pipeline_lib.parallel.devices import explaining_memory, free_gpu_memory
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.store import Store
from pipeline_lib.store.pack import PackWriter
from pipeline_lib.store.tensors import named_to_bytes, to_bytes
from pipeline_lib.utils.hardware import decoder_processes

_TEXTS_WORTH_A_PROCESS = 256


@dataclass(frozen=True)
class _Job:
    params: Params
    model: LocatedModel
    store: Store
    identity: ModelIdentity
    share: ExtractionWork


def encode_all(
    params: Params, model: LocatedModel, store: Store, identity: ModelIdentity, work: ExtractionWork
) -> None:
    # Texts are quick, so a few are not worth a second copy of their encoder.
    most = len(work.clips) or math.ceil(len(work.texts) / _TEXTS_WORTH_A_PROCESS)
    with claim_workers(params.runtime, store, most, is_independent=True) as launcher:
        say(
            f"Encoding {pluralize(len(work.clips), 'window')} and {pluralize(len(work.texts), 'text')} on "
            f"{launcher.description}"
        )
        cut = sum(
            launcher.run(
                _encode_share, [_Job(params, model, store, identity, share) for share in divide(work, launcher.size)]
            )
        )
    if cut:
        length = model.spec.text_length
        say(f"Cut at the limit of {length} tokens (model.text_length): {pluralize(cut, 'caption')}")


def _encode_share(worker: Worker, job: _Job) -> int:
    allow_tf32(False)  # What is stored as fp32 is fp32.
    cut = _encode_texts(worker, job)
    free_gpu_memory()
    if job.share.clips:
        _encode_clips(worker, job)
    return cut


def _encode_texts(worker: Worker, job: _Job) -> int:
    """Store each key's caption. Returns how many were cut."""
    texts = job.share.texts
    if not texts:
        return 0
    dtype = encoding_dtype(job.params.extract.precision, worker.device)
    encoder = open_family(job.model).text_encoder(worker.device, dtype)
    # There may have been a long wait since the cache keys were made.
    check_identity(job.model, job.store, job.identity)
    cut = 0
    with (
        job.store.text.writer({"dtype": dtype_name(dtype)}) as writer,
        progress("texts", len(texts), counted=worker.world_size == 1, shown=worker.rank == 0) as bar,
    ):
        for key, caption in texts.items():
            embeddings = encoder.encode(caption)
            _check_shapes(embeddings, job.model.spec)
            for each in embeddings.values():
                _check_finite(each, f"the embedding of the caption {caption[:80]!r}", dtype)
            writer.add(key, named_to_bytes(embeddings, PROMPT_EMBEDS))
            cut += encoder.truncates(caption)
            bar.update()
    return cut


def _encode_clips(worker: Worker, job: _Job) -> None:
    clips = job.share.clips
    runtime = job.params.runtime
    pixels = sum(clip.pixels for clip in clips)
    dtype = encoding_dtype(job.params.extract.precision, worker.device)
    family = open_family(job.model)
    spec = job.model.spec
    vae = family.vae(worker.device, dtype)
    kinds = {condition.kind for clip in clips for condition in clip.conditions}
    image_encoder = family.image_encoder(worker.device, dtype) if ConditionKind.FEATURES in kinds else None
    audio_vae = family.audio_vae(worker.device) if ConditionKind.AUDIO in kinds else None
    check_identity(job.model, job.store, job.identity)
    path = vae.optimize(runtime.tuned, pixels * spec.vae_flops)
    batcher = Batcher(tiled(vae.encode, job.params.extract.tile, spec.spatial_compression), worker.device)
    decoders = decoder_processes(runtime.workers, worker.local_world_size)
    with (
        job.store.latents.writer({"dtype": dtype_name(dtype), "path": path}) as writer,
        closing(decode_with_inputs([_to_decode(clip, spec) for clip in clips], decoders)) as results,
        # Shares cost the same, so the first rank's time left is everyone's.
        progress(f"latents ({path})", pixels, counted=False, shown=worker.rank == 0) as bar,
    ):
        encoder = _ClipEncoder(spec, dtype, writer, batcher, image_encoder, audio_vae)
        for number, decoded in results:
            encoder.encode(clips[number], decoded)
            bar.update(clips[number].pixels)
        batcher.finish()


def _to_decode(clip: ClipJob, spec: ModelSpec) -> ToDecode:
    inputs = {extra: clip.input_files[extra.path] for each in clip.conditions for extra in clip.inputs_of(each)}
    audio = None
    if spec.audio and any(each.kind is ConditionKind.AUDIO for each in clip.conditions):
        _, latents = spec.audio_shape(clip.window.frames)
        audio = AudioFormat(spec.fps, spec.audio.sample_rate, latents * spec.audio.samples_per_latent)
    return ToDecode(clip.file, clip.window, inputs, audio)


@dataclass(frozen=True)
class _ClipEncoder:
    """Stores all that each clip lacks, or the reason why it cannot be made."""

    spec: ModelSpec
    dtype: torch.dtype
    writer: PackWriter
    batcher: "Batcher"
    image_encoder: ImageEncoder | None
    audio_vae: AudioVAE | None

    def encode(self, clip: ClipJob, decoded: Decoded) -> None:
        frames = decoded[FRAMES]
        if isinstance(frames, str):
            if clip.has_latent:
                raise ReelmillError(f"{clip.file.path} was encoded before, but now cannot be decoded: {frames}")
            return self._fail(clip.key, frames)
        if not clip.has_latent:
            self.batcher.add([torch.from_numpy(frames)], partial(self._store, clip.key, clip))

        @lru_cache(maxsize=1)  # A control's parts follow each other.
        def pixels_of(control: Control) -> tuple[np.ndarray, np.ndarray]:
            files = (decoded.get(each) if each else None for each in (clip.inputs.control, clip.inputs.mask))
            return control.pixels(frames, *(each if isinstance(each, np.ndarray) else None for each in files))

        for condition in clip.conditions:
            if failed := [each for each in clip.inputs_of(condition) if isinstance(decoded[each], str)]:
                self._fail(condition.key, f"its {failed[0].role.noun} cannot be used: {decoded[failed[0]]}")
            elif condition.control:
                self._encode_control(clip, condition, *pixels_of(condition.control))
            else:
                own = AUDIO if condition.kind is ConditionKind.AUDIO else condition.extra or FRAMES
                self._encode_condition(clip, condition, decoded[own])

    def _encode_control(
        self, clip: ClipJob, condition: CachedCondition, video: np.ndarray, generated: np.ndarray
    ) -> None:
        store = partial(self._store, condition.key, clip)
        if condition.kind is ConditionKind.CONTROL_MASK:
            store(packed_mask(generated, self.spec))
        else:
            self.batcher.add([control_video(condition.kind, video, generated)], store)

    def _encode_condition(self, clip: ClipJob, condition: CachedCondition, source: np.ndarray | str) -> None:
        store = partial(self._store, condition.key, clip)
        kind = condition.kind
        if isinstance(source, str):
            self._fail(condition.key, source)
        elif self.audio_vae and kind is ConditionKind.AUDIO:
            store(self.audio_vae.encode(torch.from_numpy(source)))
        elif self.image_encoder and kind is ConditionKind.FEATURES:
            store(self.image_encoder.encode(torch.from_numpy(source[0])))
        elif kind is ConditionKind.LOSS_MASK:
            store(loss_weights(source, self.spec))
        elif kind is ConditionKind.REFERENCE:
            self.batcher.add([torch.from_numpy(source)], store)
        else:
            self.batcher.add(videos_of(kind, torch.from_numpy(source), self.spec, condition.degradation), store)

    def _store(self, key: str, clip: ClipJob, tensor: Tensor) -> None:
        _check_finite(tensor, f"the latent of {clip.file.path}", self.dtype)
        self.writer.add(key, to_bytes(tensor))

    def _fail(self, key: str, reason: str) -> None:
        self.writer.add(key, reason.encode(errors="backslashreplace"), failed=True)


def _check_shapes(embeddings: dict[str, Tensor], spec: ModelSpec) -> None:
    """Check text embeddings before they are cached, since a family may come from another package."""
    expected = spec.text_shapes()
    found = {name: tuple(each.shape) for name, each in embeddings.items()} if isinstance(embeddings, dict) else {}
    fits = found.keys() == expected.keys() and all(
        len(shape) == 2 and shape[0] <= expected[name][0] and shape[1] == expected[name][1]
        for name, shape in found.items()
    )
    if not fits:
        raise ReelmillError(
            f"the text encoder of {spec.family} gave {found or type(embeddings).__name__}, and its spec's text_shapes "
            f"allows {expected}. Make them agree."
        )


def _check_finite(tensor: Tensor, subject: str, dtype: torch.dtype) -> None:
    if not tensor.isfinite().all():
        fix = "Check the model's weights"
        if dtype != torch.float32:
            fix += ", or set extract.precision: fp32"
        raise ReelmillError(f"{subject} is not finite, and was not stored. {fix}.")


@dataclass
class _Item:
    done: Callable[[Tensor], None]
    lacking: int
    moments: dict[int, Tensor] = field(default_factory=dict)


_Place = tuple[_Item, int]


class Batcher:
    """Keeps the VAE busy: short clips and images go through it together, and the host works while it does."""

    def __init__(self, encode: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._encode = encode
        self._device = device
        self._waiting: dict[tuple[torch.Size, torch.dtype], list[tuple[_Place, Tensor]]] = {}
        self._running: tuple[list[_Place], Tensor, torch.Event] | None = None

    def add(self, videos_thwc: Sequence[Tensor], done: Callable[[Tensor], None]) -> None:
        """Within a later call, `done` is given their moments on the host, one after the other in time."""
        item = _Item(done, len(videos_thwc))
        for number, video in enumerate(videos_thwc):
            kind = (video.shape, video.dtype)
            alike = self._waiting.setdefault(kind, [])
            alike.append(((item, number), video))
            if len(alike) == batch_size(video.shape, self._device.type):
                self._start(self._waiting.pop(kind))

    def finish(self) -> None:
        while self._waiting:
            self._start(self._waiting.popitem()[1])
        self.collect()

    def collect(self) -> None:
        """Wait for the batch that is on the device."""
        if self._running:
            places, moments, arrived = self._running
            self._running = None
            arrived.synchronize()
            for (item, number), own in zip(places, moments, strict=False):
                item.moments[number] = own
                item.lacking -= 1
                if not item.lacking:
                    item.done(torch.cat([item.moments[each] for each in sorted(item.moments)], dim=1))

    def _start(self, batch: list[tuple[_Place, Tensor]]) -> None:
        places, videos = zip(*batch, strict=True)
        on_gpu = self._device.type == "cuda"
        frames, height, width, _ = videos[0].shape
        # Always full: in a batch of another size a latent may round otherwise, and cuDNN searches for kernels again.
        videos += videos[:1] * (batch_size(videos[0].shape, self._device.type) - len(videos))
        pixels = torch.empty(len(videos), *videos[0].shape, dtype=videos[0].dtype, pin_memory=on_gpu)
        tile = max(32, min(512, max(height, width) // 64 * 32))
        fix = f"Try runtime.tuned: false, which takes less and loses nothing, or else extract.tile: {tile}."
        with explaining_memory(lambda: f"while encoding the bucket {height}×{width}×{frames}. {fix}"):
            moments = self._encode(torch.stack(videos, out=pixels)).to("cpu", non_blocking=True)
        arrived = torch.get_device_module(self._device).Event()
        arrived.record()
        self.collect()  # The one before, which is stored while the device works on this one.
        self._running = list(places), moments, arrived
        if not on_gpu:
            self.collect()
