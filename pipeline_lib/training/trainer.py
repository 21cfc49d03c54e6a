"""The training loop, as each process runs it. With `loss.py`, this is a whole step, from batch to update."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.config.plugins import choose_plugin
from pipeline_lib.console import printable
from pipeline_lib.errors import ReelmillError, naming
from pipeline_lib.fileio import locked
from pipeline_lib.lifetime import Stop, deferred_stop
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.identity import check_identity
from pipeline_lib.models.precision import dtype_name
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import OutOfGpuMemory, free_gpu_memory
from pipeline_lib.parallel.parallel_model import ParallelModel, StepResult
from pipeline_lib.parallel.ulysses import Ulysses
from pipeline_lib.parallel.worker import ParallelDims, Worker
from pipeline_lib.training.checkpointer import Checkpointer, restore
from pipeline_lib.training.data import StepData, StepLoader, padding_batch
from pipeline_lib.training.experts import Expert, Experts
from pipeline_lib.training.job import DIVERGENCE_FIX, TrainingJob
from pipeline_lib.training.loss import CustomLoss, LossFunction, add_noise, mse_loss
from pipeline_lib.training.memory_manager import MemoryManager
from pipeline_lib.training.metrics import MetricsLogger
from pipeline_lib.training.model_setup import (
    constant_buffers,
    load_denoiser,
    parallelize_for_training,
    process_groups,
    seed_torch,
)
from pipeline_lib.training.optimizers.base import TrainerOptimizer, learning_rate
from pipeline_lib.training.validation_videos import ValidationVideos

_SKIPS_IN_A_ROW = 20  # More than an fp16 loss scale needs to fall from 2^16 to 1.


def run_steps(worker: Worker, job: TrainingJob) -> BaseException | None:
    """Each worker's entry point. If this rank made all stop and save before the end, returns why."""
    plugin, _ = choose_plugin(job.params, worker.world_size)
    with (
        locked(job.workers_lock, "Waiting for the workers of an earlier start.") if worker.rank == 0 else nullcontext(),
        process_groups(worker, plugin, job.params.runtime.sp_size) as ulysses,
    ):
        trainer = Trainer(job, worker, ulysses)
        with (
            naming(f"{job.run_folder} or {job.log_file.parent}"),
            deferred_stop(announced=worker.rendezvous is None) as stop,
            trainer.metrics,
            Checkpointer(job, trainer.experts) as checkpointer,
        ):
            return trainer.train(checkpointer, stop)


class Trainer:
    def __init__(self, job: TrainingJob, worker: Worker, ulysses: Ulysses | None) -> None:
        """Builds the model and restores its state. The process group must be open."""
        params = job.params
        self.job = job
        self.worker = worker
        self.dims = ParallelDims(worker.rank, worker.world_size, params.runtime.sp_size)
        self.loader = StepLoader(job.samples, job.cache, params, self.dims, worker.device)
        self.family = open_family(job.model)
        self.loss_function: LossFunction = mse_loss
        if params.train.loss and job.loss_code:
            self.loss_function = CustomLoss(params.train.loss, job.loss_code, params.custom)

        plugin, why = choose_plugin(params, worker.world_size)
        self.memory = MemoryManager(params, job.model.spec, worker, job.samples.stream, job.samples.flops)
        self.experts = Experts(worker.device)
        for name, located in job.model.experts.items():
            self.experts.clear_device()
            model = load_denoiser(open_family(located), params, worker, plugin, self.memory.placement)
            parallel = parallelize_for_training(model, params, plugin, worker.device, ulysses)
            model.optimize(compiled=self.memory.compiled, checkpointed=True)
            self.experts.add(Expert(name, model, parallel))
            self.position = restore(job, self.experts.current)
        if worker.rank == 0:  # There may have been a long wait since the run's key was made.
            check_identity(job.model, job.cache.store, job.identity)
        self.metrics = MetricsLogger(job, self.dims, worker.device, self._describe(plugin, why))
        self._skips = 0  # in a row

    @property
    def model(self) -> Denoiser:
        return self.experts.current.model

    @property
    def parallel(self) -> ParallelModel:
        return self.experts.current.parallel

    def train(self, checkpointer: Checkpointer, stop: Stop) -> BaseException | None:
        job = self.job
        if job.resumes_unvalidated and not self.validate(job.steps_done, checkpointer, stop):
            return KeyboardInterrupt()
        left = job.params.train.steps - job.steps_done
        with closing(self.loader.steps(self.position, left, job.steps_done)) as steps:
            for step, data in enumerate(self.metrics.throughput.timed(steps), job.steps_done + 1):
                self.experts.use(data.expert)
                if data.begins_phase:
                    self.position = self.position.at_a_new_epoch()
                    self.metrics.note(f"Step {step:,} begins phase {data.begins_phase}", aloud=self.worker.rank == 0)
                is_new_code = step == job.steps_done + 1 and job.model.code_digest
                with constant_buffers(self.model) if is_new_code else nullcontext():
                    losses = self.accumulate_with_retries(step, data)
                reason = KeyboardInterrupt() if stop.asked else data.load_error
                checkpointer.before_weights_change()
                result = self.update(step, losses, wants_to_stop=reason is not None)

                self.metrics.record(step, data, result, self.position.epoch)
                self.position = data.after
                self._count_skips(step, data, result)
                checkpointer.check()
                if result.stop or job.saves_at(step):
                    checkpointer.save(step, self.position, self.metrics.csv_text)
                was_cut_short = not result.stop and not self.validate(step, checkpointer, stop)
                if result.stop or was_cut_short:
                    checkpointer.wait()
                    self.metrics.note(f"Saved step {step}", aloud=self.worker.rank == 0)
                    return KeyboardInterrupt() if was_cut_short else reason
                if job.saves_at(step):
                    self.metrics.throughput.restart()
        self.metrics.sum_up()
        return None

    def accumulate_gradients(self, data: StepData) -> Tensor:
        """Leave the gradient of the mean loss over the whole step, and return this rank's samples' losses."""
        device = self.worker.device
        batches = list(data.batches)
        # Where every backward pass is a collective, a rank with fewer batches runs some that count for nothing.
        while self.parallel.traits.shards_gradients and len(batches) < data.most_batches:
            batches.append(padding_batch(self.family.spec, self.dims.sp_size).pinned(device))

        losses = []
        for number, batch in enumerate(batches, 1):
            is_padding = number > len(data.batches)
            if self.job.model.code_digest or self.job.loss_code:
                seed_torch(batch.draws[0], device)
            with self.memory.planned_pass(self.model, batch.shape):
                sample_losses = self.loss_function(self.model, add_noise(batch, self.family.noise_schedule, device))
                weight = 0.0 if is_padding else 1 / data.samples
                self.parallel.backward(sample_losses.double().sum() * weight, sync=number == len(batches))
            if not is_padding:
                losses.append(sample_losses.detach())
        return torch.cat(losses)

    def update(self, step: int, losses: Tensor, wants_to_stop: bool) -> StepResult:
        """Clip the gradients, and update the weights and their EMA."""
        optimizer = self.parallel.optimizer
        assert isinstance(optimizer, TrainerOptimizer)
        optimizer.lr = learning_rate(step, self.job.params.train)
        return self.parallel.step(stop=wants_to_stop, read=losses)

    def accumulate_with_retries(self, step: int, data: StepData) -> Tensor:
        """If the GPU runs out of memory, begin the step again with a tighter plan, which changes no result."""
        while True:
            try:
                return self.accumulate_gradients(data)
            except OutOfGpuMemory:
                torch.cuda.synchronize(self.worker.device)  # Copies may be under way into tensors that are to go.
                if not (change := self.memory.make_room()):
                    raise
            self.parallel.zero_grad()
            free_gpu_memory()
            self.metrics.note(f"Step {step:,} ran out of GPU memory {change}, and takes the step again.", aloud=True)

    def validate(self, step: int, checkpointer: Checkpointer, stop: Stop) -> bool:
        """The validation loss and videos that are due, while the checkpoint is written. False if a stop cut that short.

        They can take many minutes, so on a stop all ranks leave after the same pass.
        """
        job = self.job
        device = self.worker.device

        def check_stop() -> None:
            if self.worker.all_reduce_sum(torch.tensor(float(stop.asked), device=device)).item():
                raise KeyboardInterrupt

        if job.validates_at(step) or job.generates_at(step):
            checkpointer.before_weights_change()  # Both put the EMA in their place.
        try:
            if job.validates_at(step):
                self._measure_validation_loss(step, checkpointer, check_stop)
            if job.videos and job.generates_at(step):
                videos = ValidationVideos(job.params, job.model, job.run_folder)
                videos.generate(step, job.videos, self._as_exported, device, self.dims, check_stop)
        except KeyboardInterrupt:
            return False
        return True

    def _measure_validation_loss(self, step: int, checkpointer: Checkpointer, after_pass: Callable[[], None]) -> None:
        validation = self.job.validation
        device = self.worker.device
        shares = []
        for expert in self.experts.each():
            with self._as_exported(expert.name) as model:
                schedule = self.family.noise_schedule
                shares.append(validation.losses(model, schedule, device, self.dims, True, after_pass, expert.name))
        own = torch.tensor(np.sum(shares, axis=0), device=device)
        losses = self.worker.all_reduce_sum(own).cpu().numpy() / self.dims.sp_size
        loss = float(losses[0].mean())
        parts = validation.parts(losses)
        checkpointer.wait()
        message = f"Step {step:,}: validation loss {loss:.4f}"
        message += "".join(f", {name} {value:.4f}" for name, value in parts.items())
        self.metrics.note(message, aloud=self.worker.rank == 0)
        if self.worker.rank == 0:
            self.job.history.add(step, loss, parts)

    def _as_exported(self, expert: str) -> AbstractContextManager[Denoiser]:
        return self.experts.use(expert).as_exported(self.job.params.exports_ema)

    def _describe(self, plugin: str, why: str) -> str:
        train = self.job.params.train
        text = f"Training {self.experts.weights:,} weights ({train.method}) in {dtype_name(self.model.dtype)}"
        text += f", {self.memory}"
        if self.experts.current.name:
            text += ", both experts in turn"
        if train.loss:
            text += f", loss {train.loss}"
        if plugin == "single":
            return text
        return f"{text}, plugin {plugin} (auto: {why})" if why else f"{text}, plugin {plugin}"

    def _count_skips(self, step: int, data: StepData, result: StepResult) -> None:
        """Name the clips of a step that was skipped, and stop a run that skips every step."""
        if result.updated:
            self._skips = 0
            return
        self._skips += 1
        paths = [path for batch in data.batches for path in batch.paths]
        faulty = [path for path, loss in zip(paths, result.values, strict=True) if not math.isfinite(loss)]
        if math.isfinite(result.loss):
            message = f"Step {step} was skipped: its gradient is not finite. Clips: {_named(paths)}"
            # Under fp16 that is only how the loss scale finds its level.
            self.metrics.note(message, aloud=self.dims.leads_sp_group and not self.parallel.loss_scale)
        elif faulty:
            message = f"Step {step} was skipped: the loss is not finite for {_named(faulty)}"
            if len(faulty) == len(paths) > 2:  # Then the model is the likelier cause.
                message += " (every clip of its rank)"
            self.metrics.note(message, aloud=self.dims.leads_sp_group)
        if self._skips >= _SKIPS_IN_A_ROW:
            cause = f"{self._skips} steps in a row, up to step {step}, had a loss or gradient that is not finite"
            raise ReelmillError(f"{cause}. {DIVERGENCE_FIX}")


def _named(paths: list[str]) -> str:
    return ", ".join(printable(path) for path in list(dict.fromkeys(paths))[:8])
