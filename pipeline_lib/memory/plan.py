"""Choose the quickest way to run each bucket that fits the device."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pipeline_lib.console import gib
from pipeline_lib.memory.activations import Pass
from pipeline_lib.memory.footprint import Footprint
from pipeline_lib.models.frugality import BLOCKS_AT_ONCE, Kept, Residence

GIB = 2**30
TENSORS_SHARE = 0.88  # The rest is for CUDA itself, the allocator's gaps and the error of the estimate.
_TIGHTENING = 0.9


@dataclass(frozen=True)
class MemoryPlan:
    footprint: Footprint
    usable_bytes: float  # of the device

    @property
    def room(self) -> float:
        given = self.footprint.params.runtime.memory_gib
        return TENSORS_SHARE * min(self.usable_bytes, math.inf if given == "auto" else given * GIB)

    def uncompiled(self) -> "MemoryPlan":
        return replace(self, footprint=replace(self.footprint, compiled=False))

    def tightened(self, failed_bytes: float) -> "MemoryPlan":
        """With less room than a pass that was planned at this size, and did not fit."""
        return replace(self, usable_bytes=_TIGHTENING * min(self.room, failed_bytes) / TENSORS_SHARE)

    def residence(self, shapes: Iterable[Pass], training: bool = True) -> Residence:
        """Blocks are swapped only if the least that a pass can keep is too much."""
        footprint, params, least = self.footprint, self.footprint.params, self._ladder()[-1]
        swapped, layers = params.runtime.swap_blocks, footprint.spec.layers
        if swapped == "auto":
            needs = [
                footprint.in_training(each, least) if training else footprint.in_inference(each) for each in shapes
            ]
            lacking = max(needs, default=0) - self.room
            may_swap = self._has_a_host and footprint.frozen and footprint.plugin != "fsdp2" and lacking > 0
            swapped = BLOCKS_AT_ONCE + int(-(-lacking // footprint.block_bytes)) if may_swap else 0
        return Residence(params.train.fp8, 0 if footprint.plugin == "fsdp2" else min(swapped, layers))

    def kept(self, shape: Pass, swapped: int) -> Kept:
        """If nothing fits, the least."""
        ladder = self._ladder()
        return next(
            (each for each in ladder if self.footprint.in_training(shape, each, swapped) <= self.room), ladder[-1]
        )

    def remedies(self, shape: Pass) -> list[str]:
        """Each key that would lower the need of this pass, with what it would then be at the least."""

        def least(plan: "MemoryPlan", shape: Pass) -> float:
            swapped = plan.footprint.spec.layers if plan._has_a_host and plan.footprint.frozen else 0
            setting = plan.footprint.params.runtime.swap_blocks
            return plan.footprint.in_training(shape, plan._ladder()[-1], swapped if setting == "auto" else setting)

        needs = {}
        for section, key, value in self._changes():
            params = self.footprint.params
            changed = params.model_copy(update={section: _with(getattr(params, section), key, value)})
            other = replace(self, footprint=replace(self.footprint, params=changed))
            needs[f"{section}.{key}: {str(value).lower()}"] = least(
                other, shape._replace(samples=changed.runtime.per_pass(shape.samples))
            )
        now = least(self, shape)
        return [f"{key} ({gib(need)})" for key, need in sorted(needs.items(), key=lambda each: each[1]) if need < now]

    def advice(self, shape: Pass, swapped: int) -> str:
        kept, first = self.kept(shape, swapped), ""
        need = self.footprint.in_training(shape, kept, swapped)
        tighter = (
            self.residence([shape]).swapped < self.footprint.spec.layers and self._has_a_host and self.footprint.frozen
        )
        if need <= self.room and (kept != self._ladder()[-1] or tighter):
            first = f" First try runtime.memory_gib: {0.85 * need / TENSORS_SHARE / GIB:.3g}, which changes no result."
        remedies = ", ".join([*self.remedies(shape), "a smaller row in buckets.table"])
        return f"It was estimated to need {gib(need)}.{first} These lower the least that it needs: {remedies}."

    def _changes(self) -> Iterator[tuple[str, str, Any]]:
        footprint = self.footprint
        yield "runtime", "max_batch", 1
        yield from (("runtime", key, "auto") for key in ("activation_checkpointing", "offload_activations"))
        if footprint.frozen:
            yield "train", "fp8", True
            yield "runtime", "swap_blocks", "auto"
        elif footprint.spec.family != "scratch":
            yield "train", "method", "lora"
        yield "train", "optimizer.name", "adamw8bit"
        yield "train", "ema.enabled", False
        if footprint.processes > 1:
            yield "runtime", "plugin", "fsdp2"
            yield "runtime", "sp_size", footprint.processes

    @property
    def _has_a_host(self) -> bool:
        """On a CPU, moving a tensor frees nothing. But a set size is taken for that of a device."""
        return self.footprint.on_gpu or self.footprint.params.runtime.memory_gib != "auto"

    def _ladder(self) -> list[Kept]:
        """What the params allow, from the quickest to the smallest."""
        footprint, runtime = self.footprint, self.footprint.params.runtime
        layers, attention = footprint.spec.layers, footprint.compiled
        if runtime.activation_checkpointing is False:
            return [Kept(everything=layers)]
        if runtime.offload_activations is True:
            return [Kept(on_host=layers)]
        # A block that keeps everything would keep its fp8 weights at their full size too.
        most = layers if runtime.activation_checkpointing == "auto" and not footprint.params.train.fp8 else 0
        ladder = [Kept(whole, (layers - whole) * attention) for whole in range(most, -1, -1)]
        ladder += [Kept(attention=blocks) for blocks in range(layers * attention - 1, -1, -1)]
        if runtime.offload_activations == "auto" and self._has_a_host:
            ladder += [Kept(on_host=blocks) for blocks in range(1, layers + 1)]
        return ladder


def _with(section: Any, key: str, value: Any) -> Any:
    first, _, rest = key.partition(".")
    return section.model_copy(update={first: _with(getattr(section, first), rest, value) if rest else value})
