"""What this machine has, found without torch."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

_AUTOMATIC_DECODERS = 8  # Each holds a decoded clip in memory.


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


def worker_processes(setting: int | Literal["auto"]) -> int:
    """What `runtime.workers` means for scanning and curation."""
    return min(usable_cores(), 32) if setting == "auto" else setting


def decoder_processes(setting: int | Literal["auto"], local_world_size: int) -> int:
    """What `runtime.workers` means for each of this many processes that encode on one machine."""
    if setting != "auto":
        return setting
    return max(1, min(_AUTOMATIC_DECODERS, worker_processes(setting) // local_world_size))


def rank_count(setting: int | Literal["auto"], most: int, multiple: int, gpus: int, machines: int) -> int:
    """What `runtime.processes` means for `most` pieces of work, where the machines have this many GPUs in all."""
    wanted = min(most, (gpus or machines) if setting == "auto" else setting)
    return max(multiple, wanted - wanted % multiple)


def usable_ram(local_world_size: int) -> float:
    """For the tensors of each of this many processes that compute on the CPU."""
    return ram_bytes() / 2 / local_world_size
