"""Keep the libraries that diffusers imports from going to the network."""

import importlib
import logging
import sys
from importlib.util import find_spec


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
