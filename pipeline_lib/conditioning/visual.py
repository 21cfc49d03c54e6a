"""Visual conditioning: the frames and images that a model gets beside its text, alike in training and in inference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline_lib.conditioning.masking import mask_latents
from pipeline_lib.models.inputs import ModelInputs, Text
from pipeline_lib.models.latents import normalise, sample_posterior
from pipeline_lib.models.spec import ControlInput, ModelSpec
from pipeline_lib.randomness import Draws, Purpose


@dataclass(frozen=True)
class VisualConditioning:
    """For a batch. Its latent frames include the padding frames."""

    frame_mask: Tensor | None = None  # bool [B, T]: true at the conditioning frames, if any sample has one
    latents: Tensor | None = None  # [B, C, T, H, W], normalised; read at those frames alone
    image_latents: Tensor | None = None  # [B, C', T, H, W], for an image-to-video model
    image_features: Tensor | None = None  # [B, tokens, dim], for one that has an image encoder
    control: Tensor | None = None  # [B, C', T, H, W], as `ModelSpec.control` says
    references: Tensor | None = None  # [B, C, R, H, W]: images that are denoised too, as frames before the video's

    @property
    def reference_frames(self) -> int:
        return 0 if self.references is None else self.references.shape[2]

    def inputs(self, noisy: Tensor, timestep: Tensor, text: Text) -> ModelInputs:
        conditions = {
            "image_latents": self.image_latents,
            "image_features": self.image_features,
            "control": self.control,
        }
        return ModelInputs(
            latents=self.apply(noisy),
            timestep=timestep,
            text=text,
            frame_mask=self.frame_mask,
            conditions={name: each for name, each in conditions.items() if each is not None},
        )

    def with_control(self, other: "VisualConditioning") -> "VisualConditioning":
        return replace(self, control=other.control, references=other.references)

    def apply(self, latents: Tensor) -> Tensor:
        """Those latents, with the conditioning frames in their places."""
        if self.frame_mask is None or self.latents is None:
            return latents
        return mask_latents(latents, self.latents, self.frame_mask)

    def to(self, device: torch.device) -> "VisualConditioning":
        return self.map(lambda each: each.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "VisualConditioning":
        return VisualConditioning(**{name: change(each) for name, each in self._tensors().items()})

    @staticmethod
    def join(samples: Sequence["VisualConditioning"]) -> "VisualConditioning":
        """As one batch. A sample without conditioning frames gets an empty mask, if any other has some.

        Either all have a control or none has, and all have equally many reference images.
        """
        fullest = next((each for each in samples if each.frame_mask is not None), samples[0])
        joined = {}
        for name, like in fullest._tensors().items():
            parts = [getattr(each, name) for each in samples]
            joined[name] = torch.cat([torch.zeros_like(like) if part is None else part for part in parts])
        return VisualConditioning(**joined)

    def _tensors(self) -> dict[str, Tensor]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: each for name, each in values.items() if each is not None}


@dataclass(frozen=True)
class FirstImage:
    """What an image-to-video model starts from."""

    moments: Tensor  # [2C, 1 or T, H, W]
    features: Tensor | None


def build_conditioning(
    spec: ModelSpec, frames: np.ndarray, latents: Tensor | None, image: FirstImage | None, draws: Draws
) -> VisualConditioning:
    """For one sample. `frames` is its mask, bool [T], and `latents` comes from `conditioning_latents`."""
    conditioning = VisualConditioning()
    padding = spec.padding_frames(len(frames))
    if spec.image and image:
        moments = image.moments[None]
        noise = None
        if spec.image.sampled:
            shape = (len(spec.latents_mean), *moments.shape[2:])
            noise = torch.from_numpy(draws.normal(Purpose.IMAGE_POSTERIOR, shape))
        start = normalise(sample_posterior(moments, noise), spec) * spec.image.scale
        # As in the stock pipelines, the image comes first even where that place is a padding frame.
        later = len(frames) + padding - start.shape[2]
        image_latents = functional.pad(start, (0, 0, 0, 0, 0, later, spec.image.flag_channels, 0))
        image_latents[:, : spec.image.flag_channels, 0] = 1
        features = None if image.features is None else image.features[None].float()
        conditioning = VisualConditioning(image_latents=image_latents, image_features=features)
        if frames[0] and not frames[1]:  # The image's channels give that frame, and the model generates it too.
            frames = np.concatenate([[False], frames[1:]])
    if latents is None or not frames.any():
        return conditioning
    frame_mask = torch.from_numpy(np.pad(frames, (padding, 0), "edge"))
    return replace(conditioning, frame_mask=frame_mask[None], latents=with_padding_frames(latents, spec))


def conditioning_latents(moments: Tensor, spec: ModelSpec) -> Tensor:
    """[1, C, T, H, W] of [2C, T, H, W]: the posterior's mode, which Wan 2.2's pipeline takes too."""
    return normalise(sample_posterior(moments[None]), spec)


def with_padding_frames(latents: Tensor, spec: ModelSpec) -> Tensor:
    copies = spec.padding_frames(latents.shape[2])
    return torch.cat([*[latents[:, :, :1]] * copies, latents], dim=2) if copies else latents


def dummy_conditioning(spec: ModelSpec, shape: tuple[int, ...], draws: Draws) -> VisualConditioning:
    """Noise in the place of the most that this model is given beside its text, for latents of this shape."""

    def noise(*size: int) -> Tensor:
        return torch.from_numpy(draws.normal(Purpose.IMAGE_POSTERIOR, (1, *size)))

    channels, frames, *size = shape
    if spec.control is ControlInput.CHANNELS:
        control = noise(2 * channels + spec.spatial_compression**2, spec.references + frames, *size)
        references = noise(channels, spec.references, *size) if spec.references else None
        return VisualConditioning(control=control, references=references)
    if spec.has_control_tokens:
        return VisualConditioning(control=noise(*shape))
    if spec.image is None:
        return VisualConditioning()
    features = noise(*spec.image.features) if spec.image.features else None
    return VisualConditioning(
        image_latents=noise(spec.image.flag_channels + channels, frames, *size), image_features=features
    )
