"""The VAE's batch size and peak memory in extraction."""

import math
from collections.abc import Sequence

from pipeline_lib.models.optimizations.policy import causal_chunk_frames
from pipeline_lib.models.spec import ModelSpec

# In a batch, with the frames that are put before each video. On a GPU, a long clip's chunk at 480p has about as many.
_BATCH_PIXELS = {"cuda": 2**22, "cpu": 2**17}
_BATCH_VIDEOS = {"cuda": 64, "cpu": 4}
_CHUNK_FRAMES = 8
_FRAMES_BEFORE = 2
_HISTORY_FRAMES = 20  # What the causal convolutions keep comes to this many frames at the widest level.
_WHOLE_PER_ENCODER = 3.5  # weights, with the decoder's and the fast encoder's copies


def batch_size(shape: Sequence[int], device_type: str) -> int:
    """How many videos of these frames, height and width go through the VAE together."""
    pixels = (shape[0] + _FRAMES_BEFORE) * shape[1] * shape[2]
    return max(1, min(_BATCH_VIDEOS[device_type], _BATCH_PIXELS[device_type] // pixels))


def vae_bytes(spec: ModelSpec, shape: Sequence[int], itemsize: int, device_type: str, tile: int | None) -> float:
    frames, height, width = shape
    size = (min(height, tile or height), min(width, tile or width))
    is_video = spec.temporal_compression > 1
    chunk = 1 + (causal_chunk_frames(*size) if spec.causal and is_video else _CHUNK_FRAMES)
    values = batch_size(shape, device_type) * math.prod(size) * spec.vae_width
    history = 0
    if is_video:
        history = itemsize * (_HISTORY_FRAMES if frames > chunk else 2 * _FRAMES_BEFORE)
    at_work = min(frames, chunk) * (4 * itemsize + 8)  # two of a block's tensors are in fp32
    return values * (history + at_work) + _WHOLE_PER_ENCODER * spec.vae_weights * itemsize
