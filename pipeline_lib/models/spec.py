"""What can be known of a model from its configs, without torch or weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline_lib.config.explain import Location, Problem
from pipeline_lib.config.schema import Params
from pipeline_lib.errors import nearest


@dataclass(frozen=True)
class ModelSpec:
    family: str
    frame_stride: int  # frames per latent frame, after the first
    pixel_stride: int
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    text_length: int
    text_dim: int
    patch: int  # latent pixels a side per token
    layers: int
    width: int
    ffn_dim: int
    max_positions: int  # tokens along any one axis
    block_layers: tuple[str, ...]  # the linear layers of a block, which a LoRA may target
    shift: float  # what `auto` means for train.timesteps.shift
    guidance: float  # and for evaluate.guidance

    @property
    def size_multiple(self) -> int:
        return self.pixel_stride * self.patch

    @property
    def block_weights(self) -> int:
        return self.layers * self.width * (8 * self.width + 2 * self.ffn_dim)

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """Channels, frames, height, width."""
        latent_frames = (frames - 1) // self.frame_stride + 1
        return len(self.latents_mean), latent_frames, height // self.pixel_stride, width // self.pixel_stride

    def tokens(self, frames: int, height: int, width: int) -> int:
        return math.prod(self.latent_shape(frames, height, width)[1:]) // self.patch**2

    def flops(self, frames: int, height: int, width: int) -> float:
        """Of the blocks, for one sample's forward and backward pass with frozen weights."""
        tokens, dim = float(self.tokens(frames, height, width)), self.width
        linear = 2 * dim * (tokens * (6 * dim + 2 * self.ffn_dim) + self.text_length * 2 * dim)
        attention = 4 * dim * tokens * (tokens + self.text_length)
        return self.layers * (2 * linear + 3 * attention)

    def problems(self, params: Params) -> Iterator[Problem]:
        """The params that this model cannot work with."""
        for row, bucket in enumerate(params.buckets.table):
            yield from self._frames(("buckets", "table", row, "frames"), bucket.frames)
            yield from self._side(("buckets", "table", row, "resolution"), bucket.resolution, exact=False)
        evaluate = params.evaluate
        if evaluate.frames:
            yield from self._frames(("evaluate", "frames"), evaluate.frames)
        for key, side in (("height", evaluate.height), ("width", evaluate.width)):
            if side:
                yield from self._side(("evaluate", key), side, exact=True)
        if lora := params.train.adapter:
            names = [f"blocks.{block}.{layer}" for block in range(self.layers) for layer in self.block_layers]
            endings = {name.split(".", cut)[-1] for name in names for cut in range(name.count(".") + 1)}
            endings = {ending for ending in endings if not ending.isdigit()}
            for target in lora.targets:
                if target not in endings:
                    cause = f'"{target}" ends the name of no linear layer in a block'
                    message = f"{cause}. Nearest valid: {nearest(target, endings)}"
                    yield Problem(("train", "lora", "targets"), message)

    def _frames(self, key: Location, frames: int) -> Iterator[Problem]:
        stride = self.frame_stride
        most, over = (self.max_positions - 1) * stride + 1, (frames - 1) % stride
        if frames > most:
            yield Problem(key, f"{frames} is more frames than the model has positions for. Nearest valid: {most}")
        elif over:
            near = sorted((frames - over, frames - over + stride), key=lambda valid: abs(valid - frames))
            cause = f"{frames} frames cannot be encoded: the VAE takes {stride}k+1"
            yield Problem(key, f"{cause}. Nearest valid: {near[0]} or {near[1]}")

    def _side(self, key: Location, side: int, exact: bool) -> Iterator[Problem]:
        multiple = self.size_multiple
        valid = min(max(multiple, round(side / multiple) * multiple if exact else side), self.max_positions * multiple)
        if valid != side:
            limits = f"multiples of {multiple}, from {multiple} to {self.max_positions * multiple}"
            yield Problem(key, f"{side} does not fit the model, whose sides are {limits}. Nearest valid: {valid}")
