"""Applies frame masks to latents, timesteps and the loss. Nothing here synchronises with the host.

A mask is bool [B, T], true at the conditioning frames, and on the device of the other tensors.
"""

import torch
from torch import Tensor


def mask_latents(noisy: Tensor, clean: Tensor, mask: Tensor) -> Tensor:
    """The model's input, [B, C, T, H, W]: `clean` at the conditioning frames of `mask` [B, T], and else `noisy`."""
    _check(mask)
    return torch.where(mask[:, None, :, None, None], clean, noisy)


def mask_timesteps(timesteps: Tensor, mask: Tensor) -> Tensor:
    """Per-frame timesteps, [B, T], from `timesteps` [B]: 0, which means no noise, at the conditioning frames."""
    _check(mask)
    return timesteps[:, None] * ~mask


def masked_loss(errors: Tensor, mask: Tensor | None) -> Tensor:
    """Each sample's loss, [B]: the mean of `errors` [B, C, T, H, W] over its generated frames.

    Without a mask, every frame counts. A mask must leave each sample a frame, as those of `MaskGenerator` do.
    """
    if mask is None:
        return errors.flatten(1).mean(1)
    _check(mask)
    frame_errors = errors.mean((1, 3, 4)).masked_fill(mask, 0)
    return frame_errors.sum(1) / (~mask).sum(1)


def _check(mask: Tensor) -> None:
    # `~` on an integer mask would give wrong numbers and no error.
    if mask.dtype != torch.bool or mask.ndim != 2:
        raise ValueError(f"mask must be a bool tensor [B, T], not {mask.dtype} {list(mask.shape)}")
