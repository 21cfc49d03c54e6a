"""The train/validation split. Clips of one source video, and copies of each other, share a side."""

import numpy as np
import pandas as pd

from pipeline_lib.dataset.duplicates import joined
from pipeline_lib.randomness import Purpose, uniform
from pipeline_lib.tables import Rows, content_ids, lazy


def source_ids(clips: Rows, copy_of: np.ndarray, seed: int) -> np.ndarray:
    """For each clip, the content id that decides its side. `copy_of` is the row of a clip that is like it, or its own.

    Of the files that belong together it is the one least likely to go to validation, so that a new copy never takes a
    file out of training.
    """
    clips = lazy(clips)
    rows = np.arange(len(clips))
    ids = content_ids(clips)
    groups = joined(rows, rows, copy_of)
    groups = joined(groups, rows, _first_of_each(ids))
    is_image = clips["is_image"]
    if is_image.any() and not is_image.all():  # A Live Photo is an image and a video of one name.
        names = clips.compute(_stem_hashes, ["source", "path"])
        is_pair = (is_image.groupby(names).transform("nunique") > 1).to_numpy()
        groups = joined(groups, rows[is_pair], _first_of_each(names)[is_pair])
    order = np.argsort(uniform(ids, seed, Purpose.SPLIT), kind="stable")
    deciding = np.zeros(len(clips), np.int64)
    np.maximum.at(deciding, groups[order], rows)
    return ids[order][deciding[groups]]


def validation_split(
    ids: np.ndarray, share: float, seed: int, most: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Which sources are for validation, and which are only borrowed by their side.

    Each source's own bytes decide its side, so adding, renaming or copying files moves none. But in a set
    so small that one side would be empty, that side borrows the source nearest to the threshold.

    Beyond `most` sources the threshold falls. So a new file can move one into training, but none out of it.
    """
    values = uniform(ids, seed, Purpose.SPLIT)
    own = values < share
    if most and len(distinct := np.unique(values[own])) > most:
        own = values < distinct[most]
    is_validation = own
    if not len(own):
        return own, own
    if own.all():
        is_validation = values < values.max()
    elif share > 0 and not own.any() and values.min() < values.max():
        is_validation = values == values.min()
    return is_validation, is_validation != own


def _stem_hashes(clips: pd.DataFrame) -> pd.Series:
    stems = clips["source"] + "/" + clips["path"].str.replace(r"\.[^./]*$", "", regex=True).str.lower()
    return pd.util.hash_pandas_object(stems, index=False)


def _first_of_each(values: np.ndarray) -> np.ndarray:
    """For each index, the first that holds the same value."""
    return np.flatnonzero(~pd.Index(values).duplicated())[pd.factorize(values)[0]]
