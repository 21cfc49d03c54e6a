"""Frozen linear layers whose weights are held in 8 bits (E4M3), with a scale for each row."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def to_fp8(weight: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The bits, as int8, and fp32 [rows, 1]. What is in this form already, times its `scale`, loses nothing more."""
    scale = weight.new_ones(1, dtype=torch.float32) if scale is None else scale.float()
    if weight.dtype == torch.float8_e4m3fn:
        return weight.view(torch.int8).clone(), scale.view(-1, 1).expand(len(weight), 1).clone()
    weight = weight.float() * scale.view(-1, 1)
    largest = weight.abs().amax(1, keepdim=True).clamp(min=1e-30)
    scale = largest / largest.frexp().mantissa / 256  # a power of two, so that every device rounds alike
    return (weight / scale).to(torch.float8_e4m3fn).view(torch.int8), scale


def from_fp8(bits: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantise by moving the bits into an fp16's, since Triton has no fp8 on GPUs before Ada."""
    half = ((bits.to(torch.int16) << 7) & ~0x4000).view(torch.float16)
    return (half * (256 * scale)).to(dtype)


class Fp8Linear(nn.Linear):
    scale: Tensor

    def __init__(self, like: nn.Linear, dtype: torch.dtype) -> None:
        """An empty layer of the size of `like`, on the meta device."""
        super().__init__(like.in_features, like.out_features, like.bias is not None, "meta")
        self.weight = nn.Parameter(torch.empty_like(self.weight, dtype=torch.int8), requires_grad=False)
        self.register_buffer("scale", torch.empty(like.out_features, 1, device="meta"), persistent=False)
        self._dtype = dtype

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, from_fp8(self.weight, self.scale, self._dtype), self.bias)
