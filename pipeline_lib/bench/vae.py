"""Encoding one clip with the Wan VAE."""

from collections.abc import Callable
from dataclasses import replace

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from pipeline_lib.bench.cases import Cases
from pipeline_lib.bench.timing import Timing, compare
from pipeline_lib.models.precision import encoding_dtype
from pipeline_lib.models.wan.codec import WanCodec
from pipeline_lib.models.wan.tuned_encoder import TunedEncoder


def bench_vae(cases: Cases, repeats: int, device: torch.device) -> list[Timing]:
    torch.manual_seed(0)
    vae = AutoencoderKLWan(**cases.vae).requires_grad_(False).to(device, encoding_dtype("auto", device))
    pixels = torch.randint(256, (1, *cases.clip, 3), dtype=torch.uint8, device=device)
    compiled = TunedEncoder(vae, compiled=True)

    def path(encode: Callable[[Tensor], Tensor], search_kernels: bool) -> Callable[[], Tensor]:
        def run() -> Tensor:
            torch.backends.cudnn.benchmark = search_kernels  # as `extract` sets it for each path
            return encode(pixels)

        return run

    paths = {
        "stock": path(WanCodec(vae).encode, False),
        "tuned": path(TunedEncoder(vae, compiled=False), False),
        "tuned, compiled": path(compiled, True),
    }
    frames, height, width = cases.clip
    timings = compare(f"VAE encode, {frames}×{height}×{width}", paths, repeats, device)
    if compiled.compiler and compiled.compiler.failed:
        timings[-1] = replace(timings[-1], path="tuned, compile failed")
    return timings
