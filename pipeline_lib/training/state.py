"""The model and optimizer of a run: built, restored, measured and saved."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from pipeline_lib.checkpoint.folders import Checkpoint
from pipeline_lib.checkpoint.init_from import InitSource
from pipeline_lib.checkpoint.reader import SavedState
from pipeline_lib.checkpoint.weights import check_fit
from pipeline_lib.config.plugins import choose_plugin
from pipeline_lib.lifetime import Stop
from pipeline_lib.models.lora.files import fill_from_lora_file
from pipeline_lib.models.precision import dtype_name, training_dtype
from pipeline_lib.models.protocols import NoiseSchedule, Predict
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.plugins.base import Plugin
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.sampling.steps import Position, StepStream
from pipeline_lib.training.checkpointer import Snapshot
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.training.memory_manager import MemoryManager
from pipeline_lib.training.model import placed_model
from pipeline_lib.training.optimizer import Optimizer
from pipeline_lib.training.validation import DataParallelSplit
from pipeline_lib.training.validation_videos import TrainingVideos

_ORIGIN_FIX = "Give train.init_from a run of the same model, train.method and train.lora."


@dataclass
class TrainingState:
    job: TrainingJob
    worker: Worker
    plugin: Plugin
    noise_schedule: NoiseSchedule
    optimizer: Optimizer
    memory: MemoryManager
    description: str
    position: Position

    @property
    def turns(self) -> DataParallelSplit:
        sp_size = self.job.project.params.runtime.sp_size
        return DataParallelSplit(self.worker.rank // sp_size, self.worker.world_size // sp_size, lock_step=True)

    def evaluate(self, stop: Stop) -> float:
        """The validation loss of the weights that would be exported. Every rank must call it.

        It can take many minutes, so on a stop all ranks raise `KeyboardInterrupt` after the same pass.
        """
        params, device = self.job.project.params, self.worker.device
        with self._as_exported() as predict:
            losses = self.job.held_out.losses(
                predict, self.noise_schedule, device, self.turns, partial(self._heed, stop)
            )
        return self.worker.all_reduce_sum(torch.tensor(losses.mean(), device=device)).item() / params.runtime.sp_size

    def sample(self, step: int, stop: Stop) -> None:
        """Likewise."""
        job, speaks = self.job, self.worker.rank % self.job.project.params.runtime.sp_size == 0
        assert job.samples
        with self._as_exported() as predict:
            interim, heed = TrainingVideos(job.project, job.run_folder), partial(self._heed, stop)
            interim.draw(step, job.samples, predict, self.worker.device, self.turns, speaks, heed)

    @contextmanager
    def _as_exported(self) -> Iterator[Predict]:
        with self.optimizer.ema.in_use(self.plugin) if self.job.project.params.exports_ema else nullcontext():
            yield self.plugin.denoiser.module

    def _heed(self, stop: Stop) -> None:
        if self.worker.all_reduce_sum(torch.tensor(float(stop.asked), device=self.worker.device)).item():
            raise KeyboardInterrupt

    def snapshot(self, step: int, log: str) -> Snapshot:
        meta = {
            "step": step,
            "final": step == self.job.project.params.train.steps,
            "position": self.position._asdict(),
            "optimizer": self.optimizer.meta(),
        }
        return Snapshot(self.optimizer.shards(), meta | self.job.labels, log)

    def resume(self, checkpoint: Checkpoint) -> None:
        self._take(InitSource(checkpoint.folder, checkpoint), "Change train.run_tag.", ema=True, optimizer=True)
        self.position = Position(**checkpoint.meta["position"])

    def start_from(self, origin: InitSource) -> None:
        train = self.job.project.params.train
        if origin.lora_file is None:
            return self._take(origin, _ORIGIN_FIX, ema=train.init_ema, optimizer=train.init_optimizer)
        for shards in filter(None, (self.plugin.masters, self.optimizer.ema.shards)):
            fill_from_lora_file(shards, origin.lora_file, train.lora, self.job.project.model.spec)
        self.plugin.publish()

    def _take(self, origin: InitSource, fix: str, *, ema: bool, optimizer: bool) -> None:
        saved, average = SavedState.open(origin.folder, origin.checkpoint, fix), self.optimizer.ema
        for shards, tensors in ((self.plugin.masters, saved.raw), (average.shards, saved.ema if ema else saved.raw)):
            if shards:
                check_fit(tensors.shapes, shards, origin.folder, fix)
                tensors.fill(shards)
        self.plugin.publish()
        if origin.checkpoint and ema:  # Weights alone do not tell their age, so their average warms up again.
            average.age = origin.checkpoint.meta["optimizer"]["ema_age"]
        if origin.checkpoint and optimizer:
            self.optimizer.restore(saved.optimizer, origin.checkpoint.meta["optimizer"])


@contextmanager
def training_state(job: TrainingJob, worker: Worker, stream: StepStream) -> Iterator[TrainingState]:
    project, train = job.project, job.project.params.train
    name, why = choose_plugin(project.params, worker.world_size)
    dtype = training_dtype(train.precision, worker.device)
    memory = MemoryManager(project, worker, stream)
    with placed_model(project, job.identity, worker, name, lambda: memory.placement) as plugin:
        plugin.denoiser.optimize(compiled=memory.compiled, checkpointed=True)
        description = (
            f"{sum(each.whole_size for each in plugin.masters.values()):,} weights ({train.method}) in "
            f"{dtype_name(dtype)}, {memory}, plugin {name}{f' (auto: {why})' * bool(why)}"
        )
        noise_schedule, optimizer = (
            open_family(project.model).noise_schedule,
            Optimizer(plugin, train, worker.world_size, dtype),
        )
        state = TrainingState(job, worker, plugin, noise_schedule, optimizer, memory, description, Position())
        if job.resume:
            state.resume(job.resume)
        elif project.origin:
            state.start_from(project.origin)
        yield state
