"""The training loop, as each process runs it."""

import math
from contextlib import closing

import torch
from torch import Tensor

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.lifetime import deferred_stop
from pipeline_lib.parallel.launch import Worker
from pipeline_lib.parallel.plugins import choose_plugin, start_plugin
from pipeline_lib.parallel.plugins.protocol import Plugin
from pipeline_lib.training.feed import LoadedStep, feed
from pipeline_lib.training.job import DIVERGENCE_FIX, TrainingJob
from pipeline_lib.training.journal import Journal
from pipeline_lib.training.optimizer import learning_rate
from pipeline_lib.training.state import TrainingState, build_state

_SKIPS_IN_A_ROW = 20  # More than an fp16 loss scale needs to fall from 2^16 to 1.


def run_steps(worker: Worker, job: TrainingJob) -> bool:
    """Returns False if it was asked to stop, and saved."""
    train, runtime = job.project.params.train, job.project.params.runtime
    state, leads = build_state(job, worker), worker.rank == 0
    plugin_name = choose_plugin(runtime.plugin, worker.world_size)
    steps = feed(job.project, job.rows, job.empty_text_key, worker, state.position, train.steps - job.steps_done)
    opening = f"Training {state.description}, plugin {plugin_name}"
    if leads:
        say(opening)
    with (
        start_plugin(plugin_name, state.denoiser.module, worker) as plugin,
        Journal(job, worker.rank) as journal,
        closing(steps),
        deferred_stop() as stop,
    ):
        journal.note(opening)
        skips = 0
        for step, loaded in enumerate(steps, job.steps_done + 1):
            losses = _accumulate(loaded, state, plugin, worker)
            norm = state.optimizer.clip()
            # One exchange and one wait for the device per step, after which all ranks decide alike.
            shared = plugin.total(torch.stack([losses.sum() / loaded.samples, norm.new_tensor(stop.asked)]))
            loss, stopping, grad_norm = torch.cat([shared, norm[None]]).tolist()

            finite = math.isfinite(loss) and math.isfinite(grad_norm)
            state.optimizer.finish_step(step, apply=finite)
            journal.record(step, loss, learning_rate(step, train), grad_norm, state.position.epoch, loaded.samples)
            journal.note(f"step {step} on {worker.device}: {len(losses)} of {loaded.samples} samples, loss {loss:.6g}")
            state.position, skips = loaded.after, 0 if finite else skips + 1
            if not finite:
                _report_skip(step, skips, loss, losses, loaded, state, journal)

            if leads and (stopping or step % runtime.checkpoint_every == 0 or step == train.steps):
                state.save(job, step, journal.csv_lines)
                journal.note(f"Saved step {step}", aloud=bool(stopping))
            if stopping:
                return False
    return True


def _accumulate(loaded: LoadedStep, state: TrainingState, plugin: Plugin, worker: Worker) -> Tensor:
    """Leave the gradient of the mean loss over the whole step, and return this rank's samples' losses."""
    losses = []
    for batch in loaded.batches:
        with plugin.one_pass(last=batch is loaded.batches[-1]):
            each = batch.losses(plugin.predict, state.objective, worker.device)
            # Ranks hold unequal numbers of samples, and the plugin takes the mean over ranks.
            state.optimizer.backward(each.sum() * (worker.world_size / loaded.samples))
        losses.append(each.detach())
    return torch.cat(losses)


def _report_skip(
    step: int,
    skips: int,
    loss: float,
    losses: Tensor,
    loaded: LoadedStep,
    state: TrainingState,
    journal: Journal,
) -> None:
    paths = [path for batch in loaded.batches for path in batch.paths]
    if math.isfinite(loss):
        # Under fp16 that is only how the loss scale finds its level.
        message = f"Step {step} was skipped: its gradient is not finite. Clips: {', '.join(paths[:8])}"
        journal.note(message, aloud=not state.optimizer.scales_loss)
    elif faulty := [path for path, fine in zip(paths, losses.isfinite().tolist(), strict=True) if not fine]:
        # When all of several fail, the model is the likelier cause.
        culprits = "any of its clips" if len(faulty) == len(paths) > 2 else ", ".join(faulty[:8])
        journal.note(f"Step {step} was skipped: the loss is not finite for {culprits}", aloud=True)
    if skips >= _SKIPS_IN_A_ROW:
        raise ReelmillError(
            f"{skips} steps in a row, up to step {step}, had a loss or gradient that is not finite. " + DIVERGENCE_FIX
        )
