"""`reelmill forecast`."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from pipeline_lib.console import say, warn
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import write_json
from pipeline_lib.footage import plan_footage
from pipeline_lib.forecast.disk import disk_figures
from pipeline_lib.forecast.machine import Machine
from pipeline_lib.forecast.resources import Resources
from pipeline_lib.forecast.summary import details, figures, summary
from pipeline_lib.forecast.workload import Workload
from pipeline_lib.memory.plan import GIB
from pipeline_lib.project import Project
from pipeline_lib.sampling.display import announce_plan


def forecast(root: Path, gpu_gib: float | None, gpus: int, json_file: Path | None) -> None:
    """With `gpu_gib` it is for `gpus` cards of that size, which cannot be timed."""
    if gpus > 1 and not gpu_gib:
        raise ReelmillError("--gpus counts cards of the size --gpu-gib. Give both, or neither for this machine.")
    if json_file and json_file.is_dir():
        raise ReelmillError(f"{json_file} (--json) is a folder. Give a file's name.")
    project = Project.load(root / "params.yaml", root)
    project.check_sources(root / "params.yaml")
    for warning in project.warnings():
        warn(warning)
    # As the stages would, which then find the footage's probes and measures in the store.
    plan, captions = plan_footage(project)
    announce_plan(plan.summary())
    workload = Workload(project.params, project.model, plan.table)
    if gpu_gib:
        found = figures(Resources(workload, Machine.of_cards(gpus, gpu_gib * GIB)))
    else:
        found = _on_this_machine(workload, project.source_folder)
    found["captioning"] = {"model": project.params.caption.model} | asdict(captions)
    found |= disk_figures(project, captions.clips > 0, sum(found["store_bytes"].values()))
    say(f"\n{details(found)}\n\nForecast: {summary(found)}")
    if json_file:
        write_json(json_file, found)


def _on_this_machine(workload: Workload, source_folder: Callable[[str], Path]) -> dict[str, Any]:
    started = time.perf_counter()
    from pipeline_lib.forecast.timing import TimingRun
    from pipeline_lib.models.precision import has_bf16
    from pipeline_lib.models.registry import import_families
    from pipeline_lib.parallel.devices import claim_devices, count_gpus, explaining_memory, usable_bytes

    import_families()
    start_s = time.perf_counter() - started
    with claim_devices(1, most=1) as [device]:
        # A GPU's libraries load as they are used, so what a process takes is not yet known.
        process_bytes = None if device.type == "cuda" else psutil.Process().memory_info().rss
        resources = Resources(workload, Machine(count_gpus(), usable_bytes(device), has_bf16(device), process_bytes))
        found = figures(resources)
        timing = TimingRun(resources, device, start_s, source_folder)
        say("Timing this machine, with random weights")
        try:
            with explaining_memory(lambda: "while it was timed, so there are no hours."):
                found["hours"] = {"extract": timing.extraction_s() / 3600, "train": timing.training_s() / 3600}
        except ReelmillError as error:
            warn(str(error))
    return found
