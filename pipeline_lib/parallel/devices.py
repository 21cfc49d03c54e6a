"""Choose the devices for a stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from pipeline_lib.console import count
from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel.leases import lease


@contextmanager
def claim_devices(processes: int | Literal["auto"], most: int) -> Iterator[list[torch.device]]:
    """One device per process, and no more than `most`. No other run gets these GPUs meanwhile."""
    gpus = torch.cuda.device_count()
    wanted = min(most, max(gpus, 1) if processes == "auto" else processes)
    if gpus == 0:
        yield [torch.device("cpu")] * wanted
        return
    if wanted > gpus:
        raise ReelmillError(f"runtime.processes is {processes}, but this machine has {count(gpus, 'GPU')}. Lower it.")
    # By UUID, since an index means another card under another CUDA_VISIBLE_DEVICES.
    names = [str(torch.cuda.get_device_properties(index).uuid) for index in range(gpus)]
    with lease(names, 1 if processes == "auto" else wanted, wanted) as indexes:
        if len(indexes) == 1:  # Then this process does the work; otherwise it should take no GPU memory.
            torch.cuda.set_device(indexes[0])
        try:
            yield [torch.device("cuda", index) for index in indexes]
        except torch.OutOfMemoryError as error:
            raise out_of_memory() from error


def out_of_memory() -> ReelmillError:
    return ReelmillError(
        "the GPU ran out of memory. Lower the resolution or frames in buckets.table. For train, also try "
        "runtime.max_batch and train.method: lora; for the text encoder and VAE, extract.precision: bf16."
    )


def describe(devices: list[torch.device]) -> str:
    if devices[0].type == "cuda":
        return f"{len(devices)} of {count(torch.cuda.device_count(), 'GPU')}"
    return count(len(devices), "CPU process")
