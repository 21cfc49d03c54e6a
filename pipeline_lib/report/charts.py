"""The report's charts, as PNGs."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from pipeline_lib.config.phases import Phase
from pipeline_lib.report.results import Results
from pipeline_lib.utils.charts import BLUE, GREY, new_chart

_MAX_POINTS = 2000
_MAX_BUCKETS = 10
_NOISE = "noise level (0 is clean, 1 is pure noise)"


def loss_charts(results: Results, phases: Sequence[Phase]) -> Iterator[Axes]:
    base = results.evaluation["base_loss"]
    by_step = results.validation_losses
    if base is not None and by_step:
        axes = new_chart("Validation loss", "step")
        axes.plot(list(by_step), list(by_step.values()), "o-", color=BLUE, label="in training")
        for number, earlier in enumerate(results.progress.get("earlier_losses", [])):
            label = None if number else "on an earlier set"
            axes.plot(list(map(int, earlier)), list(earlier.values()), "o:", color=GREY, label=label)
        _mark_steps(axes, results, phases)
        axes.locator_params(axis="x", integer=True)
        # A base loss far above the others would flatten the curve.
        if results.losses_are_comparable and base < 2 * max(by_step.values()):
            axes.axhline(base, color=GREY, linestyle="--", label="base")
        yield _with_legend(axes)
    if results.validation_parts.size:
        axes = new_chart(f"Validation loss of {' and '.join(results.validation_parts)}", "step")
        for name, losses in results.validation_parts.items():
            axes.plot(losses.index, losses, "o-", label=name)
        _mark_steps(axes, results, phases)
        axes.locator_params(axis="x", integer=True)
        yield _with_legend(axes)
    if scored := results.scores_by_step:
        axes = new_chart("Likeness to the validation clips", "step")
        axes.plot([each["step"] for each in scored], [each["likeness"] for each in scored], "o-", color=BLUE)
        _mark_steps(axes, results, phases)
        axes.locator_params(axis="x", integer=True)
        yield axes
    log = results.log
    span = max(1, len(log) // 40)
    every = 1 + len(log) // _MAX_POINTS
    axes = new_chart("Training loss", "step")
    axes.plot(log["step"][::every], log["loss"][::every], color=GREY, linewidth=0.6, label="each step")
    smooth = log["loss"].rolling(span, min_periods=1, center=True).mean()
    axes.plot(log["step"][::every], smooth[::every], color=BLUE, label=f"mean of {span}")
    _mark_steps(axes, results, phases)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    yield _with_legend(axes)
    by_noise = results.loss_by_noise
    if len(by_noise):
        axes = new_chart("Validation loss by timestep", _NOISE)
        for name, colour in (("base", GREY), ("trained", BLUE)):
            axes.plot(by_noise["sigma"], by_noise[name], "o-", color=colour, label=name)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        yield _with_legend(axes)
    by_bucket = results.loss_by_bucket[:_MAX_BUCKETS]
    if len(by_bucket):
        axes = new_chart("Validation loss by bucket", "loss")
        for name, shift, colour in (("base", -0.2, GREY), ("trained", 0.2, BLUE)):
            axes.barh(by_bucket.index + shift, by_bucket[name], 0.4, color=colour, label=name)
        axes.set_yticks(by_bucket.index, by_bucket["bucket"])
        axes.invert_yaxis()
        yield _with_legend(axes)
    seen = results.training_losses
    if len(seen):
        axes = new_chart("Training loss by timestep and bucket, second half", _NOISE)
        for bucket in seen.groupby("bucket")["samples"].sum().nlargest(_MAX_BUCKETS).index:
            rows = seen[seen["bucket"] == bucket]
            axes.plot(rows["level"], rows["loss"], "o-", markersize=3, label=bucket)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        yield _with_legend(axes)


def bucket_map(results: Results) -> Axes:
    rows = pd.DataFrame(results.buckets["by_shape"])
    rows[["height", "width", "frames"]] = rows["shape"].str.split("×", expand=True).astype(int)
    axes = new_chart("The buckets: a ring's area is its samples", "width", "height")
    lengths = sorted({*rows["frames"]})
    for frames, colour in zip(lengths, colormaps["viridis"](np.linspace(0, 0.85, len(lengths))), strict=True):
        own = rows[rows["frames"] == frames]
        areas = 10 + 1200 * own["samples"] / rows["samples"].max()
        axes.scatter(own["width"], own["height"], areas, facecolors="none", edgecolors=[colour], linewidths=2)
        label = "images" if frames == 1 else f"{frames} frames"
        axes.plot([], [], "o", markerfacecolor="none", color=colour, label=label)
    axes.set(xlim=(0, 1.25 * rows["width"].max()), ylim=(0, 1.25 * rows["height"].max()))
    return _with_legend(axes)


def _mark_steps(axes: Axes, results: Results, phases: Sequence[Phase]) -> None:
    for number, phase in enumerate(each for each in phases[1:] if each.steps):
        label = None if number else "a new phase"
        axes.axvline(phase.first_step - 0.5, color="black", linewidth=0.8, linestyle=":", label=label)
    for number, step in enumerate(results.progress.get("continued_at", [])):
        axes.axvline(step, color="black", linewidth=0.8, label=None if number else "continued here")


def _with_legend(axes: Axes) -> Axes:
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return axes
