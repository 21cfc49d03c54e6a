"""The disk and memory that a run needs, from shapes and configs alone."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.checkpoint.folders import sampled_weights_bytes
from pipeline_lib.config.phases import phases_of
from pipeline_lib.forecast.machine import Machine
from pipeline_lib.forecast.workload import Shape, Workload
from pipeline_lib.memory.encoding import vae_bytes
from pipeline_lib.memory.plan import GIB, TENSORS_SHARE, largest_batches, plan_memory, run_flops
from pipeline_lib.models.constraints import generates_in_training
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.sampling.turns import turns_in
from pipeline_lib.tables import ROW_BYTES
from pipeline_lib.utils.hardware import decoder_processes

_ITEM_BYTES = 140  # of its header, and its entry in the index
_DECODER_BYTES = 2**27
_HEAP_GAPS = 1.0  # What malloc holds beside tensors that come and go, as a share of those.
_TILE = 256  # about as diffusers decodes
_RANK_ROW_BYTES = 50  # for the order of an epoch
_PCIE_BYTES_PER_S = 1e10  # a little under what PCIe 3.0 × 16 gives; later generations are faster
_SWITCHES_AT_A_PAUSE = 2  # at most, for a checkpoint, a validation loss or validation videos
_USUAL_CARD = Machine.of_cards(1, 24 * GIB)
_TILES = (1024, 768, 512, 384, 256)


@dataclass(frozen=True)
class TooLargeToEncode:
    shape: Shape
    needed_bytes: float
    tile: int  # the largest with which it fits, or else the smallest worth trying


class Resources:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        params = workload.params
        self.workload = workload
        self.machine = machine
        self._params = params
        self._model = workload.model
        self.processes, self.local_world_size = machine.training_processes(params)
        self.plan = plan_memory(
            params,
            workload.model.spec,
            machine.training_itemsize(params),
            machine.device_type,
            machine.usable_bytes(self.local_world_size),
            self.processes,
            run_flops(workload.stream, params),
        )
        self._batch_shapes = largest_batches(workload.stream, params)
        self.swapped = self.plan.placement(self._batch_shapes).swapped

    @cached_property
    def buckets(self) -> list[dict[str, Any]]:
        """Each bucket's memory estimate, with its clips and samples in the first epoch of any phase."""
        stream = self.workload.stream
        epochs = [stream.of(phase).epochs.batches(0).rows for phase in phases_of(self.workload.params)]
        rows = np.flatnonzero(np.bincount(np.concatenate(epochs)))
        bucket_ids = stream.epochs.buckets[rows]
        clips = self.workload.rows["clip_id"].to_numpy()[rows]
        return [
            {"clips": len(pd.unique(clips[bucket_ids == number])), "samples": int((bucket_ids == number).sum())}
            | self._bucket_memory(shape)
            for number, shape in enumerate(self._batch_shapes)
        ]

    @cached_property
    def store(self) -> dict[str, float]:
        spec = self._model.spec
        workload = self.workload
        latent_size = self._itemsize("vae")
        text_size = self._itemsize("text_encoder")
        latents = 0.0
        for (frames, height, width), number in workload.videos.items():
            channels, _, *size = spec.latent_shape(frames, height, width)
            latents += number * (
                2 * channels * spec.latent_frames(frames) * math.prod(size) * latent_size + _ITEM_BYTES
            )
        if spec.image and spec.image.features:
            latents += workload.windows.total() * math.prod(spec.image.features) * latent_size
        if spec.audio:
            latents += sum(
                number * 8 * math.prod(spec.audio_shape(shape[0])) for shape, number in workload.windows.items()
            )
        tokens = spec.text_length if spec.text_is_padded else workload.captions.tokens.clip(max=spec.text_length).mean()
        text_values = sum(min(tokens, length) * width for length, width in spec.text_shapes().values())
        runtime = self._params.runtime
        steps = self._params.train.steps
        saves = math.ceil(steps / min(runtime.checkpoint_every, runtime.evaluate_every or steps))
        lora_snapshots = steps // runtime.export_every if runtime.export_every else 0
        snapshot_bytes: float = 2 * 4 * self._trainable * lora_snapshots
        if generates_in_training(self._params, spec):
            snapshot_bytes += sampled_weights_bytes(self._params, self._trainable)
        return {
            "latents": latents,
            "text": (workload.captions.distinct + spec.text_is_padded) * (text_values * text_size + _ITEM_BYTES),
            # One more than are kept: the best, or the one that is being written.
            "checkpoints": min(saves, runtime.keep_checkpoints + 1) * self._checkpoint_bytes + snapshot_bytes,
        }

    @cached_property
    def extraction_bytes(self) -> float:
        """The peak memory of extraction on one device."""
        itemsize = self._itemsize("vae")
        vae_peaks = [
            vae_bytes(self._model.spec, shape, itemsize, self.machine.device_type, self._params.extract.tile)
            for shape in self.workload.videos
        ]
        text_encoder = self._text_encoder_bytes
        if self._model.spec.swaps_text_encoder and self.machine.gpus:
            text_encoder = min(text_encoder, TENSORS_SHARE * self.machine.gpu_bytes)
        return max(text_encoder, *vae_peaks)

    @cached_property
    def too_large_to_encode(self) -> TooLargeToEncode | None:
        """The largest bucket, if it is too large for the GPU. Where there is none, for a card of 24 GB."""
        card = self.machine if self.machine.gpus else _USUAL_CARD
        room = TENSORS_SHARE * card.gpu_bytes
        itemsize = card.encoding_itemsize(self._params)

        def peak(tile: int | None) -> tuple[float, Shape]:
            return max(
                (vae_bytes(self._model.spec, each, itemsize, "cuda", tile), each) for each in self.workload.videos
            )

        needed_bytes, shape = peak(self._params.extract.tile)
        if needed_bytes <= room:
            return None
        tile = next((each for each in _TILES if peak(each)[0] <= room), _TILES[-1])
        return TooLargeToEncode(shape, needed_bytes, tile)

    @cached_property
    def ram(self) -> dict[str, float]:
        """Each stage's peak on one node, of all its processes."""
        machine = self.machine
        footprint = self.plan.footprint
        spec = self._model.spec
        process = machine.process_bytes
        rows = len(self.workload.samples)
        tables = ROW_BYTES * rows  # in the stage's own process
        encoders = machine.processes(self._params, self.workload.windows.total())[1]
        decoders = decoder_processes(self._params.runtime.workers, encoders)
        clip_bytes = 3 * max(map(math.prod, self.workload.windows))
        decoding = decoders * (_DECODER_BYTES + clip_bytes) + 4 * clip_bytes
        extract = max(self._text_encoder_bytes, decoding) if machine.gpus else self.extraction_bytes + decoding

        whole = 4 * (spec.block_weights + spec.other_weights)
        train = max(each["host_bytes"] for each in self.buckets)
        if not machine.gpus:
            peak = max(each["peak_bytes"] for each in self.buckets)
            train += peak + _HEAP_GAPS * (peak - footprint.weights(self.swapped))
        train = self.local_world_size * (train + self._checkpoint_bytes / self.processes)
        if footprint.plugin.shards_weights:  # The first rank reads the whole model.
            train = max(train, spec.layers * footprint.block_bytes)
        elif footprint.plugin.is_zero and not footprint.frozen:  # Every rank reads the whole model.
            train = max(train, self.local_world_size * whole)
        if generates_in_training(self._params, spec):  # Another process decodes validation videos, in tiles.
            train += machine.process_bytes + max(
                vae_bytes(spec, each, 4, "cpu", _TILE) for each in self.workload.windows
            )
        export = whole if self._params.export.merged or not footprint.frozen else 4 * spec.other_weights
        lora_bytes = 12 * footprint.trainable if footprint.frozen else 0
        return {
            "extract": tables + encoders * (process + extract),
            "train": tables + self.local_world_size * (process + _RANK_ROW_BYTES * rows) + train,
            "export": tables + process + export + lora_bytes,
        }

    @cached_property
    def switching_s(self) -> float:
        """The time that a run of two experts spends on their changing places."""
        footprint = self.plan.footprint
        if footprint.experts == 1 or not self.machine.gpus:
            return 0.0
        steps = self._params.train.steps
        runtime = self._params.runtime
        periods = runtime.checkpoint_every, runtime.evaluate_every, runtime.sample_every, runtime.export_every
        switches = turns_in(steps) + _SWITCHES_AT_A_PAUSE * sum(steps // every for every in periods if every)
        return switches * footprint.switch_bytes(self.swapped) / _PCIE_BYTES_PER_S

    def _bucket_memory(self, shape: BatchShape) -> dict[str, Any]:
        checkpointing = self.plan.checkpointing(shape, self.swapped)
        footprint = self.plan.footprint
        peak = footprint.in_training(shape, checkpointing, self.swapped)
        return {
            "shape": f"{shape.height}×{shape.width}×{shape.frames}",
            "batch": shape.samples,
            "tokens": self._model.spec.tokens(*shape[1:]),
            "blocks": str(checkpointing),
            "peak_bytes": round(peak),
            "host_bytes": round(footprint.on_host(shape, checkpointing, self.swapped)),
            "fits": peak <= self.plan.room,
            "remedies": [] if peak <= self.plan.room else self.plan.remedies(shape),
        }

    @property
    def _trainable(self) -> int:
        return self.plan.footprint.trainable * self.plan.footprint.experts

    @property
    def _checkpoint_bytes(self) -> float:
        return self._trainable * self.plan.footprint.state_bytes

    @property
    def _text_encoder_bytes(self) -> float:
        return self._model.spec.text_encoder_weights(self._model.components) * self._itemsize("text_encoder")

    def _itemsize(self, role: str) -> int:
        return self.machine.encoding_itemsize(self._params) if role in self._model.components else 4
