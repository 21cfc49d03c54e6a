"""Many keys as one array, which takes a quarter of the memory of as many strings."""

from collections.abc import Iterable

import numpy as np

from pipeline_lib.randomness import scramble
from pipeline_lib.store.pack import ENTRY
from pipeline_lib.utils.arrays import opens_run, stands_alone

KEY = ENTRY["key"]
_SEARCHED_AT_ONCE = 2048
_HASHED_AT_ONCE = 2**14


def key_array(keys: Iterable[str] | np.ndarray) -> np.ndarray:
    return keys.astype(KEY, copy=False) if isinstance(keys, np.ndarray) else np.fromiter(keys, KEY)


def key_order(keys: np.ndarray, first: np.ndarray | None = None) -> np.ndarray:
    """The indexes that sort the keys. Of equal ones, those go first for which `first` is true.

    Numbers sort many times faster than texts, so whole keys are compared only where they begin alike.
    """
    beginnings = keys.astype("S8").view(">u8").astype(np.uint64)
    order = np.argsort(beginnings)
    tied = np.flatnonzero(~stands_alone(opens_run(beginnings[order])))
    rows = np.sort(order[tied])
    order[tied] = rows[np.lexsort((keys[rows],) if first is None else (~first[rows], keys[rows]))]
    return order


def distinct_keys(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The keys of all parts, sorted, each once."""
    keys = np.concatenate([np.empty(0, KEY), *parts])
    keys = keys[key_order(keys)]
    return keys[opens_run(keys)]


def places_in(held: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each key: its first place among the sorted `held` ones, and whether it is there at all."""
    if not len(held):
        return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
    if len(keys) <= _SEARCHED_AT_ONCE:
        places = np.minimum(np.searchsorted(held, keys), len(held) - 1)
        return places, held[places] == keys
    # In sorted order, each few keys lie within a stretch of `held` that the CPU's cache has room for.
    places = np.empty(len(keys), np.int64)
    found = np.empty(len(keys), bool)
    order = key_order(keys)
    for first in range(0, len(keys), _SEARCHED_AT_ONCE):
        some = order[first : first + _SEARCHED_AT_ONCE]
        wanted = keys[some]
        low, high = np.minimum(np.searchsorted(held, wanted[[0, -1]]), len(held) - 1)
        within, found[some] = places_in(held[low : high + 1], wanted)
        places[some] = low + within
    return places, found


def may_be_among(keys: np.ndarray, key_sets: Iterable[np.ndarray]) -> np.ndarray:
    """True for each key that is in any set. They are compared by 64 bits, so very rarely it is true for another."""
    numbers = _as_numbers(keys)
    order = np.argsort(numbers)
    numbers = numbers[order]
    found = np.zeros(len(keys), bool)
    for key_set in filter(len, key_sets):
        held = np.sort(_as_numbers(key_set))
        found |= held.take(np.searchsorted(held, numbers), mode="clip") == numbers
    among = np.empty_like(found)
    among[order] = found
    return among


def _as_numbers(keys: np.ndarray) -> np.ndarray:
    words = keys.view("<u8").reshape(-1, 4)
    numbers = np.empty(len(keys), np.uint64)
    for first in range(0, len(keys), _HASHED_AT_ONCE):
        numbers[first : first + _HASHED_AT_ONCE] = scramble(*words[first : first + _HASHED_AT_ONCE].T)
    return numbers
