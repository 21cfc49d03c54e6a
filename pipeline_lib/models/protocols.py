"""The seams between a model family and the rest. Latents are always [B, C, T, H, W]."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import torch
from torch import Tensor, nn

from pipeline_lib.models.optimizations.policy import ON_DEVICE, CheckpointPolicy, WeightPlacement

if TYPE_CHECKING:  # The benchmark's model parts run without pydantic.
    from pipeline_lib.config.schema import Lora

Inputs = tuple[Tensor, ...]
"""Noisy latents with any image channels, timesteps [B] or [B, T], text [B, L, D] and any image features."""

Predict = Callable[..., Tensor]
"""`Inputs` -> the fp32 prediction."""

CPU = torch.device("cpu")


class LoraSettings(Protocol):
    """A LoRA's settings."""

    @property
    def rank(self) -> int: ...

    @property
    def alpha(self) -> float: ...

    @property
    def targets(self) -> Sequence[str]: ...


class VAE(Protocol):
    def optimize(self, setting: bool | Literal["auto"], flops: float) -> str:
        """Choose a path for a job of this size, and name it."""

    def encode(self, pixels_bthwc: Tensor) -> Tensor:
        """Levels from 0 to 255 -> the posterior's mean and log-variance, joined along channels, not normalised."""

    def decode(self, latents: Tensor) -> Tensor:
        """Latents that are not normalised -> uint8 [B, T, H, W, 3]."""

    def use_tiles(self) -> None:
        """For large frames from now on, which takes less memory and is less exact."""


class TextEncoder(Protocol):
    def encode(self, caption: str) -> Tensor:
        """[tokens, dim], without any padding of zeros."""

    def cuts(self, caption: str) -> bool:
        """Whether some of it is past the text length."""


class ImageEncoder(Protocol):
    def encode(self, pixels_hwc: Tensor) -> Tensor:
        """uint8 -> [tokens, dim]."""


class SequenceGroup(Protocol):
    """Devices that hold the same samples and share their tokens. Every method is differentiable."""

    def split(self, whole_bn: Tensor) -> Tensor:
        """This device's tokens of [B, N, ...]. The last devices' are padded, so that all hold equally many."""

    def gather(self, part_bn: Tensor, tokens: int) -> Tensor:
        """The inverse of `split`."""

    def to_heads(self, part_bnhd: Tensor, tokens: int) -> Tensor:
        """Some tokens of every head -> every token of some heads."""

    def to_tokens(self, whole_bnhd: Tensor, heads: int) -> Tensor:
        """The inverse of `to_heads`."""


class Denoiser(Protocol):
    module: nn.Module
    """Callable as a `Predict`."""
    checkpointing: CheckpointPolicy
    """For the passes to come. It changes no result."""

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The repeated layers, which hold nearly all weights."""

    @property
    def is_compiled(self) -> bool:
        """No longer, once compiling has failed."""

    def swap_blocks(self, number: int) -> None:
        """From now on this many blocks of a frozen base model wait on the host. It can only grow."""

    def enable_sequence_parallel(self, group: SequenceGroup) -> None:
        """From now on, compute a share of each sample's tokens. Inputs and predictions stay whole."""

    def trainable(self) -> dict[str, nn.Parameter]:
        """In fp32, under the names that they are saved with."""

    def optimize(self, *, compiled: bool, checkpointed: bool) -> None:
        """`checkpointed` sets `kept` alike for all blocks."""


class NoiseSchedule(Protocol):
    """Sigma runs from data at 0 to noise at 1."""

    def noisy(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...

    def timestep(self, sigma: Tensor) -> Tensor: ...


class Family(Protocol):
    @property
    def stock_classes(self) -> tuple[str, str] | None:
        """The names of the diffusers pipeline and transformer that run it, if there are such."""

    @property
    def noise_schedule(self) -> NoiseSchedule: ...

    def with_random_weights(self, layers: int) -> Self:
        """For timing: with random weights, so that none is read, and at most this many layers in each model."""

    def vae(self, device: torch.device, dtype: torch.dtype) -> VAE: ...

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder: ...

    def image_encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        """Only where the spec has image features."""

    def other_expert(self, device: torch.device, dtype: torch.dtype, placement: WeightPlacement = ON_DEVICE) -> Predict:
        """Only where the spec leaves some noise levels to one."""

    def denoiser(
        self,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraSettings | None,
        seed: int,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Denoiser:
        """The model before training. `dtype` is that of its products; `seed` draws any fresh weights.

        On the meta device it reads no weights, and only its tensors' names and shapes count.
        """

    def scheduler(self) -> Any:
        """A new diffusers scheduler, to sample with."""

    def export(self, denoiser: Denoiser, lora: "Lora | None", folder: Path) -> None: ...

    def load_export(
        self,
        folder: Path,
        is_lora: bool,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Predict:
        """With stock diffusers' loaders, as a user would. A LoRA's `folder` may be its file."""

    def merge(self, folder: Path, target: Path) -> None:
        """Write `target/transformer`: the base model with the LoRA of the export `folder` added in."""
