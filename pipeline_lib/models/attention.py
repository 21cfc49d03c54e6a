"""Attention and RoPE for sequence parallelism. It calls torch's SDPA, so no back end of diffusers can bypass it."""

import torch
from torch import Tensor
from torch.nn import functional


def attend(query_bnhd: Tensor, key_bnhd: Tensor, value_bnhd: Tensor) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query_bnhd, key_bnhd, value_bnhd))
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)


def rotate(features_bnhd: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary embeddings (RoPE) to each pair of neighbouring features. The tables hold each angle twice."""
    first, second = features_bnhd.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-second, first], dim=-1).flatten(-2)
    return (features_bnhd * cos + turned * sin).type_as(features_bnhd)
