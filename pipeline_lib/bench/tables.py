"""The benchmark's figures as text, a row at a time, since each takes a while."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pipeline_lib.console import say


@dataclass(frozen=True)
class Table:
    key: str  # in the JSON
    layout: str
    headings: Sequence[str]
    cells: Callable[[Any], Sequence[str]]

    def show(self, rows: Iterable[Any], figures: dict[str, Any]) -> None:
        """Print the rows under those that `figures` has already, and add them to it."""
        if self.key not in figures:
            say("\n" + self.layout.format(*self.headings))
        shown = figures.setdefault(self.key, [])
        for row in rows:
            shown.append(asdict(row))
            say(self.layout.format(*self.cells(row)))


def _timing(row: Any) -> list[str]:
    times = f"{row.median_ms:.1f}", f"{row.spread_ms:.1f}", f"{row.speedup:.2f}×", f"{row.first_call_s:.1f} s"
    errors = ("-" if error is None else f"{error:.1e}" for error in (row.error, row.error_fp32))
    return [
        row.work,
        row.path,
        *times,
        f"{1024 * row.peak_gib:,.0f}",
        *errors,
        f"{row.limit_share:.0%}",
        f"{row.mfu:.0%}",
    ]


def _comparison(row: Any) -> list[str]:
    ratio = row.seconds / row.baseline_seconds
    if ratio > 2:
        verdict = f"{ratio:.1f}× as long"
    elif ratio > 0.8:
        verdict = f"{1 / ratio:.0%} of its rate"
    else:
        verdict = f"{1 / ratio:.1f}× as fast"
    return [row.work, f"{row.seconds:.2f}", row.baseline, f"{row.baseline_seconds:.2f}", verdict]


def _learned(row: Any) -> list[str]:
    ratios = (row.steps_ratio, row.flops_ratio, row.seconds_ratio, row.adamw_steps_ratio)
    costs = ["not reached", "-", "-"]
    if None not in row.steps:
        steps = f"{statistics.mean(row.steps):,.0f} ({min(row.steps):,.0f} to {max(row.steps):,.0f})"
        costs = [steps, f"{statistics.mean(row.flops) / 1e12:.2f}", f"{statistics.mean(row.seconds):.1f}"]
    return [row.task, f"{row.target:.4f}", *costs, *(f"{each:.2f}×" if each else "-" for each in ratios), row.recipe]


LEARNING = Table(
    "learning",
    "{:<8} {:>7} {:>23} {:>7} {:>8} {:>12} {:>12} {:>14} {:>17}  {}",
    (
        *("task", "to loss", "steps (range of seeds)", "TFLOPs", "seconds"),
        *("fewer steps", "fewer FLOPs", "fewer seconds", "steps, over AdamW", "recipe"),
    ),
    _learned,
)
TIMINGS = Table(
    "timings",
    "{:<27} {:<22} {:>9} {:>9} {:>8} {:>10} {:>8} {:>8} {:>8} {:>8} {:>4}",
    (
        "work",
        "path",
        "median ms",
        "spread ms",
        "speed-up",
        "first call",
        "peak MiB",
        "error",
        "to fp32",
        "of limit",
        "MFU",
    ),
    _timing,
)
COMPARISONS = Table(
    "data", "{:<42} {:>8}  {:<31} {:>8} {:>17}", ("work", "seconds", "baseline", "seconds", "ours"), _comparison
)
WAITING = Table(
    "waiting",
    "{:>15} {:>19} {:>19} {:>16}",
    ("simulated ranks", "micro-batches each", "waiting, scheduled", "assigned at random"),
    lambda row: [row.ranks, row.batches_each, f"{row.scheduled:.2%}", f"{row.at_random:.1%}"],
)
LOADING = Table(
    "loader",
    "{:>13} {:>8} {:>23}",
    ("loader's rank", "batches", "mean seconds per batch"),
    lambda row: [row.rank, row.batches, f"{row.seconds_per_batch:.4f}" if row.batches else "-"],
)
COSTS = Table(
    "scale",
    "{:<28} {:>16} {:>8} {:>9} {:>14} {:>17}",
    ("work", "size", "seconds", "peak MiB", "times as long", "added bytes a row"),
    lambda row: [
        *(row.work, row.size, f"{row.seconds:.1f}", f"{row.peak_mib:,.0f}"),
        *((f"{row.times_as_long:.1f}", f"{row.bytes_a_row:,.0f}") if row.times_as_long else "--"),
    ],
)
CHECKS = Table(
    "checks",
    "{:<60} {:<6} {}",
    ("check", "result", "found"),
    lambda row: [row.name, "FAULT" if row.fault else "ok", row.found],
)
STAGES = Table(
    "stages",
    "{:<10} {:<8} {:>8} {:>9} {:>13}",
    ("preset", "stage", "seconds", "peak GiB", "reserved GiB"),
    lambda row: [row.preset, row.stage, f"{row.seconds:.0f}", f"{row.peak_gib:.1f}", f"{row.reserved_gib:.1f}"],
)
