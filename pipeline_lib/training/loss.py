"""The diffusion loss: sample a noise level, add noise, predict and compare. `train.loss` replaces the last two."""

import copy
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import pipeline_lib
from pipeline_lib.conditioning.masking import masked_loss
from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.inputs import ModelInputs, Predict, Prediction
from pipeline_lib.models.noise_schedule import NoiseSchedule
from pipeline_lib.models.spec import ALL_SIGMAS
from pipeline_lib.parallel.devices import is_out_of_memory
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.utils.user_code import UserCode

if TYPE_CHECKING:
    from pipeline_lib.training.data import Batch

_TINY = 1e-12


@dataclass(frozen=True)
class NoisedBatch:
    """What a loss function is given, on the model's device. Its attributes are public; see docs/extending.md."""

    inputs: ModelInputs
    target: Prediction
    clean: Tensor  # [B, C, T, H, W], normalised
    noise: Tensor
    sigma: Tensor  # [B], from data at 0 to noise at 1
    draws: Sequence[Draws]
    loss_weights: Tensor | None = None  # [B, 1, T, H, W], from the loss masks, if any sample has one

    def mean(self, errors: Tensor) -> Tensor:
        """[B], of [B, C, T, H, W]: each sample's mean over the frames that it is to generate, weighted by its mask."""
        frame_mask = self.inputs.frame_mask
        if self.loss_weights is None:
            return masked_loss(errors, frame_mask)
        mean_weight = masked_loss(self.loss_weights, frame_mask).clamp(_TINY)
        return masked_loss(errors * self.loss_weights, frame_mask) / mean_weight

    def audio_mean(self, errors: Tensor) -> Tensor:
        """[B], of [B, C, L]: each sample's mean, and 0 for one without sound."""
        assert self.inputs.has_audio is not None
        return errors.flatten(1).mean(1) * self.inputs.has_audio

    @cached_property
    def generators(self) -> list[torch.Generator]:
        """One for each sample, on the CPU. Their numbers are the same on any hardware, and after a resume."""
        return [torch.Generator().manual_seed(int(each.rng(Purpose.LOSS).integers(2**63))) for each in self.draws]


LossFunction = Callable[[Predict, NoisedBatch], Tensor]
"""Gives each sample's loss, [B]."""


def add_noise(batch: "Batch", schedule: NoiseSchedule, device: torch.device) -> NoisedBatch:
    batch = batch.to(device)
    noisy = schedule.noisy(batch.clean, batch.noise, batch.sigma)
    text = {name: packed.padded() for name, packed in batch.text.items()}
    inputs = batch.conditioning.inputs(noisy, schedule.timestep(batch.sigma), text)
    target = {"video": schedule.target(batch.clean, batch.noise, batch.sigma)}
    if audio := batch.audio:
        noisy_audio = schedule.noisy(audio.clean, audio.noise, batch.sigma)
        inputs = replace(inputs, audio=noisy_audio, has_audio=audio.has_audio, fps=audio.fps)
        target["audio"] = schedule.target(audio.clean, audio.noise, batch.sigma)
    return NoisedBatch(inputs, target, batch.clean, batch.noise, batch.sigma, batch.draws, batch.loss_weights)


def mse_loss(model: Predict, batch: NoisedBatch) -> Tensor:
    """The default training loss: the video's, plus that of any sound."""
    video, *others = mse_losses(model, batch)
    return sum(others, video)


def mse_losses(model: Predict, batch: NoisedBatch) -> list[Tensor]:
    """The video's and, for a model with sound, the sound's. These are always the validation losses."""
    prediction = model(batch.inputs)
    losses = [batch.mean((prediction["video"] - batch.target["video"]).square())]
    if "audio" in batch.target:
        losses.append(batch.audio_mean((prediction["audio"] - batch.target["audio"]).square()))
    return losses


def sample_sigma(draws: Draws, distribution: str, shift: float, within: tuple[float, float] = ALL_SIGMAS) -> float:
    """One sample's noise level. `within` cuts the distribution off, and keeps its shape."""
    rng = draws.rng(Purpose.TIMESTEP)
    lowest, highest = (sigma / (shift - (shift - 1) * sigma) for sigma in within)  # before the shift
    if distribution == "uniform":
        level = rng.random() if within == ALL_SIGMAS else rng.uniform(lowest, highest)
    elif within == ALL_SIGMAS:
        level = _sigmoid(rng.standard_normal())
    else:
        share = rng.uniform(_logit_normal_cdf(lowest), _logit_normal_cdf(highest))
        level = _sigmoid(NormalDist().inv_cdf(min(max(share, _TINY), 1 - _TINY)))
    return shift * level / (1 + (shift - 1) * level)


def _sigmoid(value: float) -> float:
    return 1 / (1 + math.exp(-value))


def _logit_normal_cdf(level: float) -> float:
    return NormalDist().cdf(math.log(level / (1 - level))) if 0 < level < 1 else level


class CustomLoss:
    """The function that `train.loss` names, as a `LossFunction`. Its faults are told by file and line."""

    def __init__(self, name: str, code: UserCode, custom: dict[str, Any]) -> None:
        self._name = name
        self._files = {str(path) for path in code.files.values()}
        self._custom = copy.deepcopy(custom)
        try:
            self._function = getattr(code.load(), name.partition(":")[2])
        except ReelmillError:
            raise
        except Exception as error:  # Importing runs the user's code, which can raise anything.
            raise self._failure("cannot be imported", error) from error

    def __call__(self, model: Predict, batch: NoisedBatch) -> Tensor:
        try:
            losses = self._function(model, batch, self._custom)
        except Exception as error:
            if is_out_of_memory(error) or self._was_raised_by_the_model(error):
                raise
            raise self._failure("failed", error) from error

        samples = len(batch.sigma)
        if not isinstance(losses, Tensor) or losses.shape not in ((samples,), ()):
            found = f"a tensor of {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise ReelmillError(
                f"train.loss ({self._name}) returned {found}. Return one loss for each sample, [{samples}], as "
                "batch.mean(errors) gives."
            )
        if not losses.requires_grad:
            raise ReelmillError(f"train.loss ({self._name}) has no gradient. Compute it from model(batch.inputs).")
        return losses.float().expand(samples)  # A single number is taken for the batch's mean.

    def _was_raised_by_the_model(self, error: Exception) -> bool:
        """Such as by a collective whose peer is gone, which the launcher must see as it is."""
        models = Path(pipeline_lib.__file__).parent / "models"
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        is_ours = any(path.is_relative_to(models) for path in files)
        return is_ours or any("distributed" in path.parts and "torch" in path.parts for path in files)

    def _failure(self, what: str, error: Exception) -> ReelmillError:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self._files]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        fix = "Correct it, and run again."
        if isinstance(error, KeyError):
            fix = "If that is a key of `custom`, add it to params.yaml."
        elif not frames:
            fix = "It must be a function of (model, batch, custom)."
        cause = traceback.format_exception_only(error)[0].splitlines()[0].rstrip(".")
        return ReelmillError(f"train.loss ({self._name}) {what}{where}: {cause}. {fix}")
