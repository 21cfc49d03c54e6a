"""A project's transformer, put on a worker's device by a plugin."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from pipeline_lib.memory.plan import MemoryPlan, plan_memory
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.optimizations.policy import WeightPlacement
from pipeline_lib.models.precision import allow_tf32, training_dtype
from pipeline_lib.models.protocols import Denoiser
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import usable_bytes
from pipeline_lib.parallel.plugins import start_plugin
from pipeline_lib.parallel.plugins.base import Plugin, Setup
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.training.data import padding_batch


def memory_plan(project: Project, worker: Worker, processes: int, flops: float = 0) -> MemoryPlan:
    """For this many processes that share the model, and before it is loaded."""
    itemsize = training_dtype(project.params.train.precision, worker.device).itemsize
    usable = usable_bytes(worker.device, worker.local_world_size)
    flops *= worker.device.type != "cuda" or bool(find_spec("triton"))  # Without it, no job repays compiling.
    return plan_memory(project.params, project.model.spec, itemsize, worker.device.type, usable, processes, flops)


@contextmanager
def placed_model(
    project: Project,
    identity: ModelIdentity,
    worker: Worker,
    plugin_name: str,
    placement: Callable[[], WeightPlacement],
) -> Iterator[Plugin]:
    """As it is before training. `residence` is asked once the ranks can reach each other."""
    params, family = project.params, open_family(project.model)
    allow_tf32(params.train.tf32)
    dtype = training_dtype(params.train.precision, worker.device)

    def build(device: torch.device) -> Denoiser:
        denoiser = family.denoiser(device, dtype, params.train.adapter, params.seed, placement())
        if worker.rank == 0:  # There may have been a long wait since the run was named.
            project.check_identity(identity)
        return denoiser

    example = (
        padding_batch(project.model.spec, params.runtime.sp_size)
        .pinned(worker.device)
        .inputs(family.noise_schedule, worker.device)
    )
    setup = Setup(worker, params.runtime, dtype, build, example, frozen=params.train.adapter is not None)
    with start_plugin(plugin_name, setup) as plugin:
        yield plugin
