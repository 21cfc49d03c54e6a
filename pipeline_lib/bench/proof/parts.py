"""What each part of the proof does."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from pipeline_lib.bench import stages, tables
from pipeline_lib.bench.cases import PUBLISHED, Size
from pipeline_lib.bench.proof.checks import run_checks
from pipeline_lib.bench.proof.presets import PRESET_CASES, run_preset
from pipeline_lib.bench.proof.rows import wrong_paths
from pipeline_lib.bench.run import describe_setup, setting_for, timings
from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel.devices import claim_devices


def run_part(
    part: str,
    work: Path,
    repeats: int | None,
    small: bool,
    project_files: Callable[[str, str | None], dict[str, bytes]],
    figures: dict[str, Any],
) -> Iterator[None]:
    """Adds to `figures`, and yields whenever they have grown."""
    with claim_devices(1, most=1, advice="This part needs a card of 40 GB or more.") as [device]:
        setting = setting_for(device, repeats, small)
        figures["setup"] = describe_setup(setting)
        figures["is_rehearsal"] = setting.size is not Size.PUBLISHED
        if device.type == "cuda":
            figures["cuda"] = {"version": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        yield
        if part in PUBLISHED:
            for timing in timings(part, setting):
                tables.TIMINGS.show([timing], figures)
                yield
            if wrong := wrong_paths(figures["timings"]):
                paths = "; ".join(f"{each['work']}, {each['path']}" for each in wrong)
                raise ReelmillError(f"wrong or non-finite numbers from {paths}")
    # The rest run stages, which claim the device themselves.
    if part == "checks":
        for check in run_checks(work, setting):
            tables.CHECKS.show([check], figures)
            yield
        if failed := [check["name"] for check in figures["checks"] if check["fault"]]:
            raise ReelmillError("; ".join(failed))
    elif part in PRESET_CASES:
        for stage in run_preset(part, work, setting, project_files(part, None)):
            tables.STAGES.show([stage], figures)
            yield
    elif part in ("loop", "extract"):
        bench = stages.bench_loop if part == "loop" else stages.bench_extract
        tables.COMPARISONS.show([bench(work, setting)], figures)
        yield
