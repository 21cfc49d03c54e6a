"""Frame masks, degradations and the other visual conditioning. The names that need torch import it on first use."""

from typing import TYPE_CHECKING

from pipeline_lib.conditioning.masks import FrameMask, MaskGenerator
from pipeline_lib.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from pipeline_lib.conditioning.encode import Degrader
    from pipeline_lib.conditioning.masking import mask_latents, mask_timesteps, masked_loss

__all__ = ["Degrader", "FrameMask", "MaskGenerator", "mask_latents", "mask_timesteps", "masked_loss"]
__getattr__ = lazy_exports(
    __name__, Degrader="encode", mask_latents="masking", mask_timesteps="masking", masked_loss="masking"
)
