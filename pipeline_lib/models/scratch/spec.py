"""The scratch family's rules, and the constants of its codec and text encoder."""

from pipeline_lib.config.schema import Scratch
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.models.wan.spec import BLOCK_LAYERS

# These name the built-in parts in store keys: a part that gives other numbers needs another name.
CODEC_NAME = "builtin-dct-1"
TEXT_ENCODER_NAME = "builtin-words-1"

FRAME_STRIDE, PIXEL_STRIDE = 4, 8
TEXT_LENGTH, TEXT_DIM = 16, 64

# Constants, since numbers fitted to the data would let one new clip change every latent. One scale serves
# all channels: with one each, the faint ones count as much as the picture, and motion is not learned.
_LATENTS_MEAN = (-0.7, 0.0, 0.0, 0.0) * 3
_LATENTS_STD = (0.18,) * 12

# A caption says something new about motion only under heavy noise. At 5, some seeds learn it far later.
_SHIFT = 10.0


def scratch_spec(size: Scratch) -> ModelSpec:
    return ModelSpec(
        family="scratch",
        frame_stride=FRAME_STRIDE,
        pixel_stride=PIXEL_STRIDE,
        latents_mean=_LATENTS_MEAN,
        latents_std=_LATENTS_STD,
        text_length=TEXT_LENGTH,
        text_dim=TEXT_DIM,
        patch=2,
        layers=size.layers,
        width=size.heads * size.head_dim,
        ffn_dim=size.ffn_dim,
        max_positions=1024,
        block_layers=BLOCK_LAYERS,
        shift=_SHIFT,
        guidance=2.0,
    )
