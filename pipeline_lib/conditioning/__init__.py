"""Frame masks, degradations and the other visual conditioning. The names that need torch import it on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from pipeline_lib.conditioning.masks import FrameMask, MaskGenerator

if TYPE_CHECKING:
    from pipeline_lib.conditioning.encode import Degrader
    from pipeline_lib.conditioning.masking import mask_latents, mask_timesteps, masked_loss

__all__ = ["Degrader", "FrameMask", "MaskGenerator", "mask_latents", "mask_timesteps", "masked_loss"]

_LAZY_MODULES = {
    "Degrader": "pipeline_lib.conditioning.encode",
    "mask_latents": "pipeline_lib.conditioning.masking",
    "mask_timesteps": "pipeline_lib.conditioning.masking",
    "masked_loss": "pipeline_lib.conditioning.masking",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
