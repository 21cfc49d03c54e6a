"""Open a located model as its family."""

import importlib
import logging
import sys
from collections.abc import Callable
from importlib.util import find_spec

from pipeline_lib.console import prepare_bars
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.protocols import Family


def families() -> dict[str, Callable[[LocatedModel], Family]]:
    import_bitsandbytes_offline()
    prepare_bars()  # before the libraries show any of theirs
    # Here, since diffusers takes seconds to import, and a process that only starts workers needs none of it.
    from pipeline_lib.models.cogvideox.model import CogVideoXFamily
    from pipeline_lib.models.scratch.model import ScratchFamily
    from pipeline_lib.models.wan.model import WanFamily

    return {"scratch": ScratchFamily, "wan": WanFamily, "cogvideox": CogVideoXFamily}


def open_family(model: LocatedModel) -> Family:
    """Loads no weights until a part is asked for."""
    return families()[model.spec.family](model)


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
