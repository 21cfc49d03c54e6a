"""Encoding one clip, or a batch of images."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from pipeline_lib.bench.cases import Shape, VaeCase
from pipeline_lib.bench.timing import Setting, Timing, Way, compare, held_bytes
from pipeline_lib.models.precision import allow_tf32


def bench_vae(case: VaeCase, setting: Setting, compiled: bool = True) -> Iterator[Timing]:
    allow_tf32(False)
    device, [shape] = setting.device, case.shapes
    vae, pixels = case.model(device, setting.dtype), dummy_pixels(shape, device)
    exact, flops = exact_moments(case, pixels)

    def encoding(encode: Callable[[Tensor], Tensor], searches_kernels: bool) -> Callable[[], Tensor]:
        def run() -> Tensor:
            torch.backends.cudnn.benchmark = searches_kernels  # as `extract` sets it for each path
            moments, torch.backends.cudnn.benchmark = encode(pixels), False
            return moments

        return run

    ways = []
    for tuned in (False, "auto", True)[: 2 + compiled]:
        name = (codec := case.vae_class(vae)).optimize("auto" if tuned == "auto" else bool(tuned), flops=0)
        compiler = codec.fast_encoder.compiler if codec.fast_encoder else None
        ways.append(Way(name, encoding(codec.encode, tuned is True), held_bytes(vae), compiler))
    if device.type == "cuda":  # cuDNN keeps the kernels that it first chose, so both tuned paths get the searched ones.
        ways[-1].run()
    rounded = setting.dtype != torch.float32
    yield from compare(case.work("VAE", shape), ways, setting, flops, exact if rounded else None)


def dummy_pixels(shape: Shape, device: torch.device) -> Tensor:
    return torch.randint(256, (1, *shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)


def exact_moments(case: VaeCase, pixels: Tensor) -> tuple[Tensor, float]:
    """By stock diffusers in fp32, and the FLOPs that it took."""
    codec = case.vae_class(case.model(pixels.device, torch.float32))
    with FlopCounterMode(display=False) as counter:
        return codec.encode(pixels), counter.get_total_flops()
