"""Devices, worker processes, and the plugins that train one model on several of them."""

from typing import TYPE_CHECKING

from pipeline_lib.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from pipeline_lib.parallel.parallel_model import ParallelModel
    from pipeline_lib.parallel.ulysses import Ulysses
    from pipeline_lib.parallel.wrap import parallelize

__all__ = ["ParallelModel", "Ulysses", "parallelize"]
__getattr__ = lazy_exports(__name__, ParallelModel="parallel_model", parallelize="wrap", Ulysses="ulysses")
