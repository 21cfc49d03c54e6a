"""The transformer, and the family that gives it to Reelmill."""

import math
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from pipeline_lib.conditioning import mask_timesteps
from pipeline_lib.models import ModelInputs, ModelSpec, ScratchFamily
from pipeline_lib.parallel import Ulysses


class TinyDiTFamily(ScratchFamily):
    def transformer(self) -> nn.Module:
        return TinyDiT(self.spec, self.settings.scratch.heads)

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> "PooledTextEncoder":
        return PooledTextEncoder(super().text_encoder(device, dtype))

    def scheduler(self, steps: int, latent_shape: tuple[int, ...], device: torch.device) -> Any:
        """Larger videos spend more of their steps under heavy noise."""
        scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        scheduler.set_timesteps(steps, device=device, mu=math.log(math.prod(latent_shape[1:])) / 3)
        scheduler.set_begin_index(0)
        return scheduler


class PooledTextEncoder:
    """Gives the mean of a caption's tokens too."""

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder

    def encode(self, caption: str) -> dict[str, Tensor]:
        tokens = self._encoder.encode(caption)["prompt_embeds"]
        return {"prompt_embeds": tokens, "pooled": tokens.sum(0, keepdim=True) / max(1, len(tokens))}

    def truncates(self, caption: str) -> bool:
        return self._encoder.truncates(caption)


class TinyDiT(nn.Module):
    def __init__(self, spec: ModelSpec, heads: int) -> None:
        super().__init__()
        self.patch = spec.patch
        self.width = spec.width
        self.ulysses = Ulysses(1)
        patch_values = len(spec.latents_mean) * spec.patch**2
        self.embed = nn.Linear(patch_values, spec.width)
        self.place = nn.Sequential(nn.Linear(4 * 16, spec.width), nn.SiLU(), nn.Linear(spec.width, spec.width))
        self.text = nn.Linear(spec.text_dim, spec.width)
        self.blocks = nn.ModuleList(Block(spec.width, spec.ffn_dim, heads) for _ in range(spec.layers))
        self.head = nn.Linear(spec.width, patch_values)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def enable_sequence_parallel(self, ulysses: Ulysses) -> None:
        """Reelmill calls it if `runtime.sp_size` is above 1."""
        self.ulysses = ulysses

    def forward(self, inputs: ModelInputs) -> dict[str, Tensor]:
        x = rearrange(inputs.latents, "b c t (h y) (w x) -> b t h w (c y x)", y=self.patch, x=self.patch)
        grid = x.shape[1:4]
        x = (self.embed(x) + self.place(self._time_and_position(inputs, grid))).flatten(1, 3)  # [B, tokens, width]
        tokens = x.shape[1]

        # The pooled token is always there, so even the empty caption has something to attend to.
        text = [inputs.text["pooled"], inputs.text["prompt_embeds"]]
        context = self.text(torch.cat([each.values for each in text], dim=1))
        context_mask = torch.cat([each.mask for each in text], dim=1)[:, None, None]

        x = self.ulysses.split(x)
        for block in self.blocks:
            x = block(x, context, context_mask, self.ulysses, tokens)
        x = self.ulysses.gather(self.head(functional.layer_norm(x, [self.width])), tokens)
        video = rearrange(x.unflatten(1, grid), "b t h w (c y x) -> b c t (h y) (w x)", y=self.patch, x=self.patch)
        return {"video": video}

    def _time_and_position(self, inputs: ModelInputs, grid: torch.Size) -> Tensor:
        """[B, T, H, W, 64]: sines and cosines of each token's timestep, frame, row and column."""
        timesteps = inputs.timestep[:, None]
        if inputs.frame_mask is not None:
            timesteps = mask_timesteps(inputs.timestep, inputs.frame_mask)
        device = timesteps.device
        positions = torch.meshgrid(*(torch.arange(size, device=device).float() for size in grid), indexing="ij")
        values = torch.stack(torch.broadcast_tensors(timesteps[:, :, None, None] / 100, *positions), dim=-1)
        angles = (values[..., None] * torch.logspace(0, -2, 8, device=device)).flatten(-2)
        return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Block(nn.Module):
    """Reelmill finds the blocks in the `nn.ModuleList`, and checkpoints, compiles and shards each."""

    def __init__(self, width: int, ffn_dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.cross_q = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.cross_kv = nn.Linear(width, 2 * width)
        self.cross_out = nn.Linear(width, width)
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ffn_dim), nn.GELU(), nn.Linear(ffn_dim, width))

    def forward(self, x: Tensor, context: Tensor, context_mask: Tensor, ulysses: Ulysses, tokens: int) -> Tensor:
        query, key, value = map(self._heads, self.qkv(x).chunk(3, dim=2))
        x = x + self.out(ulysses.attention(query, key, value, tokens).transpose(1, 2).flatten(2))
        key, value = map(self._heads, self.cross_kv(context).chunk(2, dim=2))
        attended = functional.scaled_dot_product_attention(self._heads(self.cross_q(x)), key, value, context_mask)
        x = x + self.cross_out(attended.transpose(1, 2).flatten(2))
        return x + self.ffn(x)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)
