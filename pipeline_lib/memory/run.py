"""The passes of a run, and its plan."""

from collections.abc import Iterable

from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.config.schema import Params
from pipeline_lib.memory.activations import Pass
from pipeline_lib.memory.footprint import Footprint
from pipeline_lib.memory.plan import MemoryPlan
from pipeline_lib.models.break_even import worth_compiling
from pipeline_lib.models.frugality import Residence
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.sampling.steps import StepStream


def largest_passes(stream: StepStream, params: Params) -> list[Pass]:
    """One for each of the stream's buckets."""
    rows = stream.buckets.itertuples()
    return [Pass(params.runtime.per_pass(row.batch_size), row.frames, row.height, row.width) for row in rows]


def run_flops(stream: StepStream, params: Params) -> float:
    return float(stream.costs(stream.epochs.batches(0)).mean()) * params.train.batches_per_step * params.train.steps


def plan_memory(
    params: Params, spec: ModelSpec, itemsize: int, device_type: str, usable_bytes: float, processes: int, flops: float
) -> MemoryPlan:
    """`flops` are the whole run's, so that a resume chooses the same."""
    compiled = worth_compiling(params.runtime.tuned, flops / processes, device_type)
    gives_frames = MaskGenerator(params.train.masks.model_dump()).gives_frames
    footprint = Footprint(params, spec, itemsize, device_type == "cuda", processes, compiled, gives_frames)
    return MemoryPlan(footprint, usable_bytes)


def frozen_residence(
    params: Params, spec: ModelSpec, itemsize: int, device_type: str, usable_bytes: float, shapes: Iterable[Pass]
) -> Residence:
    """For inference with a model that is whole on one device, in the dtype of its products, however it was trained."""
    train = params.train.model_copy(update={"method": "lora"})
    runtime = params.runtime.model_copy(update={"plugin": "single", "sp_size": 1})
    alone = params.model_copy(update={"train": train, "runtime": runtime})
    plan = plan_memory(alone, spec, itemsize, device_type, usable_bytes, processes=1, flops=0)
    return plan.residence(shapes, training=False)
