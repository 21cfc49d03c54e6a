"""A run's memory plan, as the training loop follows it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

from pipeline_lib.console import gib, say
from pipeline_lib.hardware import ram_bytes
from pipeline_lib.memory.activations import Pass
from pipeline_lib.memory.plan import MemoryPlan
from pipeline_lib.memory.run import largest_passes, run_flops
from pipeline_lib.models.compiling import Compiler
from pipeline_lib.models.frugality import Kept, Residence
from pipeline_lib.models.protocols import Denoiser
from pipeline_lib.parallel.devices import explaining_memory
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.sampling.steps import StepStream
from pipeline_lib.training.model import memory_plan

_RAM_SHARE = 0.75  # The process itself and the copy of a checkpoint need the rest.


class Economy:
    """The plan is made at its first use, which must come once the ranks can reach each other."""

    def __init__(self, project: Project, worker: Worker, stream: StepStream) -> None:
        self._project = project
        self._worker = worker
        self._passes = largest_passes(stream, project.params)
        self._flops = run_flops(stream, project.params)
        self._kept: dict[Pass, Kept] = {}
        self._latest = self._passes[0]

    @cached_property
    def _plan(self) -> MemoryPlan:
        """The same on all ranks: those that share a sequence exchange it whenever they compute a block again."""
        worker = self._worker
        plan = memory_plan(self._project, worker, worker.world_size, self._flops)
        compiled = plan.footprint.compiled and Compiler("the transformer").works_on(worker.device)
        if not worker.least(compiled):
            plan = plan.uncompiled()
        return replace(plan, usable_bytes=worker.least(plan.usable_bytes))

    @property
    def compiled(self) -> bool:
        return self._plan.footprint.compiled

    @cached_property
    def residence(self) -> Residence:
        plan, worker = self._plan, self._worker
        residence = plan.residence(self._passes)
        swapped = residence.swapped
        on_host = worker.neighbours * max(
            plan.footprint.on_host(each, plan.kept(each, swapped), swapped) for each in self._passes
        )
        if on_host > _RAM_SHARE * ram_bytes() and worker.rank == 0:
            cause = f"{gib(on_host)} are to wait on the host, which has {gib(ram_bytes())} of RAM"
            say(f"Warning: {cause}. If the run is killed, set train.fp8, or use smaller buckets.")
        return residence

    def kept(self, shape: Pass) -> Kept:
        if shape not in self._kept:
            self._kept[shape] = self._plan.kept(shape, self.residence.swapped)
        return self._kept[shape]

    def one_pass(self, denoiser: Denoiser, shape: Pass) -> AbstractContextManager[None]:
        # Eager blocks keep more. But ranks that share a sequence must keep alike, and it may have failed on one alone.
        if self.compiled and not denoiser.is_compiled and self._plan.footprint.params.runtime.sp_size == 1:
            self._plan = self._plan.uncompiled()
            self._kept.clear()
        self._latest = shape
        denoiser.kept = self.kept(shape)
        return explaining_memory(lambda: f"in the bucket {shape}. {self._plan.advice(shape, self.residence.swapped)}")

    def make_room(self, denoiser: Denoiser) -> str | None:
        """After the latest pass ran out of memory, plan with less. Says what changed, or None if nothing can.

        Other plugins are left in the middle of a pass, from which they cannot go on.
        """
        if self._plan.footprint.plugin != "single":
            return None
        shape = self._latest
        kept = self.kept(shape)
        swapped = self.residence.swapped
        plan = self._plan.tightened(self._plan.footprint.in_training(shape, kept, swapped))
        to_swap = max(swapped, plan.residence(self._passes).swapped)
        if plan.kept(shape, to_swap) == kept and to_swap == swapped:
            return None
        self._plan = plan
        self._kept.clear()
        if to_swap > swapped:
            denoiser.swap_blocks(to_swap)
            self.residence = replace(self.residence, swapped=to_swap)
        return f"in the bucket {shape}. It now plans for {gib(plan.room)} of tensors ({self})"

    def __str__(self) -> str:
        kept, layers = [self.kept(each) for each in self._passes], self._plan.footprint.spec.layers
        buckets = {
            "activation checkpointing": sum(each.everything < layers for each in kept),
            "activations on the host": sum(each.on_host > 0 for each in kept),
        }
        told = [f"{'compiled' if self.compiled else 'stock'} blocks"]
        told += ["frozen weights in fp8"] * self.residence.fp8
        told += [f"{self.residence.swapped} of {layers} blocks swapped"] * bool(self.residence.swapped)
        told += [f"{what} in {some} of {len(kept)} buckets" for what, some in buckets.items() if some]
        return ", ".join(told)
