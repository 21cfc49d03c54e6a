"""Encoding one clip, or a batch of images."""

from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from pipeline_lib.bench.cases import Shape, VaeCase
from pipeline_lib.bench.timing import Setting, Timing, Way, compare, held_bytes
from pipeline_lib.models.precision import allow_tf32


def bench_vae(case: VaeCase, setting: Setting, compiled: bool = True) -> Iterator[Timing]:
    allow_tf32(False)
    device = setting.device
    [shape] = case.shapes
    model = case.model(device, setting.dtype)
    pixels = dummy_pixels(shape, device)
    exact, flops = exact_moments(case, pixels)

    def encoding(encode: Callable[[Tensor], Tensor], searches_kernels: bool) -> Callable[[], Tensor]:
        def run() -> Tensor:
            torch.backends.cudnn.benchmark = searches_kernels  # as `extract` sets it for each path
            moments = encode(pixels)
            torch.backends.cudnn.benchmark = False
            return moments

        return run

    modes: list[bool | Literal["auto"]] = [False, "auto"]  # values of runtime.tuned
    if compiled:
        modes.append(True)
    ways = []
    for mode in modes:
        vae = case.vae_class(model)
        name = vae.optimize(mode, flops=0)
        compiler = vae.fast_encoder.compiler if vae.fast_encoder else None
        ways.append(Way(name, encoding(vae.encode, mode is True), held_bytes(model), compiler))
    if device.type == "cuda":  # cuDNN keeps the kernels that it first chose, so both fast paths get the searched ones.
        ways[-1].run()
    rounded = setting.dtype != torch.float32
    yield from compare(case.work("VAE", shape), ways, setting, flops, exact if rounded else None)


def dummy_pixels(shape: Shape, device: torch.device) -> Tensor:
    return torch.randint(256, (1, *shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)


def exact_moments(case: VaeCase, pixels: Tensor) -> tuple[Tensor, float]:
    """The moments from diffusers' encoder in fp32, and the FLOPs that it took."""
    vae = case.vae_class(case.model(pixels.device, torch.float32))
    with FlopCounterMode(display=False) as counter:
        return vae.encode(pixels), counter.get_total_flops()
