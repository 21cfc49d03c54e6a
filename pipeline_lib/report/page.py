"""The report as one HTML file that needs no network. Whatever grows with the dataset is counted, and shown in part."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes

from pipeline_lib.config import Params
from pipeline_lib.console import format_bytes
from pipeline_lib.report import pictures
from pipeline_lib.report.charts import bucket_map, loss_charts
from pipeline_lib.report.results import Results, of_each_cause
from pipeline_lib.report.verdict import judge
from pipeline_lib.utils.charts import as_png

_MOST_ROWS, _MOST_THUMBNAILS, _MOST_VIDEOS, _MOST_CAUSES = 200, 24, 32, 12


def render(results: Results, params: Params) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "number": "{:,}".format,
        "gib": format_bytes,
        "video": lambda name: pictures.video(results.outputs / name),
    }
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    evaluation, progress = results.evaluation, results.progress
    listed = of_each_cause(results.dropped, _MOST_ROWS).to_dict("records")
    dropped, hardest = _with_thumbnails(results, listed[:_MOST_THUMBNAILS], progress.get("hardest", []))
    drawn = sorted(progress.get("samples", []), key=_take)[:_MOST_VIDEOS]
    return template.render(
        results=results,
        params=params,
        metrics=results.metrics(),
        verdict=judge(evaluation["base_loss"], evaluation["val_loss"], results.held_out, results.held_out_compares),
        pairs=[each for each in evaluation["samples"] if "base" in each][: _MOST_VIDEOS // 2],
        singles=[each for each in evaluation["samples"] if "base" not in each][:_MOST_VIDEOS],
        courses=[(prompt, list(each)) for (_, prompt), each in groupby(drawn, _take)],
        previews=results.preview["clips"][:_MOST_VIDEOS],
        held_out=int((results.clips["split"] == "holdout").sum()),
        causes=list(results.dropped["cause"].value_counts()[:_MOST_CAUSES].items()),
        pictured=[each for each in dropped if each["picture"]],
        listed=listed,
        failed_windows=results.failed_windows[:_MOST_ROWS].to_dict("records"),
        hardest=hardest,
        speed=progress.get("speed"),
        loss_charts=_pictures(loss_charts(results)),
        bucket_charts=_pictures([bucket_map(results)]),
        waiting_chart=pictures.inline("image/png", (results.outputs / "plots/waiting.png").read_bytes()),
    )


def _take(sample: dict[str, Any]) -> tuple[str, str]:
    """What is the same of it at every step."""
    return sample["mp4"].partition("-")[2], sample["prompt"]


def _pictures(charts: Iterable[Axes]) -> list[tuple[str, str]]:
    return [(axes.get_title("left"), pictures.inline("image/png", as_png(axes))) for axes in charts]


def _with_thumbnails(results: Results, *groups: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Each clip gets a `picture`, or None."""

    def moment(clip: dict[str, Any]) -> pictures.Moment | None:
        if results.project is None or not clip.get("is_readable", True):
            return None
        return results.project.source_folder(clip["source"]) / clip["path"], clip.get("unit", "seconds"), clip["start"]

    found = pictures.thumbnails([each for group in groups for each in map(moment, group) if each])
    return [[clip | {"picture": (each := moment(clip)) and found.get(each)} for clip in group] for group in groups]
