"""Time several ways of doing one piece of work."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipeline_lib.bench.cases import Size
from pipeline_lib.models.optimizations.compile import Compiler
from pipeline_lib.parallel.device_stats import flop_limit, rise_bytes, stated_peak

_LIMIT_SECONDS = 1.0


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    repeats: int
    size: Size = Size.TINY


@dataclass(frozen=True)
class Way:
    name: str
    run: Callable[[], Tensor]
    held_bytes: float  # of the device, between calls
    compiler: Compiler | None = None


@dataclass(frozen=True)
class Timing:
    work: str
    path: str
    median_ms: float
    spread_ms: float  # slowest less fastest
    speedup: float  # over the first path, stock
    error: float | None  # largest difference from stock's result, relative to its largest value; None if not finite
    error_fp32: float | None  # root mean square difference from stock's in fp32, relative to its own; not in fp32
    first_call_s: float  # with any compiling
    peak_gib: float  # of the tensors, with the weights
    limit_share: float  # of the FLOPs a second that large matmuls or convolutions reach here
    mfu: float  # of the stated peak, for a GPU that is known


@dataclass(frozen=True)
class Comparison:
    work: str
    seconds: float
    baseline: str
    baseline_seconds: float


def compare(
    work: str, ways: Sequence[Way], setting: Setting, flops: float, exact: Tensor | None = None
) -> list[Timing]:
    """The first way is the baseline, and `exact` its result in fp32."""
    device = setting.device
    limit = flop_limit(device, setting.dtype, 0 if setting.size is Size.TINY else _LIMIT_SECONDS)
    peak = stated_peak(device, setting.dtype)
    warm_ups = 2 if device.type == "cuda" else 0  # after the first call, for a GPU's clock and its allocator
    firsts = [_timed(way.run) for way in ways]
    results = [result.float() for _, result in firsts]
    seconds = [times[warm_ups:] for times in in_turns(warm_ups + setting.repeats, *(way.run for way in ways))[0]]
    medians = [statistics.median(times) for times in seconds]
    return [
        Timing(
            work,
            "compile failed" if way.compiler and way.compiler.failed else way.name,
            1000 * median,
            1000 * (max(times) - min(times)),
            medians[0] / median,
            largest_error(result, results[0]),
            None if exact is None else _if_finite((result - exact).norm() / exact.norm()),
            first_s,
            _peak_bytes(way, device) / 2**30,
            flops / median / limit,
            flops / median / (peak or limit),
        )
        for way, times, median, result, (first_s, _) in zip(ways, seconds, medians, results, firsts, strict=True)
    ]


def largest_error(found: Tensor, expected: Tensor) -> float | None:
    """The largest difference, relative to the largest expected value."""
    return _if_finite((found - expected).abs().max() / expected.abs().max())


def _if_finite(error: Tensor) -> float | None:
    """The error as a float, or None if it is not finite, since JSON has no NaN."""
    return float(error) if error.isfinite() else None


def in_turns(repeats: int, *paths: Callable[[], Any]) -> tuple[list[list[float]], list[Any]]:
    """Each path's seconds, and its last result. They take turns, so that a drift in the machine hits all alike."""
    seconds: list[list[float]] = [[] for _ in paths]
    results: list[Any] = [None] * len(paths)
    for _ in range(repeats):
        for number, path in enumerate(paths):
            elapsed, results[number] = _timed(path)
            seconds[number].append(elapsed)
    return seconds, results


def medians_in_turns(repeats: int, *paths: Callable[[], Any]) -> tuple[list[float], list[Any]]:
    seconds, results = in_turns(repeats, *paths)
    return [statistics.median(times) for times in seconds], results


def held_bytes(module: nn.Module) -> int:
    return sum(each.untyped_storage().nbytes() for each in (*module.parameters(), *module.buffers()))


def _peak_bytes(way: Way, device: torch.device) -> float:
    if device.type == "cpu":  # Its profiler sees a tensor go only if it saw it come.
        rise_bytes(way.run, device)
    return way.held_bytes + rise_bytes(way.run, device)


def _timed(run: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result
