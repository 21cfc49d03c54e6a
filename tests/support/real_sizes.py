"""A preset's training steps at their real sizes, as a dry run on the simulated GPU."""

import gc
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from pipeline_lib.conditioning.cached import has_frame_masks
from pipeline_lib.config.plugins import choose_plugin
from pipeline_lib.forecast.machine import Machine
from pipeline_lib.forecast.resources import Resources
from pipeline_lib.forecast.workload import Workload
from pipeline_lib.memory.plan import GIB, largest_batches
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.sampling.steps import Position
from pipeline_lib.training.data import StepData, TrainingSamples, dummy_batch
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.training.model_setup import process_groups
from pipeline_lib.training.trainer import Trainer
from tests.simulated_gpu.dry_run import card_of, dry_run
from tests.support.published import one_sample_a_row

GPU = torch.device("cuda", 0)


@dataclass(frozen=True)
class Measured:
    shape: BatchShape
    checkpointing: str
    planned_bytes: float
    forecast_bytes: float
    peak_bytes: float
    trace: list

    def __str__(self):
        planned, forecast, peak = (each / GIB for each in (self.planned_bytes, self.forecast_bytes, self.peak_bytes))
        return (
            f"{self.shape}, {self.checkpointing}: planned {planned:.2f}, forecast {forecast:.2f}, peak {peak:.2f} GiB"
        )


@dataclass(frozen=True)
class DryRun:
    room_bytes: float
    is_compiled: bool
    start: list  # the trace of the loading and of a first step
    buckets: list[Measured]
    end: list  # the trace of letting go of it all


def dry_training(project, gib, processes=1):
    """One step in each bucket, by the trainer's own code, as the first of that many ranks."""
    work = Workload(project.params, project.model, one_sample_a_row(project))
    forecast = Resources(work, Machine.of_cards(processes, gib * GIB)).buckets
    shapes = largest_batches(work.stream, project.params)
    worker = Worker(0, processes, GPU)
    cache = SimpleNamespace(spec=project.model.spec, store=None, keys=SimpleNamespace(of_caption=str, inputs=None))
    rows = work.samples.assign(latent_key="", text_keys="", path="")
    fields = {"identity": None, "validation": None, "run_folder": None, "log_file": None, "labels": {}}
    job = TrainingJob(
        params=project.params,
        model=project.model,
        cache=cache,
        samples=TrainingSamples.of(rows, cache, project.params),
        **fields,
    )
    plugin, _ = choose_plugin(project.params, processes)
    gc.collect()
    with card_of(gib), dry_run() as trace, without_values():

        def taken():
            section = trace.copy()
            trace.clear()
            return section

        with process_groups(worker, plugin, project.params.runtime.sp_size) as ulysses:
            trainer = Trainer(job, worker, ulysses)
            for _ in trainer.experts.each():
                one_step(trainer, shapes[0])
            start, buckets, plan = taken(), [], trainer.memory.plan
            for shape, foretold in zip(shapes, forecast, strict=True):
                torch.cuda.reset_peak_memory_stats()
                for _ in trainer.experts.each():
                    one_step(trainer, shape)
                checkpointing = trainer.memory.checkpointing(shape)
                planned = plan.footprint.in_training(shape, checkpointing, trainer.memory.placement.swapped)
                peak = torch.cuda.max_memory_allocated()
                buckets.append(Measured(shape, str(checkpointing), planned, foretold["peak_bytes"], peak, taken()))
            is_compiled = trainer.model.is_compiled
        del trainer
        gc.collect()
        return DryRun(plan.room, is_compiled, start, buckets, taken())


def one_step(trainer, shape):
    params = trainer.job.params
    batch = dummy_batch(trainer.job.model.spec, shape)
    if has_frame_masks(params, trainer.job.model.spec) and batch.clean.shape[2] > 1:
        first = (torch.arange(batch.clean.shape[2]) == 0).repeat(shape.samples, 1)
        batch = replace(batch, conditioning=replace(batch.conditioning, frame_mask=first, latents=batch.clean))
    # From the second pass on, gradients are held throughout. A third would add nothing.
    passes = min(2, params.train.batches_per_step // trainer.worker.world_size)
    data = StepData([batch] * passes, passes, shape.samples, Position(), [shape])
    trainer.update(1, trainer.accumulate_gradients(data), wants_to_stop=False)


@contextmanager
def without_values():
    """Stand-ins for the few things that need weights, other ranks or numbers."""

    @contextmanager
    def ranks_that_send_nothing(worker):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=worker.world_size)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()

    replacements = {
        "pipeline_lib.training.trainer.open_family": lambda model: open_family(model).with_random_weights(layers=1000),
        "torch.nn.init.kaiming_uniform_": lambda weight, **options: weight,  # A scratch model is drawn on the CPU.
        "pipeline_lib.training.trainer.check_identity": lambda *arguments: None,
        "pipeline_lib.parallel.worker.Worker.process_group": ranks_that_send_nothing,
        "pipeline_lib.parallel.worker.Worker.all_reduce_min": lambda worker, value: value,
        "pipeline_lib.parallel.readback.Readback.wait": lambda readback: [1.0, 1.0, 0.0],
        "pipeline_lib.models.denoiser.fastest_backend": lambda *arguments: "flash",
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        yield
