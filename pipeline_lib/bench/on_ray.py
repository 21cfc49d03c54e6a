"""Curation on a Ray cluster of two workers, beside one of a single worker."""

import logging
import os
import time
from importlib.util import find_spec
from pathlib import Path

from pipeline_lib.bench.footage import distinct_copy, write_footage
from pipeline_lib.bench.timing import Comparison
from pipeline_lib.config.schema import Curate
from pipeline_lib.console import silenced
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.scan import scan
from pipeline_lib.errors import ReelmillError
from pipeline_lib.store import Store
from pipeline_lib.utils.ray_tasks import OnRay


def bench_ray(folder: Path, files: int = 16, seconds: int = 30) -> Comparison:
    """Each cluster is started on this machine. The time has the start of its workers, and not that of Ray."""
    if not find_spec("ray"):
        raise ReelmillError("--part ray needs Ray. Install it: python -m pip install ray")
    import ray

    raw = folder / "ray-footage"
    raw.mkdir()
    content = write_footage(folder / "ray.mp4", seconds, 360, 640).read_bytes()
    for number in range(files):
        (raw / f"{number}.mp4").write_bytes(distinct_copy(content, number))
    sources = {"raw": raw}
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    times = []
    tables = []
    for workers in (2, 1):
        store = Store(folder / f"ray-store-{workers}")
        with silenced():
            scanned = scan(sources, store, "a caption", workers, [])
            ray.init("local", num_cpus=workers, include_dashboard=False, logging_level=logging.ERROR)
            try:
                started = time.perf_counter()
                tables.append(curate_files(scanned, Curate(), 0, Measurer(sources, store, OnRay())))
                times.append(time.perf_counter() - started)
            finally:
                ray.shutdown()
    if not tables[0].equals(tables[1]):
        raise ReelmillError("two Ray workers gave other clips than one. Please report this.")
    return Comparison(f"curate {files} 360p files of {seconds} s, 2 Ray workers", times[0], "one Ray worker", times[1])
