"""The report as one HTML file that needs no network. Whatever grows with the dataset is counted, and shown in part."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes

from pipeline_lib.config import Params
from pipeline_lib.config.phases import phases_of
from pipeline_lib.console import format_bytes
from pipeline_lib.report import pictures
from pipeline_lib.report.charts import bucket_map, loss_charts
from pipeline_lib.report.results import Results, of_each_cause
from pipeline_lib.report.verdict import judge, with_scores
from pipeline_lib.utils.charts import as_png

_MAX_ROWS = 200
_MAX_THUMBNAILS = 24
_MAX_VIDEOS = 32
_MAX_VIDEOS_OF_STEPS = 200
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
        evaluation["base_loss"],
        evaluation["val_loss"],
        results.validation_losses,
        results.losses_are_comparable,
        evaluation.get("held_out_files", ()),
    )
    quality = evaluation.get("quality")
    nearest = quality["nearest"] if quality else []
    if quality:
        verdict = with_scores(verdict, quality, progress.get("exportable", []))
    phases = phases_of(params)
    speed = progress.get("speed")
    waiting_chart = results.outputs / "plots/waiting.png"
    has_several_devices = bool(speed and speed.get("processes", 1) > 1 and waiting_chart.is_file())
    return template.render(
        results=results,
        params=params,
        metrics=results.metrics(),
        verdict=verdict,
        has_sound=evaluation.get("has_sound", False),
        quality=quality,
        nearest=nearest[: _MAX_VIDEOS // 2],
        pairs=[each for each in evaluation["samples"] if "base" in each][: _MAX_VIDEOS // 2],
        singles=[each for each in evaluation["samples"] if "base" not in each][:_MAX_VIDEOS],
        validation_videos=_series(results, params.train.steps),
        previews=results.preview["clips"][:_MAX_VIDEOS],
        validation_clips=int(results.clips.has("split", "holdout").sum()),
        causes=list(results.dropped["cause"].value_counts()[:_MAX_CAUSES].items()),
        pictured=[each for each in dropped if each["picture"]],
        listed=listed,
        failed_windows=results.failed_windows[:_MAX_ROWS].to_dict("records"),
        hardest=hardest,
        speed=speed,
        loss_charts=_inline_charts(loss_charts(results, phases)),
        phases=list(zip(phases, results.buckets.get("phases", []), strict=False)),
        bucket_charts=_inline_charts([bucket_map(results)]),
        waiting_chart=pictures.inline("image/png", waiting_chart.read_bytes()) if has_several_devices else None,
    )


def _series(results: Results, last_step: int) -> list[tuple[str, list[dict[str, Any]]]]:
    """Each prompt with its video at every step, and what is known of that step."""
    by_name: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for video in results.progress.get("samples", []):
        series = by_name.setdefault((video["mp4"].partition("-")[2], video["prompt"]), [])
        series.append({"step": video["step"], "mp4": f"progress/{video['mp4']}"})
    for video in results.evaluation["samples"]:  # The last step's is drawn from the same noise.
        series = by_name.get((Path(video["mp4"]).name, video["prompt"]), [])
        if series and series[-1]["step"] != last_step:
            series.append({"step": last_step, "mp4": f"eval/{video['mp4']}"})

    losses = results.validation_losses
    earlier = {int(step): loss for each in results.progress.get("earlier_losses", []) for step, loss in each.items()}
    best = min(losses, key=losses.__getitem__) if len(losses) > 1 else None
    scored = {each["step"]: each for each in results.scores_by_step}
    shown = []
    room = _MAX_VIDEOS_OF_STEPS
    for (_, prompt), series in sorted(by_name.items()):
        if (room := room - len(series)) < 0:
            break
        for video in series:
            step = video["step"]
            video |= {"loss": losses.get(step), "earlier_loss": earlier.get(step), "is_best": step == best}
            video["scored"] = scored.get(step)
            video["is_exportable"] = step in results.progress.get("exportable", [])
        shown.append((prompt, series))
    return shown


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
