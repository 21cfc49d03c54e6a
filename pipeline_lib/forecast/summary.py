"""A forecast as figures, and as text."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from pipeline_lib.console import format_bytes, listing, pluralize, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.forecast.machine import Machine
from pipeline_lib.forecast.resources import Resources
from pipeline_lib.forecast.workload import Workload
from pipeline_lib.memory.plan import run_flops
from pipeline_lib.project import Project
from pipeline_lib.tables import STAND_IN_CAPTION, Rows
from pipeline_lib.utils.hardware import ram_bytes

_CAPTIONS_DRAWN = 5000
_ROUGH_FLOPS = {"cuda": 1e14, "cpu": 1e11}  # a second, of each device


def announce_forecast(project: Project, samples: Rows) -> None:
    """Print a quick forecast. It imports no torch and times nothing, so its hours are rough."""
    try:
        resources = Resources(
            Workload(project.params, project.model, samples, _CAPTIONS_DRAWN), Machine.without_torch()
        )
        found = figures(resources)
    except ReelmillError as error:  # The stage that needs the tokenizer will stop for it.
        return say(f"No forecast: {error}")
    rate = _ROUGH_FLOPS[resources.machine.device_type]
    workload = resources.workload
    pixels = sum(number * frames * height * width for (frames, height, width), number in workload.videos.items())
    encoders = resources.machine.processes(project.params, workload.windows.total())[0]
    found["hours"] = {
        "extract": pixels * project.model.spec.vae_flops / encoders / rate / 3600,
        "train": _rough_training_s(resources) / 3600,
    }
    say(f"Forecast: {summary(found)}, at {rate / 1e12:g} TFLOP/s. `reelmill forecast` times this machine.")


def _rough_training_s(resources: Resources) -> float:
    flops = run_flops(resources.workload.stream, resources.workload.params)
    return flops / resources.processes / _ROUGH_FLOPS[resources.machine.device_type] + resources.switching_s


def figures(resources: Resources) -> dict[str, Any]:
    captions = resources.workload.captions
    limit = resources.workload.model.spec.text_length
    cut = sorted(
        (
            (int(n), text)
            for n, text in zip(captions.tokens, captions.read, strict=True)
            if n > limit and STAND_IN_CAPTION not in text
        ),
        reverse=True,
    )
    too_large = resources.too_large_to_encode
    fits = not resources.machine.gpus or (not too_large and resources.extraction_bytes <= resources.machine.gpu_bytes)
    return {
        "device": "GPU" if resources.machine.gpus else "CPU",
        "processes": resources.processes,
        "buckets": resources.buckets,
        "swapped_blocks": resources.swapped,
        "switching_s": resources.switching_s,
        "rough_training_s": _rough_training_s(resources),
        "store_bytes": {name: round(each) for name, each in resources.store.items()},
        "extract_peak_bytes": round(resources.extraction_bytes),
        "extract_fits": fits,
        "too_large_to_encode": asdict(too_large) if too_large else None,
        "ram_bytes": {name: round(each) for name, each in resources.ram.items()},
        "machine_ram_bytes": ram_bytes(),
        "captions": {
            "distinct": captions.distinct,
            "exact": captions.each_stands_for == 1,
            "limit": limit,
            "cut": round(len(cut) * captions.each_stands_for),
            "those_cut": [{"tokens": tokens, "caption": text} for tokens, text in cut],
        },
    }


def summary(found: dict[str, Any]) -> str:
    store = found["store_bytes"]
    ram = found["ram_bytes"]
    captions = found["captions"]
    devices = f"{found['device']}s" if found["processes"] > 1 else found["device"]
    largest = max(found["buckets"], key=lambda each: each["peak_bytes"])
    lines = [
        f"on {found['processes']} {devices}, from an empty store",
        f"Store: {format_bytes(sum(store.values()))} ({_listed(store)})",
        f"Peak {found['device']} memory: train {format_bytes(largest['peak_bytes'])} (at {largest['shape']}), "
        f"extract {format_bytes(found['extract_peak_bytes'])}",
        f"Peak RAM: {format_bytes(max(ram.values()))} ({_listed(ram)})",
        f"Captions cut at {captions['limit']} tokens (model.text_length): {'' if captions['exact'] else 'about '}"
        f"{captions['cut']:,} of {captions['distinct']:,}",
    ]
    if (captioning := found.get("captioning")) and captioning["clips"]:
        lines.append(
            f"Captions to write: {captioning['clips']:,}, from {pluralize(captioning['frames'], 'frame')}, by "
            f"{captioning['model']}. That is not in the time or the memory here"
        )
    if "disks" in found:
        lines += _disk_lines(found)
    if found["swapped_blocks"]:
        lines.append(
            f"{pluralize(found['swapped_blocks'], 'block')} will be offloaded to the CPU (runtime.swap_blocks)"
        )
    if switching_s := found["switching_s"]:
        training_s = 3600 * found["hours"]["train"] if "hours" in found else found["rough_training_s"]
        share = f"about {switching_s / training_s:.1%} of training"
        lines.append(f"Switching between the two experts: {_duration(switching_s / 3600)}, {share}")
    for each in found["buckets"]:
        if not each["fits"]:
            remedies = ", ".join([*each["remedies"], "a smaller row in buckets.table"])
            lines.append(f"Warning: {each['shape']} may not fit, at {format_bytes(each['peak_bytes'])}. Try {remedies}")
    if too_large := found["too_large_to_encode"]:
        frames, height, width = too_large["shape"]
        card = "this GPU" if found["device"] == "GPU" else "a GPU of 24 GB"
        lines.append(
            f"Warning: encoding {height}×{width}×{frames} takes about {format_bytes(too_large['needed_bytes'])}, "
            f"which may not fit {card}. Set extract.tile: {too_large['tile']}"
        )
    elif not found["extract_fits"]:
        lines.append("Warning: the text encoder may not fit. Try extract.precision: bf16, or a larger GPU")
    if max(ram.values()) > found["machine_ram_bytes"]:
        fix = "Try train.fp8 or fewer runtime.workers, and leave export.merged off"
        lines.append(f"Warning: this machine has only {format_bytes(found['machine_ram_bytes'])} of RAM. {fix}")
    if "hours" in found:
        lines.append("Time: " + ", ".join(f"{stage} {_duration(hours)}" for stage, hours in found["hours"].items()))
    return "\n  ".join(lines)


def details(found: dict[str, Any]) -> str:
    rows = pd.DataFrame(found["buckets"]).rename(columns={"shape": "H×W×T"})
    peak = f"peak {found['device']} memory"
    rows[peak] = rows["peak_bytes"].map(format_bytes)
    text = rows[["H×W×T", "clips", "samples", "batch", "tokens", peak, "blocks"]].to_string(index=False)
    if cut := found["captions"]["those_cut"]:
        lengths = [f"{each['tokens']:,} tokens" for each in cut]
        endings = [each["caption"][:90] + "…" for each in cut]
        text += f"\n\nCaptions that will be cut:{listing(lengths, endings, 'the file of --json')}"
    return text


def _disk_lines(found: dict[str, Any]) -> list[str]:
    downloads = {key: size for key, size in found["download_bytes"].items() if size != 0}
    sizes = [f"{key} {'not known' if size is None else format_bytes(size)}" for key, size in downloads.items()]
    lines = [f"Download: {', '.join(sizes) or 'nothing'}"]
    for disk in found["disks"]:
        holds = " and ".join(disk["holds"])
        line = f"{format_bytes(disk['needed_bytes'])} for {holds}, with {format_bytes(disk['free_bytes'])} free"
        if disk["needed_bytes"] > disk["free_bytes"]:
            lines.append(f"Warning: the disk is too small: {line}. Free some space, or move that to another disk")
        else:
            lines.append(f"Disk: {line}")
    return lines


def _listed(sizes: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    if hours >= 0.001:
        return f"{hours:.2g} hours ({60 * hours:.1f} min)"
    return "under 0.001 hours"
