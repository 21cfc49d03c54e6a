"""Train a small model of your own with Reelmill's sampler, masks and plugins. Every plugin gives the same weights.

torchrun --nproc-per-node 2 examples/own_training_script.py --plugin fsdp2
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from pipeline_lib.conditioning import MaskGenerator, mask_latents, mask_timesteps, masked_loss
from pipeline_lib.parallel import Ulysses, parallelize
from pipeline_lib.sampling import BucketBatchSampler
from pipeline_lib.training import LatentDataset

BATCHES_PER_STEP = 2  # One process accumulates both, and two take one each.


class Model(nn.Module):
    def __init__(self, channels: int, ulysses: Ulysses, width: int = 32) -> None:
        super().__init__()
        self.ulysses = ulysses
        self.embed = nn.Linear(channels + 1, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(2))
        self.head = nn.Linear(width, channels)

    def forward(self, latents: Tensor, sigmas: Tensor) -> Tensor:
        sigmas = sigmas[:, None, :, None, None].expand_as(latents[:, :1])
        x = torch.cat([latents, sigmas], dim=1).flatten(2).transpose(1, 2)  # [B, tokens, C + 1]
        tokens = x.shape[1]
        x = self.embed(self.ulysses.split(x))
        for block in self.blocks:
            query, key, value = block(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)  # each [B, heads, n, dim]
            x = x + self.ulysses.attention(query, key, value, tokens).transpose(1, 2).flatten(2)
        return self.ulysses.gather(self.head(x), tokens).transpose(1, 2).reshape(latents.shape)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plugin", default="single", help="ddp, fsdp2, zero1 or zero2; add -seq for Ulysses on 2 ranks")
parser.add_argument("--project", help="train on this project's cached latents, in the place of random ones")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--output", type=Path, help="save a checkpoint and the weights here, and resume from here")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
if "RANK" in os.environ:
    torch.distributed.init_process_group(device_id=device if device.type == "cuda" else None)
torch.manual_seed(0)
random_clips = [{"latents": torch.randn(4, 3 + 2 * (n % 2), 3, 5) + n % 3} for n in range(14)]
dataset: Any = LatentDataset(args.project) if args.project else random_clips
buckets = dataset.buckets if args.project else [tuple(item["latents"].shape[1:]) for item in dataset]

ulysses = Ulysses(2 if args.plugin.endswith("-seq") else 1)
model = Model(len(dataset[0]["latents"]), ulysses).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
plugin = args.plugin.removesuffix("-seq")
parallel = parallelize(model, optimizer, plugin, max_grad_norm=1.0, ema_decay=0.99, ulysses=ulysses, device=device)
slots = range(parallel.dp_rank, BATCHES_PER_STEP, parallel.dp_size)
samplers = [BucketBatchSampler(buckets, 2, num_replicas=BATCHES_PER_STEP, rank=slot) for slot in slots]
masks = MaskGenerator({"image_head": 0.3, "v2v_head": 0.3})

step = 0
if args.output and (args.output / "checkpoint").exists():
    state = parallel.load(args.output / "checkpoint")
    step = state["step"]
    for sampler in samplers:
        sampler.load_state_dict(state["sampler"])

while step < args.steps:
    for batches in zip(*samplers, strict=True):
        for slot, batch in zip(slots, batches, strict=True):
            clean = default_collate([dataset[index] for index in batch])["latents"].to(device)
            generator = torch.Generator().manual_seed(step * BATCHES_PER_STEP + slot)
            noise = torch.randn(clean.shape, generator=generator).to(device)
            sigma = torch.rand(len(clean), generator=generator).to(device)
            mask = masks.batch(len(clean), clean.shape[2], generator).to(device)
            noisy = mask_latents(clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), clean, mask)
            errors = (model(noisy, mask_timesteps(sigma, mask)) - (noise - clean)).square()
            parallel.backward(masked_loss(errors, mask).mean() / len(slots), sync=slot == slots[-1])
        result = parallel.step()
        step += 1
        if os.environ.get("RANK", "0") == "0":
            print(f"step {step}: loss {result.loss:.6f}, gradient norm {result.grad_norm:.6f}")
        if step == args.steps:
            break

if args.output:
    parallel.save(args.output / "checkpoint", {"step": step, "sampler": samplers[0].state_dict()})
    weights = {"raw": parallel.state_dict(), "ema": parallel.state_dict(ema=True)}
    if os.environ.get("RANK", "0") == "0":
        torch.save(weights, args.output / "weights.pt")
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
