"""The names of stored items. A key covers all that decides an item's numbers, and nothing else."""

import math

from pipeline_lib.utils.hashing import digest
from pipeline_lib.window import ON_SHOW, Window

# Raise one when a change to the code gives other numbers for the same input.
LATENT_RECIPE = 1
TEXT_RECIPE = 1


def latent_key(sha256: str, window: Window, encoder: str) -> str:
    """`encoder` stands for the VAE's bytes and `extract.precision`."""
    frames = [window.unit, float(window.start), float(window.step), int(window.frames)]
    crop = [list(map(int, window.crop))] if any(window.crop) else []
    # Each is left out where it changes nothing, so that what was stored without it is found.
    timing = [{"until": float(window.until)}] if window.until not in (ON_SHOW, math.inf) else []
    corrections = [window.corrections] if window.corrections else []
    size = int(window.height), int(window.width)
    return digest("latent", LATENT_RECIPE, sha256, frames, *size, encoder, *crop, *timing, *corrections)


def text_key(caption: str, encoder: str) -> str:
    """`encoder` stands for the bytes of the text model and tokenizer, the length and `extract.precision`."""
    return digest("text", TEXT_RECIPE, caption, encoder)
