"""The training loop, as each process runs it."""

import math
from contextlib import closing, nullcontext

import torch
from torch import Tensor

from pipeline_lib.console import printable
from pipeline_lib.errors import ReelmillError, naming
from pipeline_lib.extraction.reader import ConditioningReader
from pipeline_lib.fileio import locked
from pipeline_lib.lifetime import Stop, deferred_stop
from pipeline_lib.parallel.devices import OutOfGpuMemory, free_gpu_memory
from pipeline_lib.parallel.readback import Readback
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.sampling.steps import StepStream
from pipeline_lib.training.checkpointer import Checkpointer
from pipeline_lib.training.data import LoadedStep, StepLoader, padding_batch
from pipeline_lib.training.job import DIVERGENCE_FIX, TrainingJob
from pipeline_lib.training.metrics import MetricsLogger, ThroughputMeter
from pipeline_lib.training.optimizer import learning_rate
from pipeline_lib.training.state import TrainingState, training_state

_SKIPS_IN_A_ROW = 20  # More than an fp16 loss scale needs to fall from 2^16 to 1.


def run_steps(worker: Worker, job: TrainingJob) -> BaseException | None:
    """If this rank made all stop and save before the end, returns why."""
    project, train = job.project, job.project.params.train
    stream = StepStream(job.rows, project.model.spec.flops, project.params.seed)
    with (
        locked(job.workers_lock, "Waiting for the workers of an earlier start.") if worker.rank == 0 else nullcontext(),
        training_state(job, worker, stream) as state,
    ):
        given = ConditioningReader(project, job.identity, project.masks)
        turns, pace = state.turns, ThroughputMeter(project, worker)
        feed = StepLoader(
            project, job.rows, job.empty_text_key, stream, turns.group, turns.groups, given, worker.device
        )
        with (
            naming(f"{job.run_folder} or {job.log_file.parent}"),
            deferred_stop(announced=worker.rendezvous is None) as stop,
            MetricsLogger(job, worker.rank, f"Training {state.description}", pace) as journal,
            Checkpointer(job, worker, state.plugin.sharded) as saver,
            closing(feed.steps(state.position, train.steps - job.steps_done)) as steps,
        ):
            if job.unmeasured and not _measure(job.steps_done, state, saver, journal, stop):
                return KeyboardInterrupt()
            skips = 0
            for step, loaded in enumerate(pace.timed(steps), job.steps_done + 1):
                losses = _accumulate_with_room(step, loaded, state, journal)
                reason = KeyboardInterrupt() if stop.asked else loaded.obstacle
                saver.before_weights_change()
                loss, grad_norm, stopping, own = _update(step, losses, loaded, state, wants_to_stop=reason is not None)
                skips = 0 if state.optimizer.finish_step(loss, grad_norm) else skips + 1

                journal.record(step, loss, learning_rate(step, train), grad_norm, state.position.epoch, loaded)
                journal.record_samples(step, loaded.batches, own)
                journal.note(f"step {step} on {worker.device}: {len(own)} of {loaded.samples} samples, loss {loss:.6g}")
                state.position = loaded.after
                if skips:
                    _report_skip(step, skips, loss, own, loaded, state, journal)

                saver.check()
                if stopping or job.saves_at(step):
                    saver.save(state.snapshot(step, "".join(journal.csv_lines)))
                if not stopping and not _measure(step, state, saver, journal, stop):
                    stopping, reason = True, KeyboardInterrupt()
                if stopping:
                    saver.wait()
                    journal.note(f"Saved step {step}", aloud=worker.rank == 0)
                    return reason
                if job.saves_at(step):
                    pace.restart()
            journal.sum_up()
    return None


def _measure(step: int, state: TrainingState, saver: Checkpointer, journal: MetricsLogger, stop: Stop) -> bool:
    """What is due of a validation loss and samples, while the checkpoint is written. False if a stop cut that short."""
    if state.job.evaluates_at(step) or state.job.samples_at(step):
        saver.before_weights_change()  # Both put the moving average in their place.
    try:
        if state.job.evaluates_at(step):
            loss = state.evaluate(stop)
            saver.wait()
            journal.note(f"Step {step:,}: validation loss {loss:.4f}", aloud=state.worker.rank == 0)
            if state.worker.rank == 0:
                state.job.scores.add(step, loss)
        if state.job.samples_at(step):
            state.sample(step, stop)
    except KeyboardInterrupt:
        return False
    return True


def _accumulate_with_room(step: int, loaded: LoadedStep, state: TrainingState, journal: MetricsLogger) -> Tensor:
    """If the GPU runs out of memory, begin the step again with a tighter plan, which changes no result."""
    while True:
        try:
            return _accumulate(loaded, state)
        except OutOfGpuMemory:
            torch.cuda.synchronize(state.worker.device)  # Copies may be under way into tensors that are about to go.
            if not (change := state.memory.make_room(state.plugin.denoiser)):
                raise
        state.plugin.clear_gradients()
        free_gpu_memory()
        journal.note(f"Step {step:,} ran out of GPU memory {change}, and takes the step again.", aloud=True)


def _accumulate(loaded: LoadedStep, state: TrainingState) -> Tensor:
    """Leave the gradient of the mean loss over the whole step, and return this rank's samples' losses."""
    plugin, project, batches = state.plugin, state.job.project, loaded.batches
    sp_size, short = project.params.runtime.sp_size, loaded.most_batches - len(batches)
    if plugin.lock_step and short:
        batches = batches + [padding_batch(project.model.spec, sp_size).pinned(state.worker.device)] * short
    losses = []
    for number, batch in enumerate(batches, 1):
        counts = number <= len(loaded.batches)
        with state.memory.one_pass(plugin.denoiser, batch.shape), plugin.one_pass(last=number == len(batches)):
            each = batch.losses(plugin.predict, state.noise_schedule, state.worker.device)
            # This rank's term of the mean, however many samples it holds. Those that share a sample share its term.
            state.optimizer.backward(each.sum() * (counts / loaded.samples / sp_size))
        losses += [each.detach()] * counts
    return torch.cat(losses)


def _update(
    step: int, losses: Tensor, loaded: LoadedStep, state: TrainingState, wants_to_stop: bool
) -> tuple[float, float, bool, list[float]]:
    """Update the weights. Returns the loss, the gradient's norm, whether any rank wants to stop, and `losses`.

    This is a step's one exchange of numbers and its one wait for the device. The update is queued before that wait,
    so the device has work while the host writes its logs and begins the next step.
    """
    share = losses.double().sum() / (loaded.samples * state.job.project.params.runtime.sp_size)
    mine = torch.stack([share, state.optimizer.squared_norm(), torch.full_like(share, wants_to_stop)])
    totals = state.worker.all_reduce_sum(mine)
    readback = Readback(torch.cat([totals, losses.double()]))
    state.optimizer.update(step, loss=totals[0], grad_norm=totals[1].sqrt())
    loss, squared_norm, stops, *own = readback.wait()
    return loss, math.sqrt(squared_norm), stops > 0, own


def _report_skip(
    step: int,
    skips: int,
    loss: float,
    losses: list[float],
    loaded: LoadedStep,
    state: TrainingState,
    journal: MetricsLogger,
) -> None:
    paths = [path for batch in loaded.batches for path in batch.paths]
    speaks = state.worker.rank % state.job.project.params.runtime.sp_size == 0  # for its group
    if math.isfinite(loss):
        # Under fp16 that is only how the loss scale finds its level.
        message = f"Step {step} was skipped: its gradient is not finite. Clips: {_named(paths)}"
        journal.note(message, aloud=speaks and not state.optimizer.loss_scale)
    elif faulty := [path for path, each in zip(paths, losses, strict=True) if not math.isfinite(each)]:
        # When all of several fail, the model is the likelier cause.
        culprits = _named(faulty) + (" (every clip of its rank)" if len(faulty) == len(paths) > 2 else "")
        journal.note(f"Step {step} was skipped: the loss is not finite for {culprits}", aloud=speaks)
    if skips >= _SKIPS_IN_A_ROW:
        raise ReelmillError(
            f"{skips} steps in a row, up to step {step}, had a loss or gradient that is not finite. " + DIVERGENCE_FIX
        )


def _named(paths: list[str]) -> str:
    return ", ".join(printable(path) for path in list(dict.fromkeys(paths))[:8])
