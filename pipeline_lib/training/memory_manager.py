"""Apply a run's memory plan: gradient checkpointing, activation offload and block swap, bucket by bucket."""

from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec

from pipeline_lib.config.schema import Params
from pipeline_lib.console import format_bytes, warn
from pipeline_lib.memory.plan import largest_batches, plan_memory
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.optimizations.compile import Compiler
from pipeline_lib.models.optimizations.offload import swap_blocks
from pipeline_lib.models.optimizations.policy import CheckpointPolicy
from pipeline_lib.models.precision import training_dtype
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.parallel.devices import explaining_memory, usable_bytes
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.sampling.steps import StepStream
from pipeline_lib.utils.hardware import ram_bytes

_RAM_SHARE = 0.75  # The process itself and the copy of a checkpoint need the rest.


class MemoryManager:
    """Its plan is the same on all ranks: those that share a sequence exchange it whenever they recompute a block."""

    def __init__(self, params: Params, spec: ModelSpec, worker: Worker, stream: StepStream, flops: float) -> None:
        """Before the model is loaded, and once the process group is open. `flops` are the whole run's."""
        device = worker.device
        itemsize = training_dtype(params.train.precision, device).itemsize
        can_compile = device.type != "cuda" or find_spec("triton") is not None
        flops = flops if can_compile else 0  # Then no job repays compiling.
        usable = usable_bytes(device, worker.local_world_size)
        plan = plan_memory(params, spec, itemsize, device.type, usable, worker.world_size, flops)
        compiles = plan.footprint.compiled and Compiler("the transformer").works_on(device)
        if not worker.all_reduce_min(compiles):
            plan = plan.uncompiled()
        self.plan = replace(plan, usable_bytes=worker.all_reduce_min(plan.usable_bytes))

        self._shapes = largest_batches(stream, params)
        self._latest_shape = self._shapes[0]
        self._policies: dict[BatchShape, CheckpointPolicy] = {}
        self.placement = self.plan.placement(self._shapes)
        self._first_swapped = self.placement.swapped
        self._swapped: dict[Denoiser, int] = {}  # A model follows a tighter plan from its next pass on.
        if worker.rank == 0:
            self._warn_of_ram(worker.local_world_size)

    @property
    def compiled(self) -> bool:
        return self.plan.footprint.compiled

    def checkpointing(self, shape: BatchShape) -> CheckpointPolicy:
        if shape not in self._policies:
            self._policies[shape] = self.plan.checkpointing(shape, self.placement.swapped)
        return self._policies[shape]

    def planned_pass(self, denoiser: Denoiser, shape: BatchShape) -> AbstractContextManager[None]:
        """Around a forward and backward pass: it sets the blocks up for this shape, and explains a lack of memory."""
        # Eager blocks keep more. But ranks that share a sequence must keep alike, and it may have failed on one alone.
        if self.compiled and not denoiser.is_compiled and not denoiser.ulysses:
            self.plan = self.plan.uncompiled()
            self._policies.clear()
        if self._swapped.setdefault(denoiser, self._first_swapped) < self.placement.swapped:
            swap_blocks(denoiser.transformer, self.placement.swapped)
            self._swapped[denoiser] = self.placement.swapped
        self._latest_shape = shape
        denoiser.checkpointing = self.checkpointing(shape)
        return explaining_memory(lambda: f"in the bucket {shape}. {self.plan.advice(shape, self.placement.swapped)}")

    def make_room(self) -> str | None:
        """After the latest pass ran out of memory, plan with less. Says what changed, or None if nothing can.

        Plugins other than `single` are left in the middle of a pass, from which they cannot go on.
        """
        if self.plan.footprint.plugin.name != "single":
            return None
        shape = self._latest_shape
        policy = self.checkpointing(shape)
        swapped = self.placement.swapped
        plan = self.plan.tightened(self.plan.footprint.in_training(shape, policy, swapped))
        to_swap = max(swapped, plan.placement(self._shapes).swapped)
        if plan.checkpointing(shape, to_swap) == policy and to_swap == swapped:
            return None
        self.plan = plan
        self._policies.clear()
        self.placement = replace(self.placement, swapped=to_swap)
        return f"in the bucket {shape}. It now plans for {format_bytes(plan.room)} of tensors ({self})"

    def _warn_of_ram(self, local_world_size: int) -> None:
        footprint = self.plan.footprint
        swapped = self.placement.swapped
        each_rank = max(footprint.on_host(shape, self.checkpointing(shape), swapped) for shape in self._shapes)
        if (offloaded := local_world_size * each_rank) > _RAM_SHARE * ram_bytes():
            cause = (
                f"{format_bytes(offloaded)} will be offloaded to the CPU, which has {format_bytes(ram_bytes())} of RAM"
            )
            fix = "use smaller buckets" if self.placement.fp8 else "set train.fp8, or use smaller buckets"
            warn(f"{cause}. If the run is killed, {fix}.")

    def __str__(self) -> str:
        policies = [self.checkpointing(shape) for shape in self._shapes]
        layers = self.plan.footprint.spec.layers
        choices = ["compiled blocks" if self.compiled else "stock blocks"]
        if self.placement.fp8:
            choices.append("frozen weights in fp8")
        if self.placement.swapped:
            choices.append(f"{self.placement.swapped} of {layers} blocks swapped")
        if checkpointed := sum(each.keep_all < layers for each in policies):
            choices.append(f"gradient checkpointing in {checkpointed} of {len(policies)} buckets")
        if offloaded := sum(each.offloaded > 0 for each in policies):
            choices.append(f"activation offload in {offloaded} of {len(policies)} buckets")
        return ", ".join(choices)
