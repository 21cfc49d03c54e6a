"""Choose the devices of this machine for a stage."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from pipeline_lib.console import count
from pipeline_lib.errors import ReelmillError
from pipeline_lib.hardware import ram_bytes
from pipeline_lib.parallel.gpus import check_kernels, count_gpus
from pipeline_lib.parallel.leases import lease

_GPU = "GPU"
_WHO_RAN_OUT = {
    "DefaultCPUAllocator": "machine",
    "CUBLAS_STATUS_ALLOC_FAILED": _GPU,
    "CUDA error: out of memory": "GPU, or the host that pins memory for it,",
    # NCCL's words, in several versions.
    "Failed to CUDA calloc": _GPU,
    "Failed to CUDA malloc": _GPU,
    "'out of memory'": _GPU,
}


class OutOfGpuMemory(ReelmillError):
    """The same work may succeed with fewer tensors on the device."""


@contextmanager
def claim_devices(
    processes: int | Literal["auto"], most: int, multiple: int = 1, advice: str = ""
) -> Iterator[list[torch.device]]:
    """One device per process, and no more than `most`. No other run gets these GPUs meanwhile."""
    gpus = count_gpus()
    wanted = process_count(processes, most, multiple, gpus)
    if gpus == 0:
        yield [torch.device("cpu")] * wanted
        return
    with lease_gpus(multiple if processes == "auto" else wanted, wanted) as held:
        indexes = held[: len(held) - len(held) % multiple]
        if len(indexes) == 1:  # Then this process does the work; otherwise it should take no GPU memory.
            torch.cuda.set_device(indexes[0])
        try:
            yield [torch.device("cuda", index) for index in indexes]
        except RuntimeError as error:
            if not is_gpu_full(error):
                raise
            raise (ReelmillError(f"the GPU ran out of memory. {advice}") if advice else out_of_memory()) from error
        finally:
            free_gpu_memory()


def process_count(processes: int | Literal["auto"], most: int, multiple: int, gpus: int, machines: int = 1) -> int:
    """What `runtime.processes` means where there are this many GPUs in all."""
    wanted = min(most, (gpus or machines) if processes == "auto" else processes)
    wanted = max(multiple, wanted - wanted % multiple)
    if 0 < gpus < wanted:
        key, value = ("sp_size", multiple) if processes == "auto" else ("processes", processes)
        where = "this machine has" if machines == 1 else f"the {machines} nodes have"
        raise ReelmillError(f"runtime.{key} is {value}, but {where} {count(gpus, 'GPU')}. Lower it.")
    return wanted


@contextmanager
def lease_gpus(least: int, most: int) -> Iterator[list[int]]:
    # By UUID, since an index means another card under another CUDA_VISIBLE_DEVICES.
    names = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count_gpus())]
    with lease(names, least, most) as indexes:
        for index in indexes:
            check_kernels(index)
        yield indexes


def free_gpu_memory() -> None:
    """Give back what the models that are no longer referred to have held."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # the pinned memory


def out_of_memory() -> ReelmillError:
    """Where nothing more is known, as while a model loads."""
    return ReelmillError(
        "the GPU ran out of memory. For the transformer, lower runtime.memory_gib or runtime.max_batch, or try "
        "train.method: lora, train.fp8 and, on several GPUs, runtime.plugin: fsdp2; for the text encoder and VAE, "
        "extract.precision: bf16. `reelmill forecast` shows what each bucket needs."
    )


def is_gpu_full(error: BaseException) -> bool:
    """By torch's allocator, or by a library that takes memory outside it."""
    return _who_ran_out(error) == _GPU


@contextmanager
def explaining_memory(explain: Callable[[], str]) -> Iterator[None]:
    """`explain` says when it ran out, and what to do."""
    try:
        yield
    except RuntimeError as error:
        if not (who := _who_ran_out(error)):
            raise
        kind = OutOfGpuMemory if who == _GPU else ReelmillError
        raise kind(f"the {who} ran out of memory {explain()}") from error


def _who_ran_out(error: BaseException) -> str | None:
    if isinstance(error, torch.OutOfMemoryError):
        return _GPU
    return next((who for words, who in _WHO_RAN_OUT.items() if words in str(error)), None)


def usable_bytes(device: torch.device, neighbours: int = 1) -> float:
    """For this process's tensors, with those that it has. In whole GiB, so that a resumed run finds the same."""
    if device.type != "cuda":
        return ram_bytes() / 2 / neighbours
    return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 2**30 * 2**30


def describe(processes: int, gpus: int) -> str:
    return f"{processes} of {count(gpus, 'GPU')}" if gpus else count(processes, "CPU process")
