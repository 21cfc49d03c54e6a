"""From frames to the latents that a model is given. Extraction and generation both come through here."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline_lib.conditioning.cached import ConditionKind
from pipeline_lib.conditioning.degradations import Degradation
from pipeline_lib.models.protocols import VAE
from pipeline_lib.models.spec import ModelSpec

_GREY = 127.5  # what a VAE sees as zero


def encode_condition(
    kind: ConditionKind, frames_thwc: Tensor, vae: VAE, spec: ModelSpec, degradation: Degradation | None = None
) -> Tensor:
    """The posterior's moments, [2C, T, H, W], for a window's uint8 frames."""
    return torch.cat([vae.encode(each[None])[0] for each in videos_of(kind, frames_thwc, spec, degradation)], dim=1)


def videos_of(
    kind: ConditionKind, frames_thwc: Tensor, spec: ModelSpec, degradation: Degradation | None
) -> list[Tensor]:
    """Each is encoded alone, and an extra is their moments, one after the other."""
    if degradation:
        video = degrade(frames_thwc, degradation)
        return [video] if spec.causal else [video, video[:1].clone()]
    if kind is ConditionKind.PADDED:
        video = torch.full(frames_thwc.shape, _GREY, dtype=torch.float16)
        video[0] = frames_thwc[0]
        return [video]
    stills = {
        ConditionKind.FIRST: frames_thwc[:1],
        ConditionKind.LAST: frames_thwc[-1:],
        ConditionKind.EACH: frames_thwc[:: spec.temporal_compression],
    }
    return list(stills[kind].clone().split(1))  # A view would keep the whole clip while it waits for its batch.


def degrade(frames_thwc: Tensor, degradation: Degradation) -> Tensor:
    """uint8, as a user's imperfect video is."""
    rng, degraded = np.random.Generator(np.random.Philox(key=degradation.noise_seed)), torch.empty_like(frames_thwc)
    size = frames_thwc.shape[1:3]
    for number in range(len(frames_thwc)):
        # A kept frame is held. Blending with the next would show a model the frames that it is to predict.
        frame = frames_thwc[number - number % degradation.temporal].permute(2, 0, 1)[None].float()
        if degradation.spatial > 1:
            small = functional.interpolate(frame, [max(1, side // degradation.spatial) for side in size], mode="area")
            frame = functional.interpolate(small, size, mode="bilinear")
        if degradation.noise:
            noise = torch.from_numpy(rng.standard_normal(frame.shape, np.float32))
            frame = frame.lerp(_GREY + _GREY * noise, degradation.noise)
        degraded[number] = frame[0].permute(1, 2, 0).round().clamp(0, 255)
    return degraded
