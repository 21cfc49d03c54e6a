"""The memory plan: for each bucket, the least gradient checkpointing, offload and block swap with which it fits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pipeline_lib.conditioning.cached import has_frame_masks
from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import Params
from pipeline_lib.console import format_bytes
from pipeline_lib.memory.estimate import Footprint
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.optimizations.policy import BLOCKS_AT_ONCE, CheckpointPolicy, WeightPlacement, should_compile
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.sampling.steps import StepStream

GIB = 2**30
TENSORS_SHARE = 0.88  # The rest is for CUDA itself, the allocator's gaps and the error of the estimate.
_TIGHTENING = 0.9


@dataclass(frozen=True)
class MemoryPlan:
    footprint: Footprint
    usable_bytes: float  # of the device

    @property
    def room(self) -> float:
        limit_gib = self.footprint.params.runtime.memory_gib
        limit_bytes = math.inf if limit_gib == "auto" else limit_gib * GIB
        return TENSORS_SHARE * min(self.usable_bytes, limit_bytes)

    def uncompiled(self) -> "MemoryPlan":
        return replace(self, footprint=replace(self.footprint, compiled=False))

    def tightened(self, failed_bytes: float) -> "MemoryPlan":
        """A plan with less room than `failed_bytes`, the estimate of a pass that ran out of memory."""
        return replace(self, usable_bytes=_TIGHTENING * min(self.room, failed_bytes) / TENSORS_SHARE)

    def placement(self, shapes: Iterable[BatchShape], training: bool = True) -> WeightPlacement:
        """Where the weights go. Blocks are swapped to the CPU only if the most gradient checkpointing does not fit."""
        footprint = self.footprint
        params = footprint.params
        if footprint.plugin.shards_weights:
            return WeightPlacement(params.train.fp8, 0)
        swapped = params.runtime.swap_blocks
        if swapped == "auto":
            smallest = self._policies()[-1]
            needs = [
                footprint.in_training(each, smallest) if training else footprint.in_inference(each) for each in shapes
            ]
            lacking = max(needs, default=0) - self.room
            swapped = 0
            if self._can_offload and footprint.frozen and lacking > 0:
                swapped = BLOCKS_AT_ONCE + int(-(-lacking // footprint.block_bytes))
        return WeightPlacement(params.train.fp8, min(swapped, footprint.spec.layers))

    def checkpointing(self, shape: BatchShape, swapped: int) -> CheckpointPolicy:
        """The fastest gradient checkpointing policy that fits. If none does, the one that takes least memory."""
        policies = self._policies()
        for policy in policies:
            if self.footprint.in_training(shape, policy, swapped) <= self.room:
                return policy
        return policies[-1]

    def remedies(self, shape: BatchShape) -> list[str]:
        """Each key that would lower the need of this pass, with what it would then be at the least."""

        def least(plan: "MemoryPlan", shape: BatchShape) -> float:
            swapped = plan.footprint.spec.layers if plan._can_offload and plan.footprint.frozen else 0
            setting = plan.footprint.params.runtime.swap_blocks
            return plan.footprint.in_training(shape, plan._policies()[-1], swapped if setting == "auto" else setting)

        needs = {}
        for section, key, value in self._changes():
            params = self.footprint.params
            changed = params.model_copy(update={section: _with(getattr(params, section), key, value)})
            other = replace(self, footprint=replace(self.footprint, params=changed))
            other_shape = shape._replace(samples=changed.runtime.per_pass(shape.samples))
            needs[f"{section}.{key}: {str(value).lower()}"] = least(other, other_shape)
        now = least(self, shape)
        return [
            f"{key} ({format_bytes(need)})"
            for key, need in sorted(needs.items(), key=lambda each: each[1])
            if need < now
        ]

    def advice(self, shape: BatchShape, swapped: int) -> str:
        checkpointing = self.checkpointing(shape, swapped)
        need = self.footprint.in_training(shape, checkpointing, swapped)
        tighter = (
            self.placement([shape]).swapped < self.footprint.spec.layers and self._can_offload and self.footprint.frozen
        )
        first = ""
        if need <= self.room and (checkpointing != self._policies()[-1] or tighter):
            first = f" First try runtime.memory_gib: {0.85 * need / TENSORS_SHARE / GIB:.3g}, which changes no result."
        remedies = ", ".join([*self.remedies(shape), "a smaller row in buckets.table"])
        return f"It was estimated to need {format_bytes(need)}.{first} These lower the least that it needs: {remedies}."

    def _changes(self) -> Iterator[tuple[str, str, Any]]:
        footprint = self.footprint
        yield "runtime", "max_batch", 1
        yield "runtime", "activation_checkpointing", "auto"
        yield "runtime", "offload_activations", "auto"
        if footprint.frozen:
            yield "train", "fp8", True
            yield "runtime", "swap_blocks", "auto"
        elif footprint.spec.has_lora:
            yield "train", "method", "lora"
        yield "train", "optimizer.name", "adamw8bit"
        yield "train", "ema.enabled", False
        if footprint.processes > 1:
            yield "runtime", "plugin", "fsdp2"
            yield "runtime", "sp_size", footprint.processes

    @property
    def _can_offload(self) -> bool:
        """On a CPU, moving a tensor frees nothing. But a set size is taken for that of a device."""
        return self.footprint.on_gpu or self.footprint.params.runtime.memory_gib != "auto"

    def _policies(self) -> list[CheckpointPolicy]:
        """The gradient checkpointing policies that the params allow, from the fastest to the smallest."""
        footprint = self.footprint
        runtime = footprint.params.runtime
        layers = footprint.spec.layers
        if runtime.activation_checkpointing is False:
            return [CheckpointPolicy(keep_all=layers)]
        if runtime.offload_activations is True:
            return [CheckpointPolicy(offloaded=layers)]
        # A block that keeps everything would keep its fp8 weights at their full size too.
        most = layers if runtime.activation_checkpointing == "auto" and not footprint.params.train.fp8 else 0
        if footprint.compiled:  # Only a compiled block can keep its attention and recompute the rest.
            policies = [CheckpointPolicy(whole, layers - whole) for whole in range(most, -1, -1)]
            policies += [CheckpointPolicy(keep_attention=blocks) for blocks in range(layers - 1, -1, -1)]
        else:
            policies = [CheckpointPolicy(keep_all=whole) for whole in range(most, -1, -1)]
        if runtime.offload_activations == "auto" and self._can_offload:
            policies += [CheckpointPolicy(offloaded=blocks) for blocks in range(1, layers + 1)]
        return policies


def _with(section: Any, key: str, value: Any) -> Any:
    first, _, rest = key.partition(".")
    return section.model_copy(update={first: _with(getattr(section, first), rest, value) if rest else value})


def largest_batches(stream: StepStream, params: Params) -> list[BatchShape]:
    """The largest batch that one pass takes, for each of the stream's buckets."""
    rows = stream.buckets.itertuples()
    return [BatchShape(params.runtime.per_pass(row.batch_size), row.frames, row.height, row.width) for row in rows]


def run_flops(stream: StepStream, params: Params) -> float:
    flops = 0.0
    for phase in phases_of(params):
        batches = stream.of(phase).epochs.batches(0)
        flops += float(stream.costs(batches).mean()) * params.train.batches_per_step * phase.steps
    return flops


def plan_memory(
    params: Params, spec: ModelSpec, itemsize: int, device_type: str, usable_bytes: float, processes: int, flops: float
) -> MemoryPlan:
    """`flops` are the whole run's, so that a resume chooses the same."""
    compiled = should_compile(params.runtime.tuned, flops / processes, device_type)
    on_gpu = device_type == "cuda"
    footprint = Footprint(params, spec, itemsize, on_gpu, processes, compiled, has_frame_masks(params, spec))
    return MemoryPlan(footprint, usable_bytes)


def inference_placement(
    params: Params, spec: ModelSpec, itemsize: int, device_type: str, usable_bytes: float, shapes: Iterable[BatchShape]
) -> WeightPlacement:
    """For inference with a model that is whole on one device, in its compute dtype, however it was trained."""
    train = params.train.model_copy(update={"method": "lora"})
    runtime = params.runtime.model_copy(update={"plugin": "single", "sp_size": 1})
    alone = params.model_copy(update={"train": train, "runtime": runtime})
    plan = plan_memory(alone, spec, itemsize, device_type, usable_bytes, processes=1, flops=0)
    return plan.placement(shapes, training=False)
