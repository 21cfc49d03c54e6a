"""From files to clips, each in the training or the held-out split."""

import numpy as np
import pandas as pd

from pipeline_lib.console import count, say
from pipeline_lib.randomness import Purpose, ids_of, uniform


def curate(files: pd.DataFrame, holdout: float, seed: int) -> pd.DataFrame:
    """The clips table: each usable file, whole."""
    usable = files[files["status"] == "ok"]
    held = held_out(ids_of(usable["sha256"]), holdout, seed)
    say(f"{count(len(usable), 'clip')}: {np.sum(~held):,} to train on, {np.sum(held):,} held out")
    return usable.assign(start=0.0, end=usable["duration"], kept=True, split=np.where(held, "holdout", "train"))


def held_out(content_ids: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Each source's own bytes decide its side, so adding, renaming or copying files moves none.

    The exception is a set so small that one side would be empty. It borrows the source nearest to the
    line, until a file arrives that belongs there.
    """
    draws = uniform(content_ids, seed, Purpose.SPLIT)
    held = draws < share
    if held.all():
        return draws < draws.max()
    if share > 0 and not held.any() and draws.min() < draws.max():
        return draws == draws.min()
    return held
