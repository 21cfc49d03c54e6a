"""Training. One step, from batch to update, is `trainer.py` and `loss.py`; `run.py` is where a stage enters."""

from typing import TYPE_CHECKING

from pipeline_lib.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from pipeline_lib.training.dataset import LatentDataset

__all__ = ["LatentDataset"]
__getattr__ = lazy_exports(__name__, LatentDataset="dataset")
