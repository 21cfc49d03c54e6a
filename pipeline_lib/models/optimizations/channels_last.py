"""What the fast VAE encoders share. Each is a functional pass over the weights of diffusers' module.

diffusers' encoders spend their time moving memory. Here activations stay channels-last from end to end, the
convolutions do the spatial padding, and all that lies between two of them (bias, residual, norm, SiLU and the join
with the frames before) is one function, which compiles to one kernel, or two for a group norm. That function works
in fp32 and rounds once, so in bf16 it is more exact than diffusers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline_lib.models.latents import to_signed
from pipeline_lib.models.optimizations.compile import Compiler, vary

_CHANNEL_MULTIPLE = 8  # Tensor cores take no convolution of other channel counts.
# On a CPU, putting weights this wide into oneDNN's layout takes longer than the convolution, so it is done once.
_CHANNELS_WORTH_PACKING = 1024
# Write each part of a concatenation to its place. Fused into one kernel, it needs a full-size fp32 temporary.
_INDUCTOR_OPTIONS = {"max_pointwise_cat_inputs": 0, "max_complex_pointwise_cat_inputs": 0}


class History(dict[nn.Module, Tensor]):
    """For each causal convolution, the last frames of its input in the chunk before."""

    is_needed = False  # by a chunk to come; for an image it would be most of the memory

    def through(self, chunks: Sequence[Tensor]) -> Iterator[Tensor]:
        for number, chunk in enumerate(chunks, 1):
            self.is_needed = number < len(chunks)
            yield chunk


@dataclass(frozen=True)
class Sum:
    """[B, T, H, W, C] or [B, H, W, C] that is still to be added up, so that the next kernel can do it in passing."""

    product: Tensor
    bias: Tensor
    residual: Tensor | None = None

    @classmethod
    def of(cls, value: Tensor) -> "Sum":
        return cls(value.contiguous(), value.new_zeros(value.shape[-1]))

    def total(self) -> Tensor:
        """The sum itself. Call it only once, since it adds in place."""
        value = self.product.add_(self.bias)
        return value if self.residual is None else value.add_(self.residual)


def _activate(
    norm: Callable[..., Tensor],
    settings: tuple[Any, ...],
    x: tuple[Tensor, Tensor, Tensor | None],
    before: Tensor | None,
    keep_sum: bool,
) -> tuple[Tensor, Tensor | None]:
    """Tensors are [B, pixels, C], so that one compiled graph serves every shape of clip."""
    product, bias, residual = x
    value = product + bias.float()
    if residual is not None:
        value += residual
    activated = functional.silu(norm(value, *settings), inplace=True).to(product.dtype)
    joined = activated if before is None else torch.cat([before, activated], dim=1)
    return joined, value.to(product.dtype) if keep_sum else None


def _rms_norm(value: Tensor, gamma: Tensor) -> Tensor:
    # Wan's is x / max(‖x‖, 1e-12) · √C · gamma.
    return functional.rms_norm(value, gamma.shape, gamma.float(), eps=1e-24 / len(gamma))


def _group_norm(value: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    """From each channel's moments, which read memory in order; torch's own would change the layout on a GPU."""
    if value.is_cpu:  # There the one-pass form is slow.
        mean = value.mean(1, keepdim=True)
        variance = (value - mean).square_().mean(1, keepdim=True)
    else:
        variance, mean = torch.var_mean(value, 1, correction=0, keepdim=True)

    def over_group(each: Tensor) -> Tensor:
        grouped = each.unflatten(2, (groups, -1))
        return grouped.mean(3, keepdim=True).expand_as(grouped).flatten(2)

    centre = over_group(mean)
    scale = weight * (over_group(variance + (mean - centre).square()) + eps).rsqrt()
    return torch.addcmul(bias - centre * scale, value, scale)


class ChannelsLastEncoder(ABC):
    repeats_first_frame = False  # before a clip's start, in the place of zeros

    def __init__(self, vae: Any, compiled: bool) -> None:
        self._vae = vae
        self._encoder = vae.encoder
        self.compiler = Compiler("the VAE", _INDUCTOR_OPTIONS) if compiled else None
        self._activate: Callable[..., Any] = self.compiler(_activate) if self.compiler else _activate
        self._weights: dict[nn.Module, Tensor] = {}

    @abstractmethod
    def _features(self, pixels_bthwc: Tensor) -> Tensor:
        """What diffusers' encoder gives, channels-last."""

    @torch.no_grad()
    def __call__(self, pixels_bthwc: Tensor) -> Tensor:
        features = self._features(pixels_bthwc)
        if getattr(self._vae, "quant_conv", None) is not None:
            features = _pointwise(self._vae.quant_conv, features)
        return features.movedim(-1, 1).contiguous()

    def _enter(self, pixels: Tensor, history: History) -> Sum:
        convolution = _inner(self._encoder.conv_in)
        x = functional.pad(to_signed(pixels, convolution.weight.dtype), (0, -pixels.shape[-1] % _CHANNEL_MULTIPLE))
        return self._convolve_causally(convolution, x, history)

    def _convolve_causally(self, layer: Any, x: Tensor, history: History) -> Sum:
        convolution = _inner(layer)
        before = _before(convolution, x, history)
        return self._causal(convolution, x if before is None else torch.cat([before, x], dim=1), history)

    def _leave(self, norm: Any, x: Sum, history: History) -> Tensor:
        return self._norm_and_convolve(norm, self._encoder.conv_out, x, history, keep_sum=False)[0].total()

    def _residual_block(self, block: Any, x: Sum, history: History) -> Sum:
        inner, entering = self._norm_and_convolve(block.norm1, block.conv1, x, history, keep_sum=True)
        outer, _ = self._norm_and_convolve(block.norm2, block.conv2, inner, history, keep_sum=False)
        shortcut = entering.view(x.product.shape)
        if isinstance(projection := getattr(block, "conv_shortcut", None), nn.Conv2d | nn.Conv3d):
            shortcut = _pointwise(projection, shortcut)
        return Sum(outer.product, outer.bias, shortcut)

    def _halve(self, convolution: Any, x: Tensor) -> Sum:
        """Halve each frame's height and width."""
        if convolution not in self._weights:
            # diffusers pads the right and bottom with a copy. A row and column of zeros at the top and left of the
            # kernel give the same with the even padding that a convolution can do by itself.
            weight = functional.pad(convolution.weight, (1, 0, 1, 0))
            self._weights[convolution] = _channels_last(weight.unsqueeze(2) if x.ndim == 5 else weight)
        return self._convolve(convolution, x, stride=(1, 2, 2))

    def _norm_and_convolve(self, norm: Any, layer: Any, x: Sum, history: History, keep_sum: bool) -> tuple[Sum, Any]:
        convolution = _inner(layer)
        shape = x.product.shape
        how = self._norm_of(norm)
        terms = self._flat(x.product), x.bias.detach(), self._flat(x.residual)
        joined, entering = self._activate(*how, terms, self._flat(_before(convolution, x.product, history)), keep_sum)
        return self._causal(convolution, joined.view(shape[0], -1, *shape[2:]), history), entering

    def _norm_of(self, norm: Any) -> tuple[Any, ...]:
        """The function that does what this module does, and its settings."""
        if isinstance(norm, nn.GroupNorm):
            return _group_norm, (norm.weight.detach(), norm.bias.detach(), norm.num_groups, norm.eps)
        return _rms_norm, (norm.gamma.detach().flatten().detach(),)

    def _flat(self, x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        # Detached, or the compiler would also guard on the shape of the tensor that this is a view of.
        flat = x.reshape(len(x), math.prod(x.shape[1:-1]), -1).detach()
        if self.compiler:
            vary(flat, 0, 1)
        return flat

    def _causal(self, convolution: Any, joined: Tensor, history: History) -> Sum:
        if joined.ndim == 5:
            if self.repeats_first_frame and convolution not in history:
                joined[:, 0] = joined[:, 1] = joined[:, 2]
            history.pop(convolution, None)
            if history.is_needed:
                history[convolution] = joined[:, -2:].clone(memory_format=torch.contiguous_format)
        return self._convolve(convolution, joined)

    def _convolve(
        self, convolution: Any, x: Tensor, stride: tuple[int, ...] = (1, 1, 1), padding: tuple[int, ...] = (0, 1, 1)
    ) -> Sum:
        if convolution not in self._weights:
            weight = convolution.weight.movedim(1, -1)
            weight = functional.pad(weight, (0, x.shape[-1] - weight.shape[-1]))
            self._weights[convolution] = _channels_last(weight.movedim(-1, 1))
        x = x.movedim(-1, 1)
        weight = self._weights[convolution]
        axes = x.ndim - 2
        stride = stride[-axes:]
        padding = padding[-axes:]
        uses_onednn = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        if uses_onednn and x.shape[1] >= _CHANNELS_WORTH_PACKING:
            geometry = padding, stride, (1,) * axes, 1
            if not weight.is_mkldnn:
                weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
                self._weights[convolution] = weight
            product = torch.ops.mkldnn._convolution_pointwise(x, weight, None, *geometry, "none", [], "")
        elif uses_onednn:
            # For one clip, torch would mostly choose a fallback that unfolds the whole input first.
            product = torch.mkldnn_convolution(x, weight, None, padding, stride, (1,) * axes, 1)
        else:
            convolve = functional.conv3d if axes == 3 else functional.conv2d
            product = convolve(x, weight, None, stride, padding)
        return Sum(product.movedim(1, -1).contiguous(), convolution.bias)


def _inner(layer: Any) -> Any:
    return getattr(layer, "conv", layer)


def _channels_last(weight: Tensor) -> Tensor:
    return weight.detach().movedim(1, -1).contiguous().movedim(-1, 1)


def _before(convolution: nn.Module, x: Tensor, history: History) -> Tensor | None:
    """The two frames that precede a video's `x` for this convolution: zeros at the start of a clip."""
    if x.ndim == 4:
        return None
    return history[convolution] if convolution in history else x.new_zeros(len(x), 2, *x.shape[2:])


def _pointwise(convolution: Any, x: Tensor) -> Tensor:
    return functional.linear(x, convolution.weight.flatten(1), convolution.bias)
