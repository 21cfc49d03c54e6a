"""What several stages ask of the tables."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.console import LISTED, listing
from pipeline_lib.randomness import ids_of
from pipeline_lib.tables.lazy_table import LazyTable, Rows, SameRows, lazy, like
from pipeline_lib.tables.schemas import CAPTION_LISTS, DEFAULTS
from pipeline_lib.utils.arrays import is_sorted, opens_run, stands_alone

_SHAPE = ["frames", "height", "width"]


def completed(rows: SameRows, schema: pa.Schema) -> SameRows:
    """The rows, with a default in each column of the schema that older tables lack."""
    return rows.assign(**{name: DEFAULTS[name] for name in schema.names if name in DEFAULTS and name not in rows})


def has_captions(rows: Rows) -> np.ndarray:
    if isinstance(rows, LazyTable):
        return rows.compute(has_captions, ["captions"])
    return np.asarray(pc.list_value_length(pa.array(rows["captions"], CAPTION_LISTS))) > 0


def joined_captions(rows: pd.DataFrame) -> pd.Series:
    """Each row's captions as one text."""
    lists = pa.array(rows["captions"], CAPTION_LISTS)
    return pd.Series(pd.array(pc.binary_join(lists, pa.scalar("\n", pa.large_string())), "str"), rows.index)


def content_ids(rows: LazyTable) -> np.ndarray:
    """The first 64 bits of each row's SHA-256."""
    return rows.compute(lambda batch: ids_of(batch["sha256"].tolist()), ["sha256"])


def ranks_among_copies(clips: LazyTable, content: np.ndarray, start: np.ndarray) -> np.ndarray:
    """For each clip, how many with its `content` and `start` come before it, by their captions and then their names."""
    order = np.lexsort((start, content))
    opens = opens_run(content[order]) | opens_run(start[order])
    is_copy = ~stands_alone(opens)
    rows = order[is_copy]
    groups = opens[is_copy].cumsum()
    copies = clips.take(rows)
    ranks = np.zeros(len(clips), np.int64)
    for batch in copies.batches(["captions", "source", "path", "end"], copies.cuts_between(groups)):
        batch = batch.assign(group=groups[batch.index], text=joined_captions(batch))
        ordered = batch[["group", "text", "source", "path", "end"]].sort_values(
            ["group", "text", "source", "path", "end"]
        )
        ranks[rows[ordered.index]] = ordered.groupby("group").cumcount()
    return ranks


def usable_rows(latents: SameRows, split: str) -> SameRows:
    """The encoded rows of one split, in an order that comes from content alone."""
    table = lazy(latents)
    rows = table.filter(table.has("status", "ok") & table.has("split", split))
    ids = rows["sample_id"].to_numpy()
    choices = rows["choice"].to_numpy()
    is_in_order = is_sorted(ids) and (opens_run(ids)[1:] | (np.diff(choices) >= 0)).all()  # as `plan` writes them
    return like(latents, rows if is_in_order else rows.take(np.lexsort((choices, ids))))


def largest_buckets(latents: Rows, split: str) -> LazyTable:
    """One row per sample: the largest of its buckets that was encoded."""
    return first_choices(usable_rows(lazy(latents), split))


def first_choices(rows: LazyTable) -> LazyTable:
    """Each sample's first of `usable_rows`."""
    return rows.filter(opens_run(rows["sample_id"].to_numpy()))


def data_summary(latents: Rows) -> dict[str, Any]:
    """Counts for a model card. It holds no name or caption."""
    latents = lazy(latents)
    rows = usable_rows(latents, "train")
    trained = first_choices(rows)
    batches = rows.batches(["sample_id", "keep_prob", *_SHAPE], rows.cuts_between(rows["sample_id"].to_numpy()))
    shapes = pd.concat(map(_expected_samples, batches)).groupby(level=_SHAPE).sum()[::-1]
    return {
        "files": len(trained.distinct("source", "path")),
        "samples": len(trained),
        "stills": int(trained.has("frames", 1).sum()),
        "held_out_samples": len(largest_buckets(latents, "holdout")),
        "shapes": [
            [*map(int, shape), round(size, 1)]
            for shape, size in shapes.sort_values(ascending=False, kind="stable").items()
        ],
    }


def _expected_samples(rows: pd.DataFrame) -> pd.Series:
    """Of each shape: the chance of falling as far as a bucket, times that of staying in it."""
    stays = rows["keep_prob"].where(rows.duplicated("sample_id", keep="last"), 1)
    arrives = (1 - stays).groupby(rows["sample_id"]).cumprod().groupby(rows["sample_id"]).shift(fill_value=1)
    return (stays * arrives).groupby([rows[name] for name in _SHAPE]).sum()


def audio_counts(latents: Rows) -> dict[str, int]:
    """How many windows have sound, under HAS_AUDIO, and how many lack it for each reason."""
    table = lazy(latents)
    windows = table.filter(~table.has("audio", "") & table.has("status", "ok")).distinct("sample_id")
    return {cause: int(number) for cause, number in windows["audio"].value_counts().items()}


def bucket_names(rows: pd.DataFrame) -> list[str]:
    return [f"{height}×{width}×{frames}" for height, width, frames in rows[["height", "width", "frames"]].to_numpy()]


def list_rows(rows: LazyTable, full_list: str) -> str:
    """The first few rows' paths with their reasons, as `listing` gives them."""
    first = rows.head(LISTED).read(["path", "reason"])
    return listing(first["path"].array, first["reason"].array, full_list, len(rows))
