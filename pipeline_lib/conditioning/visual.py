"""What a model is given beside its text, and how that enters its input: the same in training and in generating."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline_lib.models.latents import normalise, sample_posterior
from pipeline_lib.models.protocols import Inputs
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.randomness import Draws, Purpose


@dataclass(frozen=True)
class VisualConditioning:
    """For a batch. Its latent frames include the lead-in."""

    frames: Tensor | None = None  # bool [B, T]: those that are given in place, if any sample has one
    latents: Tensor | None = None  # [B, C, T, H, W], normalised; read at those frames alone
    channels: Tensor | None = None  # [B, C', T, H, W], of an image-to-video model
    features: Tensor | None = None  # [B, tokens, dim], likewise
    timed: bool = False  # whether a given frame has timestep 0

    def inputs(self, noisy: Tensor, timestep: Tensor, text: Tensor) -> Inputs:
        noisy = self.put_in(noisy)
        if self.frames is not None and self.timed:
            timestep = timestep[:, None] * ~self.frames
        if self.channels is not None:
            noisy = torch.cat([noisy, self.channels], dim=1)
        return (noisy, timestep, text) if self.features is None else (noisy, timestep, text, self.features)

    def put_in(self, latents: Tensor) -> Tensor:
        if self.frames is None or self.latents is None:
            return latents
        return torch.where(self.frames[:, None, :, None, None], self.latents, latents)

    def mean_of_generated(self, values: Tensor) -> Tensor:
        """[B], of [B, C, T, H, W]."""
        if self.frames is None:
            return values.flatten(1).mean(1)
        return values.mean((1, 3, 4)).masked_fill(self.frames, 0).sum(1) / (~self.frames).sum(1)

    def to(self, device: torch.device) -> "VisualConditioning":
        return self.changed(lambda each: each.to(device, non_blocking=True))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "VisualConditioning":
        return self._mapped(lambda name: change(getattr(self, name)))

    @staticmethod
    def join(samples: Sequence["VisualConditioning"]) -> "VisualConditioning":
        """As one batch."""
        like = next((each for each in samples if each.frames is not None), samples[0])

        def joined(name: str) -> Tensor:
            parts = [getattr(each, name) for each in samples]
            return torch.cat([torch.zeros_like(getattr(like, name)) if part is None else part for part in parts])

        return like._mapped(joined)

    def _mapped(self, tensor: Callable[[str], Tensor]) -> "VisualConditioning":
        names = [each.name for each in fields(self) if isinstance(getattr(self, each.name), Tensor)]
        return replace(self, **{name: tensor(name) for name in names})  # type: ignore[arg-type]


@dataclass(frozen=True)
class FirstImage:
    """What an image-to-video model starts from."""

    moments: Tensor  # [2C, 1 or T, H, W]
    features: Tensor | None


def build_conditioning(
    spec: ModelSpec, frames: np.ndarray, latents: Tensor | None, image: FirstImage | None, draws: Draws
) -> VisualConditioning:
    """For one sample. `frames` is bool [T], and `latents` comes from `conditioning_latents`."""
    given = VisualConditioning(timed=spec.frame_timesteps)
    if spec.image and image:
        moments = image.moments[None]
        shape = (len(spec.latents_mean), *moments.shape[2:])
        noise = torch.from_numpy(draws.normal(Purpose.IMAGE_POSTERIOR, shape)) if spec.image.drawn else None
        start = normalise(sample_posterior(moments, noise), spec) * spec.image.scale
        # As in the stock pipelines, the image comes first even where that place is a lead-in.
        later = len(frames) + spec.padding_frames(len(frames)) - start.shape[2]
        channels = functional.pad(start, (0, 0, 0, 0, 0, later, spec.image.flag_channels, 0))
        channels[:, : spec.image.flag_channels, 0] = 1
        features = None if image.features is None else image.features[None].float()
        given = replace(given, channels=channels, features=features)
        if frames[0] and not frames[1]:  # The channels give that frame, and the model draws it too.
            frames = np.concatenate([[False], frames[1:]])
    if latents is None or not frames.any():
        return given
    in_place = torch.from_numpy(np.pad(frames, (spec.padding_frames(len(frames)), 0), "edge"))
    return replace(given, frames=in_place[None], latents=with_padding_frames(latents, spec))


def conditioning_latents(moments: Tensor, spec: ModelSpec) -> Tensor:
    """[1, C, T, H, W] of [2C, T, H, W]: the posterior's mode, which Wan 2.2's pipeline takes too."""
    return normalise(sample_posterior(moments[None]), spec)


def with_padding_frames(latents: Tensor, spec: ModelSpec) -> Tensor:
    copies = spec.padding_frames(latents.shape[2])
    return torch.cat([*[latents[:, :, :1]] * copies, latents], dim=2) if copies else latents


def dummy_conditioning(spec: ModelSpec, shape: tuple[int, ...], draws: Draws) -> VisualConditioning:
    """Noise in the place of whatever this model cannot run without, for one sample's latents of this shape."""
    if spec.image is None:
        return VisualConditioning()

    def noise(*size: int) -> Tensor:
        return torch.from_numpy(draws.normal(Purpose.IMAGE_POSTERIOR, (1, *size)))

    features = noise(*spec.image.features) if spec.image.features else None
    return VisualConditioning(channels=noise(spec.image.flag_channels + shape[0], *shape[1:]), features=features)
