"""One rank's share of the validation losses and videos.

Ranks do not wait for each other, so no video is too long. The exception is a model sharded by `fsdp2`: then all
make the same number of passes, each a collective, and part before they decode.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from pipeline_lib.checkpoint.weights import load_into
from pipeline_lib.config.plugins import traits_of
from pipeline_lib.config.schema import Params
from pipeline_lib.console import progress
from pipeline_lib.errors import ReelmillError
from pipeline_lib.inference.denoise import Denoising, run_experts
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.memory.plan import inference_placement
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.identity import ModelIdentity, check_identity
from pipeline_lib.models.inputs import Predict
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.optimizations.policy import WeightPlacement
from pipeline_lib.models.precision import encoding_dtype, training_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import explaining_memory, usable_bytes
from pipeline_lib.parallel.worker import ParallelDims, Worker
from pipeline_lib.store import Store
from pipeline_lib.training.model_setup import load_denoiser, parallelize_for_inference, process_groups
from pipeline_lib.training.validation import ValidationSet, inference_advice


@dataclass(frozen=True, kw_only=True)
class EvaluationJob:
    params: Params
    model: LocatedModel
    identity: ModelIdentity
    store: Store
    validation: ValidationSet
    base_videos: VideoGenerator
    trained_videos: VideoGenerator
    weights: Path
    folder: Path
    plugin: str


def evaluate_share(worker: Worker, job: EvaluationJob) -> np.ndarray:
    """Writes its videos, and returns the losses as `ValidationSet.losses` does, with zeros for those of others.

    They are stacked: the base model's, the trained model's and, under a control, its loss with other clips' controls.
    """
    evaluator = _Evaluator(worker, job)
    with process_groups(worker, job.plugin):
        losses = run_experts(job.model.spec, evaluator.run_own_expert, evaluator.run_other_expert)
    evaluator.write_videos()
    return np.asarray(np.sum(losses, axis=0))


@dataclass
class _Progress:
    """Of one model's videos."""

    label: str
    videos: VideoGenerator
    batches: dict[int, tuple[list[VideoRequest], bool]]  # those that are not done, each with whether it counts
    paused: dict[int, Denoising]


class _Evaluator:
    def __init__(self, worker: Worker, job: EvaluationJob) -> None:
        self._worker = worker
        self._job = job
        self._family = open_family(job.model)
        self._dims = ParallelDims(worker.rank, worker.world_size)
        self._is_sharded = traits_of(job.plugin).shards_weights
        self._base = self._share_of("base videos", job.base_videos)
        self._trained = self._share_of("videos", job.trained_videos)
        self._generated: dict[VideoRequest, Tensor] = {}  # normalised latents, on the CPU
        self._audio: dict[VideoRequest, Tensor] = {}

    def run_own_expert(self, expert: str, down_to: float) -> np.ndarray:
        """A transformer that was trained: first with the base model's weights, and then with the trained ones."""
        job = self._job
        worker = self._worker
        # A model that is sharded, or that is to take trained weights throughout, swaps nothing.
        can_swap = not self._is_sharded and job.params.train.method == "lora"
        placement = self._frozen_placement() if can_swap else WeightPlacement(job.params.train.fp8)
        family = open_family(job.model.experts[expert])
        model = load_denoiser(family, job.params, worker, job.plugin, placement).eval()
        if worker.rank == 0:
            check_identity(job.model, job.store, job.identity)
        parallel = parallelize_for_inference(model, job.plugin, worker.device)

        base_losses = self._losses("base loss", model, expert)
        self._denoise(self._base, model, down_to)
        load_into(parallel.masters, job.weights, expert)
        parallel.plugin.sync_params()
        measured = [base_losses, self._losses("trained loss", model, expert)]
        if job.validation.partners:
            measured.append(self._losses("loss with other controls", model, expert, with_other_controls=True))
        losses = np.stack(measured)
        if not np.isfinite(losses).all():
            fix = "Lower train.optimizer.lr, or raise train.precision."
            raise ReelmillError(f"the validation loss is not finite. {fix}")
        self._denoise(self._trained, model, down_to)
        return losses

    def run_other_expert(self, down_to: float) -> None:
        if self._base.batches or self._trained.batches:
            device = self._worker.device
            dtype = training_dtype(self._job.params.train.precision, device)
            model = self._family.other_expert(device, dtype, self._frozen_placement())
            self._denoise(self._base, model, down_to)
            self._denoise(self._trained, model, down_to)

    def write_videos(self) -> None:
        if self._generated:
            device = self._worker.device
            vae = self._family.vae(device, encoding_dtype(self._job.params.extract.precision, device))
            sounds = {}
            if self._audio:
                audio_vae = self._family.audio_vae(device)
                sounds = {request: audio_vae.decode(latents) for request, latents in self._audio.items()}
            self._job.trained_videos.write(self._generated, vae, self._job.folder, sounds)

    def _share_of(self, label: str, videos: VideoGenerator) -> _Progress:
        return _Progress(label, videos, dict(enumerate(self._dims.share_of(videos.batches, self._is_sharded))), {})

    def _losses(self, label: str, model: Predict, expert: str, with_other_controls: bool = False) -> np.ndarray:
        validation = self._job.validation
        device = self._worker.device
        passes = len(list(self._dims.share_of(validation.passes[expert], self._is_sharded)))
        with progress(label, passes, counted=False, shown=self._worker.rank == 0) as bar:
            schedule = self._family.noise_schedule
            return validation.losses(
                model, schedule, device, self._dims, self._is_sharded, bar.update, expert, with_other_controls
            )

    def _denoise(self, state: _Progress, model: Predict, down_to: float) -> None:
        steps = self._job.params.evaluate.steps
        done = sum(steps - each.steps_left for each in state.paused.values())
        is_shown = self._worker.rank == 0
        with progress(state.label, len(state.batches) * steps, done=done, counted=False, shown=is_shown) as bar:
            for number, (batch, counts) in list(state.batches.items()):
                denoising = state.paused.pop(number, None) or state.videos.start(
                    batch, self._family, self._worker.device
                )
                with explaining_memory(partial(inference_advice, "a video", BatchShape(len(batch), *batch[0].shape))):
                    denoising.run(model, state.videos.conditions(batch), down_to, bar.update)
                if denoising.steps_left:
                    state.paused[number] = denoising
                    continue
                del state.batches[number]
                if counts:
                    self._generated.update(zip(batch, denoising.video.cpu().split(1), strict=True))
                    if denoising.audio is not None:
                        self._audio.update(zip(batch, denoising.audio.cpu(), strict=True))

    def _frozen_placement(self) -> WeightPlacement:
        """Of a frozen model that is whole on this device, as the other expert is under every plugin and method."""
        job = self._job
        device = self._worker.device
        itemsize = training_dtype(job.params.train.precision, device).itemsize
        usable = usable_bytes(device, self._worker.local_world_size)
        shapes = job.validation.shapes | {BatchShape(len(each), *each[0].shape) for each in job.trained_videos.batches}
        return inference_placement(job.params, job.model.spec, itemsize, device.type, usable, shapes)
