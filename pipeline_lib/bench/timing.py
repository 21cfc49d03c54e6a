"""Time several ways of doing one piece of work."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_WARM_UPS = 2


@dataclass(frozen=True)
class Timing:
    work: str
    path: str
    median_ms: float
    spread_ms: float  # slowest less fastest
    speedup: float  # over the first path, stock
    error: float  # largest difference from stock's result, relative to its largest value
    first_call_s: float  # with any compiling
    peak_gib: float | None  # on a GPU


def compare(work: str, paths: dict[str, Callable[[], Tensor]], repeats: int, device: torch.device) -> list[Timing]:
    """The first path is the baseline. Paths take turns, so that a drift in the machine hits all alike."""
    first_s, errors, peaks = {}, {}, {}
    seconds: dict[str, list[float]] = {name: [] for name in paths}
    reference = None
    for name, run in paths.items():
        first_s[name], result = _timed(run, device)
        reference = result.float() if reference is None else reference
        errors[name] = float((result.float() - reference).abs().max() / reference.abs().max())
    for turn in range(_WARM_UPS + repeats):
        for name, run in paths.items():
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            elapsed, _ = _timed(run, device)
            peaks[name] = torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else None
            if turn >= _WARM_UPS:
                seconds[name].append(elapsed)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    baseline = next(iter(medians.values()))
    return [
        Timing(
            work,
            name,
            1000 * medians[name],
            1000 * (max(times) - min(times)),
            baseline / medians[name],
            errors[name],
            first_s[name],
            peaks[name],
        )
        for name, times in seconds.items()
    ]


def _timed(run: Callable[[], Tensor], device: torch.device) -> tuple[float, Tensor]:
    started = time.perf_counter()
    result = run()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started, result
