"""From the pixels of a clip's extra inputs to what is cached, and from that to what a model is given.

Extraction and `reelmill generate` both come through here.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from einops import rearrange, reduce
from torch import Tensor
from torch.nn import functional

from pipeline_lib.conditioning.cached import ConditionKind
from pipeline_lib.conditioning.control import greyed
from pipeline_lib.conditioning.visual import VisualConditioning, conditioning_latents
from pipeline_lib.models.spec import ModelSpec


def control_video(kind: ConditionKind, video: np.ndarray, generated: np.ndarray) -> Tensor:
    """What goes through the VAE for one part of a control. The last two are those of `Control.pixels`."""
    if kind is ConditionKind.INACTIVE:
        video = greyed(video, generated)
    elif kind is ConditionKind.REACTIVE:
        video = greyed(video, ~generated)
    return torch.from_numpy(video)


def packed_mask(generated: np.ndarray, spec: ModelSpec) -> Tensor:
    """One frame of the mask for each latent frame, chosen as by `nearest-exact`, with eight pixels to a byte."""
    latent_frames = spec.latent_frames(len(generated))
    nearest = (2 * np.arange(latent_frames) + 1) * len(generated) // (2 * latent_frames)
    return torch.from_numpy(np.packbits(generated[nearest], axis=-1))


def control_conditioning(
    parts: Mapping[ConditionKind, Tensor], references: Sequence[Tensor], spec: ModelSpec
) -> VisualConditioning:
    """For one sample, from the moments of its control's parts, its packed mask, and the moments of its images."""
    if not parts:
        return VisualConditioning()
    if ConditionKind.CONTROL in parts:
        return VisualConditioning(control=conditioning_latents(parts[ConditionKind.CONTROL], spec))

    inactive, reactive = (
        conditioning_latents(parts[kind], spec) for kind in (ConditionKind.INACTIVE, ConditionKind.REACTIVE)
    )
    side = spec.spatial_compression
    mask = inactive.new_ones(1, side**2, *inactive.shape[2:])
    if ConditionKind.CONTROL_MASK in parts:
        pixels = torch.from_numpy(np.unpackbits(parts[ConditionKind.CONTROL_MASK].numpy(), axis=-1)).float()
        mask = rearrange(pixels, "t (h y) (w x) -> 1 (y x) t h w", y=side, x=side)
    control = torch.cat([inactive, reactive, mask], dim=1)
    if not references:
        return VisualConditioning(control=control)
    # Each image is a latent frame before the video's. The stock pipeline puts the last one first.
    images = torch.cat([conditioning_latents(each, spec) for each in reversed(references)], dim=2)
    before = functional.pad(images, (0, 0, 0, 0, 0, 0, 0, control.shape[1] - images.shape[1]))
    return VisualConditioning(control=torch.cat([before, control], dim=2), references=images)


def loss_weights(mask_thwc: np.ndarray, spec: ModelSpec) -> Tensor:
    """[1, T, H, W] from 0 to 1: the mean level of the pixels that each latent stands for."""
    side = spec.spatial_compression
    levels = [
        reduce(frame.max(-1) / np.float32(255), "(h y) (w x) -> h w", "mean", y=side, x=side) for frame in mask_thwc
    ]
    # The first latent frame has one frame, which is repeated here to make up a whole span.
    span = spec.temporal_compression
    spans = np.stack([*levels[:1] * (span - 1), *levels])
    return torch.from_numpy(reduce(spans, "(t s) h w -> 1 t h w", "mean", s=span))
