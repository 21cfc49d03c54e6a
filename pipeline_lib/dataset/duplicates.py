"""Find clips that show the same, however they were encoded or sized, in time that grows with their number.

A fingerprint is a clip's mean thumbnail in each quarter of its length. Those that random projections put in the same
cell are compared, each with a few neighbours. Many projections are tried, so that a true pair is rarely missed.
"""

from collections.abc import Iterator

import numpy as np

QUARTERS = 4
THUMBNAIL = 96
_TABLES = 16
_PROJECTIONS = 7
_NEIGHBOURS = 8
_CELL_PER_LEVEL = 8  # a cell's side, for each level of the distance that is allowed
_ROWS_AT_ONCE = 2**15
_SAME_LENGTH_S = 0.15
_SAME_LENGTH_SHARE = 0.03


def fingerprint(frames: np.ndarray, start: float, end: float) -> np.ndarray:
    """A clip's fingerprint, uint8 [4, 96]. A frame counts for as long as it is shown, so the rate hardly matters."""
    if len(frames) == 1:
        return np.repeat(frames["thumbnail"], QUARTERS, 0)
    edges = np.append(frames["time"], end)
    quarters = np.linspace(start, end, QUARTERS + 1)[:, None]
    shown = (np.minimum(edges[1:], quarters[1:]) - np.maximum(edges[:-1], quarters[:-1])).clip(0)
    return np.rint(shown / shown.sum(1, keepdims=True) @ frames["thumbnail"]).astype(np.uint8)


def distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N] distances between fingerprints [N, 4, 96]. A shift in colour counts for less than a change in motion."""
    difference = first.astype(np.float32) - second
    offset = difference.mean(1, keepdims=True)
    # Where much moves, a frame more or less in a quarter changes more.
    movement = np.minimum(*(np.ptp(each, axis=1).max(1) for each in (first, second)))
    return np.maximum(abs(offset).max((1, 2)) / 2, abs(difference - offset).max((1, 2)) / (0.5 + movement / 40))


def are_alike(
    fingerprints: np.ndarray, seconds: np.ndarray, first: np.ndarray, second: np.ndarray, limit: float
) -> np.ndarray:
    """For each pair of indexes, whether the two clips are of one length and their fingerprints are within `limit`."""
    longer = np.maximum(seconds[first], seconds[second])
    shorter = np.minimum(seconds[first], seconds[second])
    is_same_length = longer - shorter <= np.maximum(_SAME_LENGTH_S, _SAME_LENGTH_SHARE * longer)
    is_same_kind = (shorter > 0) == (longer > 0)  # both videos, or both images
    alike = is_same_length & is_same_kind
    alike[alike] = distance(fingerprints[first[alike]], fingerprints[second[alike]]) <= limit
    return alike


def find_groups(fingerprints: np.ndarray, seconds: np.ndarray, limit: float) -> np.ndarray:
    """For each clip, the lowest index among those that it is joined to by any chain of near-duplicates."""
    groups = np.arange(len(fingerprints))
    for first, second in _candidates(fingerprints, limit):
        apart = groups[first] != groups[second]
        first = first[apart]
        second = second[apart]
        alike = np.zeros(len(first), bool)
        for at in range(0, len(first), _ROWS_AT_ONCE):
            some = slice(at, at + _ROWS_AT_ONCE)
            alike[some] = are_alike(fingerprints, seconds, first[some], second[some], limit)
        groups = joined(groups, first[alike], second[alike])
    return groups


def joined(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Union-find: each item's group, named by its lowest index, after the groups of each pair are merged."""
    groups = groups.copy()
    while (apart := groups[first] != groups[second]).any():
        ends = groups[first[apart]], groups[second[apart]]
        np.minimum.at(groups, np.maximum(*ends), np.minimum(*ends))
        while ((further := groups[groups]) != groups).any():
            groups = further
    return groups


def _candidates(fingerprints: np.ndarray, limit: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of indexes that are worth comparing, by locality-sensitive hashing."""
    if len(fingerprints) < 2:
        return
    rng = np.random.default_rng(0)
    flat = fingerprints.reshape(len(fingerprints), QUARTERS * THUMBNAIL)
    cell = _CELL_PER_LEVEL * max(limit, 2)
    for _ in range(_TABLES):
        # Whole numbers, so that every machine gets the same sums.
        directions = rng.choice(np.array([-1, 1], np.float32), (flat.shape[1], _PROJECTIONS + 1))
        offsets = rng.random(_PROJECTIONS)
        multipliers = rng.integers(2**40, size=_PROJECTIONS)
        cells = np.empty(len(flat), np.int64)
        along = np.empty(len(flat), np.float32)  # by which the clips of a cell are sorted
        for at in range(0, len(flat), _ROWS_AT_ONCE):
            some = slice(at, at + _ROWS_AT_ONCE)
            projected = flat[some].astype(np.float32) @ directions / np.float32(flat.shape[1] ** 0.5)
            cells[some] = np.floor(projected[:, 1:] / cell + offsets).astype(np.int64) @ multipliers
            along[some] = projected[:, 0]
        order = np.lexsort((along, cells))
        cells = cells[order]
        along = along[order]
        for step in range(1, _NEIGHBOURS + 1):
            near = (cells[:-step] == cells[step:]) & (along[step:] - along[:-step] < cell / 2)
            yield order[:-step][near], order[step:][near]
