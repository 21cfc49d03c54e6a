"""The report as one HTML file that needs no network."""

import base64
from pathlib import Path

import jinja2
import numpy as np

from pipeline_lib.charts import BLUE, GREY, as_png, new_chart
from pipeline_lib.config import Params
from pipeline_lib.report.results import Results

_MOST_ROWS = 200
_MOST_POINTS = 2000
_VIDEO_BUDGET_BYTES = 20 * 2**20  # for each gallery; the rest are linked


def render(results: Results, params: Params) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    outputs = results.outputs
    samples = [f"eval/{entry['mp4']}" for entry in results.evaluation["samples"]]
    previews = [f"preview/{entry['mp4']}" for entry in results.preview["clips"]]
    bucket_charts = [(outputs / "plots" / name).read_bytes() for name in ("by_bucket.png", "waiting.png")]
    return template.render(
        results=results,
        params=params,
        metrics=results.metrics(),
        most_rows=_MOST_ROWS,
        held_out=int((results.clips["split"] == "holdout").sum()),
        samples=zip(results.evaluation["samples"], _videos(outputs, samples), strict=True),
        previews=zip(results.preview["clips"], _videos(outputs, previews), strict=True),
        loss_charts=[_inline("image/png", chart) for chart in _loss_charts(results)],
        bucket_charts=[_inline("image/png", chart) for chart in bucket_charts],
    )


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _videos(outputs: Path, names: list[str]) -> list[str]:
    fits = np.cumsum([(outputs / name).stat().st_size for name in names]) <= _VIDEO_BUDGET_BYTES
    return [
        _inline("video/mp4", (outputs / name).read_bytes()) if inside else name
        for name, inside in zip(names, fits, strict=True)
    ]


def _loss_charts(results: Results) -> list[bytes]:
    log, by_noise = results.log, results.loss_by_noise
    span, every = max(1, len(log) // 40), 1 + len(log) // _MOST_POINTS
    axes = new_chart("Training loss", "step")
    axes.plot(log["step"][::every], log["loss"][::every], color=GREY, linewidth=0.6, label="each step")
    smooth = log["loss"].rolling(span, min_periods=1, center=True).mean()
    axes.plot(log["step"][::every], smooth[::every], color=BLUE, label=f"mean of {span}")
    charts = [axes]
    if len(by_noise):
        axes = new_chart("Held-out loss", "noise level (0 is clean, 1 is pure noise)")
        for name, colour in (("base", GREY), ("trained", BLUE)):
            axes.plot(by_noise["sigma"], by_noise[name], "o-", color=colour, label=name)
        charts.append(axes)
    for axes in charts:
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False)
    return [as_png(axes) for axes in charts]
