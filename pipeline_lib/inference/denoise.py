"""Denoise with classifier-free guidance (CFG), step for step as the stock pipelines do, and decode the result."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.models.family import Family
from pipeline_lib.models.inputs import ModelInputs, Predict, Prediction, Text
from pipeline_lib.models.latents import denormalise
from pipeline_lib.models.spec import ControlInput, ModelSpec
from pipeline_lib.models.vae import VAE
from pipeline_lib.parallel.devices import free_gpu_memory
from pipeline_lib.randomness import Draws, Purpose, ids_of
from pipeline_lib.utils.hashing import digest

Result = TypeVar("Result")


@dataclass(frozen=True)
class Conditions:
    text: Text
    negative_text: Text
    visual: VisualConditioning
    guidance: float  # the CFG scale
    guidance_2: float | None = None  # that of the low-noise expert, if there is one and its scale is another


class AudioNoise(NamedTuple):
    """Where the sound of a batch starts from."""

    noise: Tensor  # [B, C, L]
    scheduler: Any  # of its own, with the video's timesteps
    fps: float  # of its videos
    guidance: float  # the CFG scale, wherever theirs is above 1


def draws_for(prompt: str, take: int) -> Draws:
    """By the prompt's text, so that experiments, and edits to other prompts, share the noise."""
    return Draws(0, take, int(ids_of([digest(prompt)])[0]))


class Denoising:
    """A batch on its way from noise. It can pause, so that two experts need not share the device."""

    def __init__(
        self, scheduler: Any, noise: Tensor, generators: list[torch.Generator], audio: AudioNoise | None = None
    ) -> None:
        """`generators`, one per sample and on the CPU, are for a scheduler that adds noise."""
        self.latents = noise
        self.audio = audio.noise if audio else None
        self._audio_settings = audio
        self._schedulers = {"video": scheduler, "audio": audio and audio.scheduler}
        self._timesteps = list(scheduler.timesteps)  # that are left
        self._reference_frames = 0
        takes_generator = "generator" in inspect.signature(scheduler.step).parameters
        self._options = {"generator": generators} if takes_generator else {}

    @classmethod
    def start(
        cls,
        family: Family,
        size: tuple[int, int, int],
        steps: int,
        draws: Sequence[Draws],
        device: torch.device,
        shift: float | None = None,
        visual: VisualConditioning | None = None,
    ) -> Self:
        """For videos of these frames, height and width, one for each of `draws`. A `shift` replaces the scheduler's.

        `visual` is what they will be given, which may lengthen the sequence.
        """
        spec = family.spec
        visual = visual or VisualConditioning()
        channels, frames, *sides = spec.latent_shape(*size)
        frames += visual.reference_frames

        def noise(purpose: Purpose, shape: tuple[int, ...]) -> Tensor:
            return torch.from_numpy(np.stack([each.normal(purpose, shape) for each in draws])).to(device)

        def scheduler() -> Any:
            if shift:
                return family.shifted_scheduler(steps, shift, device)
            videos = 2 if spec.control is ControlInput.TOKENS and visual.control is not None else 1
            return family.scheduler(steps, (channels, videos * frames, *sides), device)

        audio = None
        if spec.audio:
            audio_noise = noise(Purpose.AUDIO_GENERATION, spec.audio_shape(size[0]))
            audio = AudioNoise(audio_noise, scheduler(), spec.fps, spec.audio.guidance)
        seeds = [int(each.rng(Purpose.SAMPLING).integers(2**32)) for each in draws]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return cls(scheduler(), noise(Purpose.GENERATION, (channels, frames, *sides)), generators, audio)

    @property
    def steps_left(self) -> int:
        return len(self._timesteps)

    @property
    def video(self) -> Tensor:
        """The latents without any reference images."""
        return self.latents[:, :, self._reference_frames :]

    @torch.no_grad()
    def run(
        self, predict: Predict, conditions: Conditions, down_to: float, after_step: Callable[[], object] = lambda: None
    ) -> None:
        """Take the steps at noise levels of `down_to` and above."""
        device = self.latents.device
        text = {name: each.to(device) for name, each in conditions.text.items()}
        negative_text = {name: each.to(device) for name, each in conditions.negative_text.items()}
        visual = conditions.visual.to(device)
        self._reference_frames = visual.reference_frames
        scales = {"video": conditions.guidance if down_to else conditions.guidance_2 or conditions.guidance}
        if self._audio_settings:
            scales["audio"] = self._audio_settings.guidance
        while self._timesteps:
            if down_to and self._timesteps[0] < down_to * self._schedulers["video"].config.num_train_timesteps:
                return
            timestep = self._timesteps.pop(0)
            inputs = self.inputs(visual, timestep, text)
            prediction = predict(inputs)
            if scales["video"] > 1:
                unguided = predict(replace(inputs, text=negative_text))
                prediction = {
                    name: unguided[name] + scales[name] * (prediction[name] - unguided[name]) for name in scales
                }
            self.latents = self._step("video", prediction, timestep, self.latents)
            if self.audio is not None:
                self.audio = self._step("audio", prediction, timestep, self.audio)
            after_step()
        self.latents = visual.apply(self.latents)

    def inputs(self, visual: VisualConditioning, timestep: Tensor, text: Text) -> ModelInputs:
        """What the model is given at this timestep, with the latents as they are now."""
        inputs = visual.inputs(self.latents, timestep.expand(len(self.latents)), text)
        return replace(inputs, audio=self.audio, fps=self._audio_settings.fps) if self._audio_settings else inputs

    def _step(self, name: str, prediction: Prediction, timestep: Tensor, latents: Tensor) -> Tensor:
        return self._schedulers[name].step(prediction[name], timestep, latents, **self._options)[0]


def run_experts(
    spec: ModelSpec, run_own: Callable[[str, float], Result], run_other: Callable[[float], None]
) -> list[Result]:
    """Call each with the noise level to denoise down to, the high-noise expert first. Returns what `run_own` does.

    `run_own` is for each transformer that is trained, by its name, and `run_other` for an expert that is not.
    """
    lowest, highest = spec.sigmas
    if highest < 1:
        run_other(highest)
        free_gpu_memory()
    results = []
    for expert, (down_to, _) in spec.trained_experts.items():
        results.append(run_own(expert, down_to))
        free_gpu_memory()
    if lowest > 0:
        run_other(0)
        free_gpu_memory()
    return results


def decode_video(latents: Tensor, frames: int, image_frames: Sequence[int], vae: VAE, spec: ModelSpec) -> np.ndarray:
    """uint8 [frames, H, W, 3] of [1, C, T, H, W]. `image_frames` are the latent frames that were given as images."""
    padding = spec.padding_frames(spec.latent_frames(frames))
    latents = denormalise(latents[:, :, padding:], spec)
    video = vae.decode(latents)[0]
    # Past a video's start, an image's latent does not decode to that image.
    span = spec.temporal_compression
    for place in image_frames:
        if place and span > 1:
            video[(place - 1) * span + 1 : place * span + 1] = vae.decode(latents[:, :, place : place + 1])[0]
    return video.cpu().numpy()
