"""Find this machine's GPUs, lease them to a stage, and explain why one cannot be used or has run out of memory."""

import gc
import getpass
import math
import random
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from filelock import BaseFileLock, FileLock, Timeout

from pipeline_lib.console import pluralize, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import make_lock_folder
from pipeline_lib.utils.environment import use_expandable_segments
from pipeline_lib.utils.hardware import rank_count, usable_ram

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
            if advice:
                raise ReelmillError(f"the GPU ran out of memory. {advice}") from error
            raise out_of_memory() from error
        finally:
            free_gpu_memory()


def process_count(processes: int | Literal["auto"], most: int, multiple: int, gpus: int, machines: int = 1) -> int:
    """As `rank_count`, but it raises if there are too few GPUs for that."""
    wanted = rank_count(processes, most, multiple, gpus, machines)
    if 0 < gpus < wanted:
        setting = f"runtime.sp_size is {multiple}" if processes == "auto" else f"runtime.processes is {processes}"
        where = "this machine has" if machines == 1 else f"the {machines} nodes have"
        raise ReelmillError(f"{setting}, but {where} {pluralize(gpus, 'GPU')}. Lower it.")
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
    """The error for an OOM of which nothing more is known, as while a model loads."""
    return ReelmillError(
        "the GPU ran out of memory. For the transformer, lower runtime.memory_gib or runtime.max_batch, or try "
        "train.method: lora, train.fp8 and, on several GPUs, runtime.plugin: fsdp2; for the text encoder and VAE, "
        "extract.precision: bf16. `reelmill forecast` shows what each bucket needs."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the GPU or the machine ran out of memory."""
    return _who_ran_out(error) is not None


def is_gpu_full(error: BaseException) -> bool:
    """Whether VRAM ran out, in torch's allocator or in a library that allocates outside it."""
    return _who_ran_out(error) == _GPU


@contextmanager
def explaining_memory(explain: Callable[[], str]) -> Iterator[None]:
    """Turn an OOM into a plain error. `explain` says when memory ran out, and what to do."""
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


def usable_bytes(device: torch.device, local_world_size: int = 1) -> float:
    """The memory for this process's tensors, with those it has. In whole GiB, so that a resume finds the same."""
    if device.type != "cuda":
        return usable_ram(local_world_size)
    return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 2**30 * 2**30


def describe(processes: int, gpus: int) -> str:
    if gpus == 1:
        return "1 GPU"
    return f"{processes} of {pluralize(gpus, 'GPU')}" if gpus else pluralize(processes, "CPU process")


_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_OTHER_BUILD = "install torch's build for CUDA 12.6, as pytorch.org/get-started shows"


def count_gpus() -> int:
    """The number of GPUs. Every use of one begins here, and it raises if there is one that torch cannot start."""
    use_expandable_segments()
    gpus = torch.cuda.device_count()  # It asks the driver, and so also counts cards that CUDA cannot start.
    if not gpus:
        return 0
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return gpus
    cause = f"torch {torch.__version__} cannot start this machine's GPU"
    if caught:
        cause += f" ({str(caught[0].message).partition('. ')[0]})"
    cuda = torch.version.cuda or ""
    if oldest := _OLDEST_DRIVERS.get(cuda.partition(".")[0]):
        cause += f". It is built for CUDA {cuda}, which needs NVIDIA's driver {oldest} or newer"
    fix = "Update the driver and restart the machine"
    if not cuda.startswith("12."):
        fix += f", or {_OTHER_BUILD}"
    raise ReelmillError(f"{cause}. {fix}. An empty CUDA_VISIBLE_DEVICES runs on the CPU instead.")


def check_kernels(index: int) -> None:
    """Raise if this build of torch has no kernels for that GPU."""
    card = torch.cuda.get_device_properties(index)
    capability = card.major, card.minor
    built = []
    for name in torch.cuda.get_arch_list():
        if found := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name):
            version = int(found[2]), int(found[3])
            # Compiled kernels serve later cards of their generation. PTX serves all later cards.
            if version <= capability and (found[1] == "compute" or version[0] == card.major):
                return
            built.append(version)
    if not built:  # ROCm names its cards otherwise.
        return
    fix = _OTHER_BUILD if capability < min(built) else "install a newer torch, built for CUDA 12.8 or later"
    raise ReelmillError(
        f"torch {torch.__version__} has no kernels for GPU {index}, {card.name} (compute capability "
        f"{card.major}.{card.minor}). Either {fix}, or leave that card out of CUDA_VISIBLE_DEVICES."
    )


def smallest_gpu_bytes() -> float:
    sizes = [torch.cuda.get_device_properties(index).total_memory for index in range(count_gpus())]
    return min(sizes, default=math.inf)


@contextmanager
def lease(names: Sequence[str], least: int, most: int, folder: Path | None = None) -> Iterator[list[int]]:
    """Hold up to `most` of the named devices, waiting until `least` are free. Yields their indexes."""
    folder = folder or Path(tempfile.gettempdir()) / f"reelmill-gpus-{getpass.getuser()}"
    make_lock_folder(folder, "Set TMPDIR to a folder on a local disk")
    locks = [FileLock(folder / f"{name}.lock") for name in names]
    held: list[int] = []
    try:
        told = False
        while len(held := _take(locks, most)) < least:
            # Holding some while waiting for more would let two runs block each other for ever.
            while held:
                locks[held.pop()].release()
            if not told:
                say(f"Waiting for {pluralize(least, 'free GPU')}: other runs hold the rest.")
                told = True
            time.sleep(random.uniform(0.5, 1.5))
        yield held
    finally:
        for index in held:
            locks[index].release()


def _take(locks: Sequence[BaseFileLock], most: int) -> list[int]:
    held: list[int] = []
    for index, lock in enumerate(locks):
        if len(held) == most:
            break
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        held.append(index)
    return held
