"""One run of one recipe, which trains only as far as it is asked to, and remembers its validation losses."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.bench.learn.tasks import REPORT, Footage
from pipeline_lib.config.schema import Params
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.models.precision import allow_tf32, training_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.sampling.steps import Position
from pipeline_lib.tables import usable_rows
from pipeline_lib.training.data import StepLoader, TrainingSamples
from pipeline_lib.training.loss import add_noise, mse_loss
from pipeline_lib.training.model_setup import parallelize_for_training
from pipeline_lib.training.optimizers.base import TrainerOptimizer, learning_rate
from pipeline_lib.training.validation import ValidationSet

_FEWEST_STEPS_APART = 20  # between two validation losses
_GROWTH = 1.15  # of the step from one to the next


@dataclass(frozen=True)
class Cost:
    """Of training alone: validation is not counted."""

    steps: float = 0
    flops: float = 0  # of the blocks, and of the optimizer's matmuls
    seconds: float = 0


class Run:
    """It takes the trainer's steps, with the trainer's loader, loss and optimizer, and writes no checkpoint."""

    def __init__(
        self, footage: Footage, params: Params, device: torch.device, base: dict[str, Tensor] | None = None
    ) -> None:
        """`base` has the weights that a LoRA adapts."""
        project = footage.project
        self._footage = footage
        self._params = params
        self._device = device
        self._family = open_family(replace(project.model, settings=params.model))
        self._cache = CacheReader(project.store, CacheKeys(params, project.model.spec, footage.identity))

        allow_tf32(params.train.tf32)
        torch.manual_seed(params.seed)
        transformer = self._family.transformer()
        if base:
            transformer.load_state_dict(base)
        dtype = training_dtype(params.train.precision, device)
        self._model = self._family.denoiser_class.for_training(transformer, device, dtype, params.train.adapter)
        self._parallel = parallelize_for_training(self._model, params, "single", device)
        samples = TrainingSamples.of(usable_rows(footage.latents, "train"), self._cache, params)
        loader = StepLoader(samples, self._cache, params, ParallelDims(), device)
        self._steps = loader.steps(Position(), params.train.steps)
        self._step = 0
        self._cost = Cost()
        self.curve = [(self._cost, self.loss(REPORT))]

    def train_to(self, step: int, target: float = -np.inf) -> None:
        """Go on to this step, unless the loss on the report's split reaches `target` first."""
        while self._step < step and not any(loss <= target for _, loss in self.curve):
            following = min(step, max(self._step + _FEWEST_STEPS_APART, round(self._step * _GROWTH)))
            while self._step < following:
                self._take_step()
            self.curve.append((self._cost, self.loss(REPORT)))

    def cost_of(self, target: float) -> Cost | None:
        """Where the curve first reached this loss, if it has: on the straight line between two measurements."""
        before, loss_before = self.curve[0]
        for cost, loss in self.curve[1:]:
            if loss <= target < loss_before:
                share = (loss_before - target) / (loss_before - loss)
                return Cost(
                    before.steps + share * (cost.steps - before.steps),
                    before.flops + share * (cost.flops - before.flops),
                    before.seconds + share * (cost.seconds - before.seconds),
                )
            before, loss_before = cost, loss
        return None

    def loss(self, split: str) -> float:
        """The validation loss of the weights that would be exported. Infinite if the run has diverged."""
        latents = self._footage.latents
        validation = ValidationSet(
            latents[latents["split"] == split].assign(split="holdout"), self._cache, self._params
        )
        with self._parallel.ema_weights():
            schedule = self._family.noise_schedule
            losses = validation.losses(self._model, schedule, self._device, ParallelDims(), False, lambda: None)
        return float(np.nan_to_num(losses[0].mean(), nan=np.inf))

    def weights(self) -> dict[str, Tensor]:
        """The transformer's EMA."""
        return {self._model.saved_name(name): each for name, each in self._parallel.state_dict(ema=True).items()}

    def close(self) -> None:
        self._steps.close()

    def _take_step(self) -> None:
        train = self._params.train
        optimizer = self._parallel.optimizer
        assert isinstance(optimizer, TrainerOptimizer)
        started = time.perf_counter()
        self._step += 1
        data = next(self._steps)
        for number, batch in enumerate(data.batches, 1):
            losses = mse_loss(self._model, add_noise(batch, self._family.noise_schedule, self._device))
            self._parallel.backward(losses.double().sum() / data.samples, sync=number == len(data.batches))
        optimizer.lr = learning_rate(self._step, train)
        self._parallel.step()
        seconds = time.perf_counter() - started

        spec = self._family.spec
        flops = sum(shape.samples * spec.flops(*shape[1:], frozen=train.method == "lora") for shape in data.shapes)
        self._cost = Cost(self._step, self._cost.flops + flops + optimizer.flops, self._cost.seconds + seconds)
