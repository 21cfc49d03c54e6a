"""One rank's share of the validation losses and the samples.

Ranks do not wait for each other, so no sample is too long. The exception is a model sharded by `fsdp2`: then all
make the same number of passes, each a collective, and part before they decode.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from pipeline_lib.checkpoint.weights import load_into
from pipeline_lib.console import progress
from pipeline_lib.errors import ReelmillError
from pipeline_lib.inference.denoise import Denoising
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.memory.estimate import BatchShape
from pipeline_lib.memory.plan import inference_placement
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.optimizations.policy import WeightPlacement
from pipeline_lib.models.precision import encoding_dtype, training_dtype
from pipeline_lib.models.protocols import Predict
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import explaining_memory, free_gpu_memory, usable_bytes
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.training.model import placed_model
from pipeline_lib.training.validation import DataParallelSplit, ValidationSet, sampling_advice


@dataclass(frozen=True)
class EvaluationJob:
    project: Project
    identity: ModelIdentity
    held_out: ValidationSet
    base_samples: VideoGenerator
    samples: VideoGenerator
    weights: Path
    folder: Path
    plugin: str


def evaluate_share(worker: Worker, job: EvaluationJob) -> np.ndarray:
    """Writes its samples, and returns the losses [base or trained, rows, levels], with zeros for those of others."""
    # Of two experts, the one of the high noise levels goes first.
    turns = DataParallelSplit(worker.rank, worker.world_size, lock_step=job.plugin == "fsdp2")
    base, trained = (_Sampling(worker, job, each, turns) for each in (job.base_samples, job.samples))
    lowest, highest = job.project.model.spec.sigmas
    if highest < 1:
        _with_other_expert(worker, job, (base, trained), down_to=highest)
    losses = _run_transformer(worker, job, turns, base, trained)
    free_gpu_memory()
    if lowest > 0:
        _with_other_expert(worker, job, (base, trained), down_to=0)
    if generated := base.generated | trained.generated:
        dtype = encoding_dtype(job.project.params.extract.precision, worker.device)
        job.samples.write(generated, open_family(job.project.model).vae(worker.device, dtype), job.folder)
    return losses


class _Sampling:
    def __init__(self, worker: Worker, job: EvaluationJob, samples: VideoGenerator, turns: DataParallelSplit) -> None:
        self._worker, self._job, self._samples, self._family = worker, job, samples, open_family(job.project.model)
        self.batches = dict(enumerate(turns.take(samples.batches)))  # those that are not done
        self._paused: dict[int, Denoising] = {}
        self.generated: dict[VideoRequest, Tensor] = {}  # normalised latents, on the CPU

    def advance(self, predict: Predict, down_to: float) -> None:
        samples, steps = self._samples, self._job.project.params.evaluate.steps
        label = "base samples" if samples is self._job.base_samples else "samples"
        total, done = len(self.batches) * steps, sum(steps - each.steps_left for each in self._paused.values())
        with progress(label, total, done=done, counted=False, shown=self._worker.rank == 0) as bar:
            for number, (batch, counts) in list(self.batches.items()):
                denoising = self._paused.pop(number, None) or samples.start(batch, self._family, self._worker.device)
                with explaining_memory(partial(sampling_advice, "a sample", BatchShape(len(batch), *batch[0].shape))):
                    denoising.run(predict, samples.conditions(batch), down_to, bar.update)
                if denoising.steps_left:
                    self._paused[number] = denoising
                    continue
                del self.batches[number]
                self.generated |= dict(zip(batch, denoising.latents.cpu().split(1), strict=True)) if counts else {}


def _with_other_expert(worker: Worker, job: EvaluationJob, samplings: Sequence[_Sampling], down_to: float) -> None:
    if any(each.batches for each in samplings):
        dtype = training_dtype(job.project.params.train.precision, worker.device)
        predict = open_family(job.project.model).other_expert(worker.device, dtype, _frozen_residence(worker, job))
        for each in samplings:
            each.advance(predict, down_to)
        del predict
        free_gpu_memory()


def _frozen_residence(worker: Worker, job: EvaluationJob) -> WeightPlacement:
    """Of a frozen model that is whole on this device, as the other expert is under every plugin and method."""
    params, device = job.project.params, worker.device
    itemsize = training_dtype(params.train.precision, device).itemsize
    usable = usable_bytes(device, worker.local_world_size)
    shapes = job.held_out.shapes | {BatchShape(len(batch), *batch[0].shape) for batch in job.samples.batches}
    return inference_placement(params, job.project.model.spec, itemsize, device.type, usable, shapes)


def _trained_residence(worker: Worker, job: EvaluationJob) -> WeightPlacement:
    """A model that is sharded, or that is to take trained weights throughout, swaps nothing."""
    train = job.project.params.train
    if job.plugin == "fsdp2" or train.method == "full":
        return WeightPlacement(train.fp8)
    return _frozen_residence(worker, job)


def _run_transformer(
    worker: Worker, job: EvaluationJob, turns: DataParallelSplit, of_base: _Sampling, sampling: _Sampling
) -> np.ndarray:
    noise_schedule, leads = open_family(job.project.model).noise_schedule, worker.rank == 0
    with placed_model(job.project, job.identity, worker, job.plugin, lambda: _trained_residence(worker, job)) as plugin:

        def measure(label: str) -> np.ndarray:
            with progress(label, len(list(turns.take(job.held_out.passes))), counted=False, shown=leads) as bar:
                return job.held_out.losses(plugin.predict, noise_schedule, worker.device, turns, bar.update)

        base = measure("base loss")
        of_base.advance(plugin.predict, down_to=job.project.model.spec.sigmas[0])
        load_into(plugin.masters, job.weights)
        plugin.publish()
        losses = np.stack([base, measure("trained loss")])
        if not np.isfinite(losses).all():
            raise ReelmillError(
                "the validation loss is not finite. Lower train.optimizer.lr, or raise train.precision."
            )
        sampling.advance(plugin.predict, down_to=job.project.model.spec.sigmas[0])
    return losses
