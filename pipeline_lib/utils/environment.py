"""What torch reads from the environment, and where the user's caches are."""

import os
import platform
from pathlib import Path

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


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
