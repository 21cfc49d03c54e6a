"""The report as one HTML file that needs no network. Whatever grows with the dataset is counted, and shown in part."""

from collections.abc import Callable, Iterable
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

_MAX_ROWS = 200
_MAX_THUMBNAILS = 24
_MAX_VIDEOS = 32
_MAX_CAUSES = 12


def render(results: Results, params: Params) -> str:
    """The HTML of outputs/report.html."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "number": "{:,}".format,
        "gib": format_bytes,
        "video": lambda name: pictures.video(results.outputs / name),
    }
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    evaluation = results.evaluation
    progress = results.progress
    listed = of_each_cause(results.dropped, _MAX_ROWS).to_dict("records")
    dropped, hardest = _with_thumbnails(results.source_folder, listed[:_MAX_THUMBNAILS], progress.get("hardest", []))
    verdict = judge(
        evaluation["base_loss"], evaluation["val_loss"], results.validation_losses, results.losses_are_comparable
    )
    validation_videos = sorted(progress.get("samples", []), key=_series_of)[:_MAX_VIDEOS]
    return template.render(
        results=results,
        params=params,
        metrics=results.metrics(),
        verdict=verdict,
        pairs=[each for each in evaluation["samples"] if "base" in each][: _MAX_VIDEOS // 2],
        singles=[each for each in evaluation["samples"] if "base" not in each][:_MAX_VIDEOS],
        validation_videos=[(prompt, list(each)) for (_, prompt), each in groupby(validation_videos, _series_of)],
        previews=results.preview["clips"][:_MAX_VIDEOS],
        validation_clips=int((results.clips["split"] == "holdout").sum()),
        causes=list(results.dropped["cause"].value_counts()[:_MAX_CAUSES].items()),
        pictured=[each for each in dropped if each["picture"]],
        listed=listed,
        failed_windows=results.failed_windows[:_MAX_ROWS].to_dict("records"),
        hardest=hardest,
        speed=progress.get("speed"),
        loss_charts=_inline_charts(loss_charts(results)),
        bucket_charts=_inline_charts([bucket_map(results)]),
        waiting_chart=pictures.inline("image/png", (results.outputs / "plots/waiting.png").read_bytes()),
    )


def _series_of(video: dict[str, Any]) -> tuple[str, str]:
    """What the validation videos of one prompt and seed have in common at every step."""
    return video["mp4"].partition("-")[2], video["prompt"]


def _inline_charts(charts: Iterable[Axes]) -> list[tuple[str, str]]:
    return [(axes.get_title("left"), pictures.inline("image/png", as_png(axes))) for axes in charts]


def _with_thumbnails(
    source_folder: Callable[[str], Path] | None, *groups: list[dict[str, Any]]
) -> list[list[dict[str, Any]]]:
    """The groups of clips, each clip with a `picture`: its thumbnail, or None."""

    def moment_of(clip: dict[str, Any]) -> pictures.Moment | None:
        if source_folder is None or not clip.get("is_readable", True):
            return None
        return source_folder(clip["source"]) / clip["path"], clip.get("unit", "seconds"), clip["start"]

    thumbnails = pictures.thumbnails([moment for group in groups for moment in map(moment_of, group) if moment])

    def with_picture(clip: dict[str, Any]) -> dict[str, Any]:
        moment = moment_of(clip)
        return clip | {"picture": thumbnails.get(moment) if moment else None}

    return [[with_picture(clip) for clip in group] for group in groups]
