"""What can be known of a model from its configs, without torch or weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline_lib.sampling.shapes import Grid

ALL_SIGMAS = (0.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class LatentSpace:
    temporal_compression: int  # frames per latent frame, after the first
    frame_multiple: int  # clips have this many times k, plus 1, frames
    spatial_compression: int
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    causal: bool = True  # whether a video's first latent is that of its first frame alone
    vae_recipe: str = ""  # what else, of the way that the VAE is run, decides its numbers
    # Of its encoder, for forecasts: about the FLOPs a pixel, the values a pixel at its widest, and the weights.
    vae_flops: float = 0
    vae_width: float = 4
    vae_weights: float = 0


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """How an image-to-video transformer takes the first frame: in channels beside those of the noisy latents."""

    padded: bool = False  # encoded as a video whose other frames are grey, rather than alone
    drawn: bool = False  # a draw from the posterior, rather than its mode
    scale: float = 1.0  # of the normalised latent
    flag_channels: int = 0  # before it; 1 at the first frame and 0 elsewhere
    features: tuple[int, int] | None = None  # the tokens and width of an image encoder's view of it


@dataclass(frozen=True, kw_only=True)
class ModelSpec(LatentSpace):
    family: str
    text_length: int
    text_dim: int
    text_is_fixed: bool = False  # whether the transformer takes no other length
    text_is_padded: bool = False  # whether the text encoder sees the padding, and the transformer its embedding
    text_is_joined: bool = False  # whether text tokens pass through the blocks, rather than being attended to
    patch: int  # latent pixels a side per token
    patch_frames: int = 1
    layers: int
    width: int
    ffn_dim: int
    other_weights: int = 0  # about as many as are not in the blocks' linear layers
    max_positions: int  # tokens along any one axis
    fixed_size: tuple[int, int] | None = None  # the only height and width that it takes
    usual_frames: tuple[int, ...] = ()  # the lengths that it was made for, if it does worse at others
    image: ImageInput | None = None
    knows_first_frame: bool = False  # whether it goes on from one that is given in place, untaught
    frame_timesteps: bool = True  # whether a given frame can have a timestep of its own
    blocks: str = "blocks"
    block_layers: tuple[tuple[str, str], ...]  # the linear layers that a LoRA may target: in diffusers, in ComfyUI
    sigmas: tuple[float, float] = ALL_SIGMAS  # the noise levels that it serves; another expert has the rest
    noise_schedule_digest: str = ""  # a digest of it, if it is the checkpoint's own
    shift: float  # what `auto` means for train.timesteps.shift
    guidance: float  # and for evaluate.guidance

    @property
    def size_multiple(self) -> int:
        return self.spatial_compression * self.patch

    @property
    def grid(self) -> Grid:
        return Grid(self.frame_multiple, self.size_multiple, self.fixed_size, stills=self.image is None)

    @property
    def block_weights(self) -> int:
        """Of the linear layers that a LoRA may target."""
        return self.layers * self.width * sum(self._other_side(name) for name, _ in self.block_layers)

    def lora_weights(self, rank: int, targets: Sequence[str]) -> int:
        names = [name for name, _ in self.block_layers]
        chosen = [name for name in self.lora_layers if is_targeted(name, targets)]
        return rank * sum(self.width + self._other_side(next(filter(name.endswith, names))) for name in chosen)

    def _other_side(self, layer: str) -> int:
        return self.ffn_dim if ".net." in layer else self.width

    @property
    def lora_layers(self) -> dict[str, str]:
        """Each layer's name in diffusers -> its name in ComfyUI."""
        return {
            f"{self.blocks}.{block}.{ours}": f"blocks.{block}.{theirs}"
            for block in range(self.layers)
            for ours, theirs in self.block_layers
        }

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // self.temporal_compression + 1

    def padding_frames(self, latent_frames: int) -> int:
        """The copies of the first latent frame that go before it, to fill the first token."""
        return -latent_frames % self.patch_frames

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """Channels, frames, height and width of what is denoised, with the lead-in."""
        own, stride = self.latent_frames(frames), self.spatial_compression
        return len(self.latents_mean), own + self.padding_frames(own), height // stride, width // stride

    def tokens(self, frames: int, height: int, width: int) -> int:
        return math.prod(self.latent_shape(frames, height, width)[1:]) // (self.patch_frames * self.patch**2)

    def flops(self, frames: int, height: int, width: int, frozen: bool = True) -> float:
        """Of the blocks, for one sample's forward and backward pass."""
        tokens, dim = float(self.tokens(frames, height, width)), self.width
        if self.text_is_joined:
            tokens += self.text_length
            linear, attention = 2 * dim * tokens * (4 * dim + 2 * self.ffn_dim), 4 * dim * tokens**2
        else:
            linear = 2 * dim * (tokens * (6 * dim + 2 * self.ffn_dim) + self.text_length * 2 * dim)
            attention = 4 * dim * tokens * (tokens + self.text_length)
        return self.layers * ((2 if frozen else 3) * linear + 3 * attention)


def encoder_size(
    widths: Sequence[int], blocks: int, shrinks: Sequence[int], taps: int, patch: int = 1
) -> dict[str, Any]:
    """The `vae_` fields, for levels of residual blocks. Each level has `shrinks` times fewer pixels than the last."""
    weights = flops = 0.0
    pixels = 1 / patch**2
    for before, width, shrink in zip([widths[0], *widths], widths, [1, *shrinks], strict=False):
        pixels /= shrink
        own = taps * width * (before + (2 * blocks - 1) * width) + 9 * before**2 * (shrink > 1)
        weights, flops = weights + own, flops + 2 * own * pixels
    middle = 4 * taps * widths[-1] ** 2
    return {
        "vae_flops": flops + 2 * middle * pixels,
        "vae_width": widths[0] / patch**2,
        "vae_weights": weights + middle,
    }


def is_targeted(layer: str, targets: Sequence[str]) -> bool:
    return any(f".{layer}".endswith(f".{target}") for target in targets)
