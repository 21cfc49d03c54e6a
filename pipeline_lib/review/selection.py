"""Which clips the review page lists, and in which order."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from pipeline_lib.review.catalogue import Shown
from pipeline_lib.tables import SCORES, CaptionFrom

FILTERS: dict[str, Callable[[Shown], bool]] = {
    "all": lambda each: True,
    "in use": lambda each: not each.reason,
    "dropped": lambda each: bool(each.reason),
    "training": lambda each: not each.reason and each.clip["split"] == "train",
    "validation": lambda each: not each.reason and each.clip["split"] == "holdout",
    "edited": lambda each: bool(each.clip.get("edits")),
    "no caption": lambda each: not each.captions,
    "shared caption": lambda each: each.caption_from == CaptionFrom.SHARED,
    "model's caption": lambda each: each.caption_from == CaptionFrom.MODEL,
}


def _score(name: str) -> Callable[[Shown], Any]:
    return lambda each: each.clip[name]


SORTS: dict[str, Callable[[Shown], Any]] = {
    "file": lambda each: 0,
    "length": lambda each: each.clip["end"] - each.clip["start"],
    "loss": lambda each: each.loss and each.loss["ratio"],
    "bucket": lambda each: each.bucket and each.bucket[0] * each.bucket[1] * each.bucket[2],
    "caption length": lambda each: sum(map(len, each.captions)),
    **{name: _score(name) for name in SCORES},
}
"""A clip for which one gives None comes last."""


def matching(clips: Sequence[Shown], shown: str, search: str) -> list[Shown]:
    """Those of a filter in whose path, caption or reason every word is found."""
    found = list(filter(FILTERS[shown], clips))
    for word in search.casefold().split():
        found = [each for each in found if word in each.searched]
    return found


def ordered(clips: list[Shown], sort: str, descending: bool) -> list[Shown]:
    if sort == "file":
        return clips[::-1] if descending else clips
    pairs = list(zip(map(SORTS[sort], clips), clips, strict=True))
    known = sorted((pair for pair in pairs if pair[0] is not None), key=itemgetter(0), reverse=descending)
    return [each for _, each in known] + [each for value, each in pairs if value is None]
