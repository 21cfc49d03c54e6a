"""`model.scratch.init: local`: first weights with which Wan's transformer learns sooner.

Only the values differ from PyTorch's, so the model stays one that diffusers runs. docs/learning.md has the gain.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

_EMBEDDING_BIAS = 2.0
_SMOOTH_FREQUENCY = 10.0  # radians from no noise to pure noise
_NEIGHBOURS = ((0, 0, 1), (0, 0, -1), (0, 1, 0), (0, -1, 0), (1, 0, 0), (-1, 0, 0), (0, 0, 0), (0, 0, 0))  # t, y, x
_LOCAL_ANGLE = 0.05  # radians a token; slower rotary frequencies do not tell neighbours apart
_ATTENTION_GAIN = 1.5
_GATES = [2, 5]  # the rows of a block's modulation table that scale its self-attention and its feed-forward layer


@torch.no_grad()
def initialise_locally(transformer: Any) -> None:
    """Random numbers come from torch's global generator."""
    _keep_the_input(transformer.patch_embedding)
    _smooth_in_time(transformer.condition_embedder)
    for block in transformer.blocks:
        _begin_as_identity(block)
        _attend_to_neighbours(block.attn1, transformer.rope)


def _keep_the_input(embedding: Any) -> None:
    """The target holds the input's own noise, so the output must be able to repeat any input, with its size.

    An orthogonal matrix loses no direction. Beside a large constant bias, a LayerNorm is nearly linear.
    """
    width, inputs = embedding.weight.flatten(1).shape
    nn.init.orthogonal_(embedding.weight, gain=math.sqrt(max(1, width / inputs)))
    nn.init.normal_(embedding.bias, std=_EMBEDDING_BIAS)


def _smooth_in_time(embedder: Any) -> None:
    """Most of a timestep's sinusoids turn hundreds of times between no noise and pure noise. Those start faint."""
    weight = embedder.time_embedder.linear_1.weight
    count = weight.shape[1] // 2
    frequencies = 1000 * 10_000 ** (-torch.arange(count) / count)
    weight.mul_(2 * (_SMOOTH_FREQUENCY / frequencies).clamp(max=1).square().repeat(2))
    nn.init.zeros_(embedder.time_proj.weight)
    nn.init.zeros_(embedder.time_proj.bias)


def _begin_as_identity(block: Any) -> None:
    """The zeros are in the output layers, and the gates are open, so that those layers learn from the first step."""
    for layer in (block.attn1.to_out[0], block.attn2.to_out[0], block.ffn.net[2]):
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    block.scale_shift_table.zero_()
    block.scale_shift_table[0, _GATES] = 1


def _attend_to_neighbours(attention: Any, rope: Any) -> None:
    """Each head starts by looking at one neighbouring token, as a convolution's tap does.

    Under rotary positions, a query's bias that is the key's bias turned by an offset scores highest at that offset.
    """
    angles = torch.atan2(rope.freqs_sin[1], rope.freqs_cos[1])[::2].float()  # of each pair of features, for one token
    pairs_by_axis = torch.tensor([rope.t_dim, rope.h_dim, rope.w_dim]) // 2
    offsets = torch.tensor([_NEIGHBOURS[head % len(_NEIGHBOURS)] for head in range(attention.heads)])
    turns = offsets.repeat_interleave(pairs_by_axis, dim=1) * angles  # [heads, pairs]
    is_local = angles > _LOCAL_ANGLE
    lengths = is_local * math.sqrt(2 * len(angles) / is_local.sum())  # for a mean square of 1
    phases = 2 * math.pi * torch.rand(turns.shape)

    def bias(phases: Tensor) -> Tensor:
        return torch.stack([lengths * phases.cos(), lengths * phases.sin()], dim=-1).flatten()

    attention.to_q.bias.copy_(bias(phases + turns))
    attention.to_k.bias.copy_(bias(phases))
    attention.norm_q.weight.fill_(_ATTENTION_GAIN)
    attention.norm_k.weight.fill_(_ATTENTION_GAIN)
