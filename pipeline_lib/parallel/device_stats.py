"""A process's peak memory, and its device's peak FLOP/s, from which MFU is computed."""

import sys
import time
from collections.abc import Callable
from itertools import accumulate

import psutil
import torch
from torch import Tensor
from torch.nn import functional

# Dense bf16 matmuls with fp32 accumulation, as their makers state them. The first name that fits counts.
_TFLOPS = {
    "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "A100": 312,
    "L40S": 362, "RTX 4090": 165, "RTX 3090": 71,
}  # fmt: skip
_SMALLEST_SIDE = 128
_LARGEST_SIDE = 8192
_LARGE_MATMUL_S = 0.003
_CHANNELS = 128


def flop_limit(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """FLOPs a second: the best of large matmuls and, on a CPU, of a convolution, which another library computes.

    Each is repeated for about that many seconds. A CPU's clock and threads take a while to reach their best.
    """
    side = _SMALLEST_SIDE
    while side < _LARGEST_SIDE and _least_seconds(_matmul(side, device, dtype), 0) < _LARGE_MATMUL_S:
        side *= 2
    rates = [2 * side**3 / _least_seconds(_matmul(side, device, dtype), seconds)]
    if device.type == "cpu" and dtype == torch.float32:
        image = _varied((1, _CHANNELS, side // 8, side // 8), device, dtype).to(memory_format=torch.channels_last)
        kernel = _varied((_CHANNELS, _CHANNELS, 3, 3), device, dtype).to(memory_format=torch.channels_last)
        flops = 2 * kernel.numel() * image[0, 0].numel()
        rates.append(flops / _least_seconds(lambda: functional.conv2d(image, kernel, padding=1), seconds))
    return max(rates)


def _matmul(side: int, device: torch.device, dtype: torch.dtype) -> Callable[[], Tensor]:
    matrix = _varied((side, side), device, dtype)
    return lambda: matrix @ matrix


def _varied(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Random values, since a GPU multiplies equal numbers with less power, and so faster, than real ones."""
    return torch.randn(shape, device=device, dtype=dtype, generator=torch.Generator(device).manual_seed(0))


def _least_seconds(compute: Callable[[], Tensor], total_s: float) -> float:
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < total_s:
        started = time.perf_counter()
        torch.get_device_module(compute().device).synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def stated_peak(device: torch.device, dtype: torch.dtype) -> float | None:
    """FLOPs a second, of a GPU that is known. MFU is a share of this, and otherwise of the measured limit."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype != torch.float32 else ""
    stated = [tflops for known, tflops in _TFLOPS.items() if known in name and "Laptop" not in name]
    return 1e12 * stated[0] if stated else None


def peak_bytes(device: torch.device) -> int:
    """The peak memory so far: of a GPU's tensors, or on a CPU of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # `getrusage` would count the parent's.
        with open("/proc/self/status") as status:  # noqa: PTH123
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    info = psutil.Process().memory_info()
    return int(getattr(info, "peak_wset", info.rss))


def rise_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that the device's tensors take during a call, above what they took before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0))
