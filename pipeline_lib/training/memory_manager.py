"""A run's memory plan, as the training loop follows it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

from pipeline_lib.console import format_bytes, warn
from pipeline_lib.memory.estimate import BatchShape
from pipeline_lib.memory.plan import MemoryPlan, largest_batches, run_flops
from pipeline_lib.models.optimizations.compile import Compiler
from pipeline_lib.models.optimizations.policy import CheckpointPolicy, WeightPlacement
from pipeline_lib.models.protocols import Denoiser
from pipeline_lib.parallel.devices import explaining_memory
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.sampling.steps import StepStream
from pipeline_lib.training.model import memory_plan
from pipeline_lib.utils.hardware import ram_bytes

_RAM_SHARE = 0.75  # The process itself and the copy of a checkpoint need the rest.


class MemoryManager:
    """The plan is made at its first use, which must come once the ranks can reach each other."""

    def __init__(self, project: Project, worker: Worker, stream: StepStream) -> None:
        self._project = project
        self._worker = worker
        self._passes = largest_batches(stream, project.params)
        self._flops = run_flops(stream, project.params)
        self._kept: dict[BatchShape, CheckpointPolicy] = {}
        self._latest = self._passes[0]

    @cached_property
    def _plan(self) -> MemoryPlan:
        """The same on all ranks: those that share a sequence exchange it whenever they compute a block again."""
        worker = self._worker
        plan = memory_plan(self._project, worker, worker.world_size, self._flops)
        compiled = plan.footprint.compiled and Compiler("the transformer").works_on(worker.device)
        if not worker.all_reduce_min(compiled):
            plan = plan.uncompiled()
        return replace(plan, usable_bytes=worker.all_reduce_min(plan.usable_bytes))

    @property
    def compiled(self) -> bool:
        return self._plan.footprint.compiled

    @cached_property
    def placement(self) -> WeightPlacement:
        plan, worker = self._plan, self._worker
        placement = plan.placement(self._passes)
        swapped = placement.swapped
        on_host = worker.local_world_size * max(
            plan.footprint.on_host(each, plan.checkpointing(each, swapped), swapped) for each in self._passes
        )
        if on_host > _RAM_SHARE * ram_bytes() and worker.rank == 0:
            cause = f"{format_bytes(on_host)} are to wait on the host, which has {format_bytes(ram_bytes())} of RAM"
            warn(f"{cause}. If the run is killed, set train.fp8, or use smaller buckets.")
        return placement

    def checkpointing(self, shape: BatchShape) -> CheckpointPolicy:
        if shape not in self._kept:
            self._kept[shape] = self._plan.checkpointing(shape, self.placement.swapped)
        return self._kept[shape]

    def one_pass(self, denoiser: Denoiser, shape: BatchShape) -> AbstractContextManager[None]:
        # Eager blocks keep more. But ranks that share a sequence must keep alike, and it may have failed on one alone.
        if self.compiled and not denoiser.is_compiled and self._plan.footprint.params.runtime.sp_size == 1:
            self._plan = self._plan.uncompiled()
            self._kept.clear()
        self._latest = shape
        denoiser.checkpointing = self.checkpointing(shape)
        return explaining_memory(lambda: f"in the bucket {shape}. {self._plan.advice(shape, self.placement.swapped)}")

    def make_room(self, denoiser: Denoiser) -> str | None:
        """After the latest pass ran out of memory, plan with less. Says what changed, or None if nothing can.

        Other plugins are left in the middle of a pass, from which they cannot go on.
        """
        if self._plan.footprint.plugin != "single":
            return None
        shape = self._latest
        checkpointing = self.checkpointing(shape)
        swapped = self.placement.swapped
        plan = self._plan.tightened(self._plan.footprint.in_training(shape, checkpointing, swapped))
        to_swap = max(swapped, plan.placement(self._passes).swapped)
        if plan.checkpointing(shape, to_swap) == checkpointing and to_swap == swapped:
            return None
        self._plan = plan
        self._kept.clear()
        if to_swap > swapped:
            denoiser.swap_blocks(to_swap)
            self.placement = replace(self.placement, swapped=to_swap)
        return f"in the bucket {shape}. It now plans for {format_bytes(plan.room)} of tensors ({self})"

    def __str__(self) -> str:
        checkpointing, layers = [self.checkpointing(each) for each in self._passes], self._plan.footprint.spec.layers
        buckets = {
            "activation checkpointing": sum(each.keep_all < layers for each in checkpointing),
            "activations on the host": sum(each.offloaded > 0 for each in checkpointing),
        }
        told = [f"{'compiled' if self.compiled else 'stock'} blocks"]
        told += ["frozen weights in fp8"] * self.placement.fp8
        told += [f"{self.placement.swapped} of {layers} blocks swapped"] * bool(self.placement.swapped)
        told += [f"{what} in {some} of {len(checkpointing)} buckets" for what, some in buckets.items() if some]
        return ", ".join(told)
