"""The Wan VAE's encoder as a functional pass over the stock module's weights.

The stock encoder spends its time moving memory. Here activations stay channels-last from end to end, the
convolutions do the spatial padding, and all that lies between two of them (bias, residual, norm, SiLU and
the join with the frames before) is one function, which compiles to one kernel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, WanResidualBlock
from torch import Tensor, nn
from torch.nn import functional

from pipeline_lib.models.compiling import Compiler, vary
from pipeline_lib.models.tensors import to_signed

_CHUNK_FRAMES = 8  # Any multiple of the frame stride gives the same result, as the encoder is causal.
_INPUT_CHANNELS = 8  # Tensor cores take a convolution only from 8 channels up.

History = dict[nn.Module, Tensor]
"""For each causal convolution, the last frames of its input in the chunk before."""


@dataclass(frozen=True)
class _Sum:
    """[B, T, H, W, C] that is still to be added up, so that the next kernel can do it in passing."""

    product: Tensor
    bias: Tensor
    residual: Tensor | None = None

    def total(self) -> Tensor:
        value = self.product.add_(self.bias)
        return value if self.residual is None else value.add_(self.residual)


def _activate(
    product: Tensor, bias: Tensor, residual: Tensor | None, gamma: Tensor, before: Tensor, keep_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """Tensors are [B, pixels, C], so that one compiled graph serves every shape of clip."""
    value = product + bias if residual is None else product + bias + residual
    # Stock is x / max(‖x‖, 1e-12) · √C · gamma.
    normed = functional.rms_norm(value, gamma.shape, gamma, eps=1e-24 / len(gamma))
    return torch.cat([before, functional.silu(normed)], dim=1), value if keep_sum else None


class TunedEncoder:
    def __init__(self, vae: Any, compiled: bool) -> None:
        self._encoder, self._quant_conv = vae.encoder, vae.quant_conv
        self.compiler = Compiler("the VAE") if compiled else None
        self._activate: Callable[..., Any] = self.compiler(_activate) if self.compiler else _activate
        convolutions = [each for each in vae.encoder.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)]
        self._weights = {each: self._prepared(each) for each in convolutions}

    def _prepared(self, convolution: nn.Conv2d | nn.Conv3d) -> Tensor:
        weight = convolution.weight.detach()
        if convolution is self._encoder.conv_in:
            weight = functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, _INPUT_CHANNELS - weight.shape[1]))
        if weight.ndim == 4:
            # Stock pads the right and bottom with a copy. A row and column of zeros at the top and left
            # of the kernel give the same with the even padding that a convolution can do by itself.
            weight = functional.pad(weight, (1, 0, 1, 0)).unsqueeze(2)
        return weight.contiguous(memory_format=torch.channels_last_3d)

    @torch.no_grad()
    def __call__(self, pixels_bthwc: Tensor) -> Tensor:
        history: History = {}
        chunks = pixels_bthwc.tensor_split(list(range(1 + _CHUNK_FRAMES, pixels_bthwc.shape[1], _CHUNK_FRAMES)), 1)
        features = torch.cat([self._chunk(chunk, history) for chunk in chunks], dim=1)
        return _pointwise(self._quant_conv, features).permute(0, 4, 1, 2, 3).contiguous()

    def _chunk(self, pixels: Tensor, history: History) -> Tensor:
        encoder, first = self._encoder, self._encoder.conv_in
        frames = functional.pad(to_signed(pixels, first.weight.dtype), (0, _INPUT_CHANNELS - 3))
        x = self._causal(first, torch.cat([_before(first, frames, history), frames], dim=1), history)
        middle = encoder.mid_block
        for layer in (*encoder.down_blocks, middle.resnets[0], middle.attentions[0], middle.resnets[1]):
            if isinstance(layer, WanResidualBlock):
                x = self._residual_block(layer, x, history)
            elif isinstance(layer, WanResample):
                x = self._downsample(layer, x.total(), history)
            else:  # Attention, at the smallest size, where the stock code is fast enough.
                attended = layer(x.total().permute(0, 4, 1, 2, 3)).permute(0, 2, 3, 4, 1)
                x = _Sum(attended.contiguous(), torch.zeros_like(x.bias))
        return self._norm_and_convolve(encoder.norm_out, encoder.conv_out, x, history, keep_sum=False)[0].total()

    def _residual_block(self, block: Any, x: _Sum, history: History) -> _Sum:
        inner, entering = self._norm_and_convolve(block.norm1, block.conv1, x, history, keep_sum=True)
        outer, _ = self._norm_and_convolve(block.norm2, block.conv2, inner, history, keep_sum=False)
        shortcut = entering.view(x.product.shape)
        if not isinstance(block.conv_shortcut, nn.Identity):
            shortcut = _pointwise(block.conv_shortcut, shortcut)
        return _Sum(outer.product, outer.bias, shortcut)

    def _norm_and_convolve(
        self, norm: Any, convolution: Any, x: _Sum, history: History, keep_sum: bool
    ) -> tuple[_Sum, Any]:
        product, before = self._flat(x.product), self._flat(_before(convolution, x.product, history))
        residual = None if x.residual is None else self._flat(x.residual)
        bias, gamma = x.bias.detach(), norm.gamma.detach().flatten().detach()
        joined, entering = self._activate(product, bias, residual, gamma, before, keep_sum)
        return self._causal(convolution, joined.view(len(joined), -1, *x.product.shape[2:]), history), entering

    def _flat(self, x_bthwc: Tensor) -> Tensor:
        # Detached, or the compiler would also guard on the shape of the tensor that this is a view of.
        flat = x_bthwc.reshape(len(x_bthwc), math.prod(x_bthwc.shape[1:4]), -1).detach()
        if self.compiler:
            vary(flat, 0, 1)
        return flat

    def _causal(self, convolution: Any, joined: Tensor, history: History) -> _Sum:
        history[convolution] = joined[:, -2:].clone(memory_format=torch.contiguous_format)
        return self._convolve(convolution, joined, stride=(1, 1, 1), padding=(0, 1, 1))

    def _downsample(self, layer: Any, x: Tensor, history: History) -> _Sum:
        smaller = self._convolve(layer.resample[1], x, stride=(1, 2, 2), padding=(0, 1, 1))
        if layer.mode != "downsample3d":
            return smaller
        x, last = smaller.total(), history.get(layer.time_conv)
        history[layer.time_conv] = x[:, -1:].clone()
        if last is not None:
            return self._convolve(layer.time_conv, torch.cat([last, x], 1), stride=(2, 1, 1), padding=(0, 0, 0))
        parts = [x[:, :1]]  # A clip's first frame passes as it is.
        if x.shape[1] > 1:
            parts.append(self._convolve(layer.time_conv, x, stride=(2, 1, 1), padding=(0, 0, 0)).total())
        return _Sum(torch.cat(parts, 1), torch.zeros_like(smaller.bias))

    def _convolve(self, convolution: Any, x: Tensor, stride: tuple[int, ...], padding: tuple[int, ...]) -> _Sum:
        x, weight = x.permute(0, 4, 1, 2, 3), self._weights[convolution]
        if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # For one clip, torch would mostly choose a fallback that unfolds the whole input first.
            product = torch.mkldnn_convolution(x, weight, None, padding, stride, (1, 1, 1), 1)
        else:
            product = functional.conv3d(x, weight, None, stride, padding)
        return _Sum(product.permute(0, 2, 3, 4, 1).contiguous(), convolution.bias)


def _before(convolution: nn.Module, x: Tensor, history: History) -> Tensor:
    """The two frames that precede `x` for this convolution: zeros at the start of a clip."""
    return history[convolution] if convolution in history else x.new_zeros(len(x), 2, *x.shape[2:])


def _pointwise(convolution: Any, x: Tensor) -> Tensor:
    return functional.linear(x, convolution.weight.flatten(1), convolution.bias)
