"""Helpers for sorted NumPy arrays."""

import numpy as np


def is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def cuts_between(groups: np.ndarray, size: int) -> list[int]:
    """The bounds of batches of about `size` items that keep equal values of the sorted `groups` together."""
    return [*(np.unique(np.searchsorted(groups, groups[::size])).tolist() or [0]), len(groups)]


def opens_run(values: np.ndarray) -> np.ndarray:
    """Whether each value is the first, or differs from the one before it."""
    opens = np.ones(len(values), bool)
    opens[1:] = values[1:] != values[:-1]
    return opens


def stands_alone(opens: np.ndarray) -> np.ndarray:
    """Whether each item is the only one of its run, from whether each opens a run."""
    return opens & np.roll(opens, -1)
