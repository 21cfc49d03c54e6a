"""Set up torch and the libraries that diffusers imports before they load, and find the user's caches."""

import atexit
import gc
import importlib
import logging
import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
SAME_PATHS = "Every node needs the project, the store, the footage and this Python environment at the same paths"
# These shape how workers run; none is a secret or belongs to one machine.
_SHARED_VARIABLES = ("NCCL_", "GLOO_", "TORCH", "PYTORCH_", "TRITON_", "OMP_", "HF_HOME", "HF_HUB_", "REELMILL_")


def shared_variables() -> dict[str, str]:
    """What workers on other nodes are given of this process's environment, since ssh and Ray pass on nothing."""
    return {name: value for name, value in os.environ.items() if name.startswith(_SHARED_VARIABLES)}


def tune_garbage_collection() -> None:
    """For a process of our own, before it imports torch, whose many objects cost two seconds with the defaults."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # Or exiting would search them all for garbage.


def use_expandable_segments() -> None:
    """Make expandable segments the default of torch's CUDA allocator. It has no effect once CUDA has started.

    Every bucket is planned to fill the VRAM, each with tensors of its own sizes. Fixed segments soon fragment then.
    """
    is_wsl = "microsoft" in platform.release().lower()  # whose drivers before R615 fail at it: pytorch#192330
    is_set = any(name in os.environ for name in _ALLOCATOR_VARIABLES)
    if platform.system() == "Linux" and not is_wsl and not is_set:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def user_cache() -> Path:
    """The folder for what belongs to no one project, and can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reelmill"


def import_bitsandbytes_offline() -> None:
    """Before diffusers does. On some CPUs it would fetch a 4-bit kernel from the hub and run it, in every rank."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:  # transformers needs it.
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
