"""Find this machine's GPUs, and say what to update when torch cannot use them."""

import math
import re
import warnings

import torch

from pipeline_lib.environment import use_expandable_segments
from pipeline_lib.errors import ReelmillError

_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_OTHER_BUILD = "install torch's build for CUDA 12.6, as pytorch.org/get-started shows"


def count_gpus() -> int:
    """Every use of a GPU begins here. Raises if there is one that torch cannot start."""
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
