"""From files to clips, each in the training or the held-out split."""

import numpy as np
import pandas as pd

from pipeline_lib.console import count, listing, say
from pipeline_lib.randomness import Purpose, ids_of, uniform


def curate(files: pd.DataFrame, holdout: float, seed: int) -> pd.DataFrame:
    """The clips table: each usable file, whole."""
    usable = files[files["status"] == "ok"]
    held, borrowed = held_out(ids_of(usable["sha256"]), holdout, seed)
    say(f"{count(len(usable), 'clip')}: {np.sum(~held):,} to train on, {np.sum(held):,} held out")
    if borrowed.any() and held.any():
        side, names = "held-out" if held[borrowed][0] else "training", usable["path"][borrowed].tolist()
        reason = "it goes back once a file is added that belongs there"
        say(f"With so few files, none fell to the {side} split, so it borrows:{listing(names[:1], [reason], '')}")
    return usable.assign(start=0.0, end=usable["duration"], kept=True, split=np.where(held, "holdout", "train"))


def held_out(content_ids: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Which sources are held out, and which are only borrowed by their side.

    Each source's own bytes decide its side, so adding, renaming or copying files moves none. But in a set
    so small that one side would be empty, that side borrows the source nearest to the line.
    """
    draws = uniform(content_ids, seed, Purpose.SPLIT)
    held = own = draws < share
    if own.all():
        held = draws < draws.max()
    elif share > 0 and not own.any() and draws.min() < draws.max():
        held = draws == draws.min()
    return held, held != own
