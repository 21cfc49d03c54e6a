"""What this machine has, found without torch."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ram_bytes() -> int:
    """The RAM of the machine, or the container's limit if that is lower."""
    with suppress(OSError, ValueError):
        return min(psutil.virtual_memory().total, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return int(psutil.virtual_memory().total)


def nvidia_cards() -> list[tuple[float, float]]:
    """The VRAM in bytes and the compute capability of each GPU that nvidia-smi lists."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=memory.total,compute_cap", "--format=csv,noheader,nounits"]
        output = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
        return [
            (float(mib) * 2**20, float(capability))
            for mib, capability in (line.split(",") for line in output.splitlines())
        ]
    return []
