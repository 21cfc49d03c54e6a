"""Plans and bucket statistics as text and as charts."""

from pathlib import Path
from typing import Any

import pandas as pd

from pipeline_lib.console import LISTED, listing, pluralize, printable, say
from pipeline_lib.errors import ReelmillError


def announce_plan(summary: dict[str, Any]) -> None:
    """Say what the plan holds, or stop if that is nothing to train on."""
    dropped = summary["dropped"]
    paths = [
        f"{row['path']} ({row['start']:.2f} to {row['end']:.2f} s)" if row.get("start") else row["path"]
        for row in dropped[:LISTED]
    ]
    reasons = [row["reason"] for row in dropped[:LISTED]]
    if summary["samples"] == summary["held_out_samples"]:
        others = ""
        if summary["samples"]:
            others = " Those that fit are all in the validation split (curate.holdout, or split in edits.csv)."
        raise ReelmillError(
            f"no clip of the training split fits a bucket.{others}{listing(paths, reasons, '', len(dropped))}"
        )
    say(f"{pluralize(summary['clips'], 'clip')} → {pluralize(summary['samples'], 'sample')}")
    for note, number in summary["notes"].items():
        say(f"{note[0].upper()}{note[1:]}: {number:,}")
    if paths:
        listed = listing(paths, reasons, "outputs/plan.json", len(dropped))
        say(f"Dropped, as they fit no bucket: {len(dropped):,}{listed}")


def statistics_table(statistics: dict[str, Any], for_several_gpus: bool = True) -> str:
    if phases := statistics.get("phases"):
        return "\n\n".join(f"Phase {each['name']}\n{statistics_table(each, for_several_gpus)}" for each in phases)
    rows = pd.DataFrame(statistics["by_bucket"]).rename(columns={"shape": "H×W×T", "tokens_per_sample": "tokens each"})
    table = rows.drop(columns="tokens").to_string(index=False, formatters={"crop_loss": "{:.1%}".format})
    waiting = ", ".join(f"{row['share']:.0%} on {row['world_size']}" for row in statistics["waiting"][1:])
    text = (
        f"{table}\nAn epoch: {pluralize(statistics['samples'], 'sample')}, "
        f"{pluralize(statistics['batches'], 'batch')}, "
        f"{statistics['steps_per_epoch']:g} steps, {pluralize(statistics['tokens'], 'token')}"
    )
    if len(sources := statistics.get("by_source", {})) > 1:
        shares = (f"{printable(name)} {number / statistics['samples']:.1%}" for name, number in sources.items())
        text += f"\nBy source: {', '.join(shares)}"
    return f"{text}\nIdle time, by number of GPUs: {waiting}" if for_several_gpus else text


def write_charts(statistics: dict[str, Any], folder: Path, for_several_gpus: bool = True) -> None:
    from pipeline_lib.utils.charts import BLUE, GREY, as_png, new_chart

    folder.mkdir(parents=True, exist_ok=True)
    for group, title in {"bucket": "bucket", "shape": "H×W×T", "aspect": "aspect ratio"}.items():
        rows = pd.DataFrame(statistics[f"by_{group}"])
        axes = new_chart(f"An epoch by {title}", "count", height_in=1.4 + 0.4 * len(rows))
        for column, shift, colour in (("samples", -0.2, BLUE), ("batches", 0.2, GREY)):
            axes.bar_label(axes.barh(rows.index + shift, rows[column], 0.4, color=colour, label=column), padding=3)
        axes.set_yticks(rows.index, rows[group])
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.locator_params(axis="x", integer=True)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        (folder / f"by_{group}.png").write_bytes(as_png(axes))

    if not for_several_gpus:
        return
    rows = pd.DataFrame(statistics["waiting"])
    axes = new_chart("Waiting for the slowest GPU", "GPUs (micro-batches per step)", "% of the time")
    labels = [f"{row.world_size} ({row.batches_per_step})" for row in rows.itertuples()]
    axes.bar_label(axes.bar(labels, 100 * rows["share"], color=BLUE), fmt="%.1f")
    axes.set_ylim(0, max(5, 115 * rows["share"].max()))
    (folder / "waiting.png").write_bytes(as_png(axes))
