"""The Parquet tables that pass between stages. Equal rows give equal bytes."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.fileio import atomic, check_format, write_text
from pipeline_lib.window import CROP_COLUMNS, ON_SHOW

FORMAT_VERSION = 2
_ROWS_AT_ONCE = 2**17
_VERSION_KEY = b"reelmill.format_version"

_TEXT = pa.string()
_INT = pa.int64()
_FLOAT = pa.float64()
_ORIGIN = {"source": _TEXT, "path": _TEXT, "sha256": _TEXT}
_STATUS = {"status": _TEXT, "reason": _TEXT}
CAPTION_LISTS = pa.list_(pa.large_string())  # A `string` column holds 2 GiB, which a million clips' captions can fill.
_CAPTIONS = {"captions": CAPTION_LISTS}
_PICTURE = {"is_image": pa.bool_(), "width": _INT, "height": _INT, "frames": _INT}
_READING = {"period": _FLOAT, "corrections": _TEXT}  # see `MediaInfo`
_EXTRA_INPUTS = {"extra_inputs": _TEXT}  # JSON; see `ExtraInputs`
_CROP = dict.fromkeys(CROP_COLUMNS, pa.int32())  # black bars, in displayed pixels
SCORES = ("motion", "sharpness", "highlights", "shadows")
_SAMPLE = {
    **_ORIGIN,
    **_CAPTIONS,
    "split": _TEXT,
    "clip_id": pa.uint64(),
    "sample_id": pa.uint64(),
    "choice": _INT,  # 0 is the sample's largest bucket
    "unit": _TEXT,  # of start and step: "seconds" or "frames"
    "start": _FLOAT,
    "step": _FLOAT,
    "resolution": _INT,
    "frames": _INT,
    "height": _INT,
    "width": _INT,
    "aspect": _TEXT,
    "batch_size": _INT,
    "keep_prob": _FLOAT,
    "crop_loss": _FLOAT,  # share of the picture that the bucket's shape removes
    **_CROP,
    "until": _FLOAT,  # see `Window`
    "corrections": _TEXT,
    **_EXTRA_INPUTS,
}

# A file has one row, or one for each part of it that a manifest names.
FILES = pa.schema(
    {
        **_ORIGIN,
        **_STATUS,
        **_PICTURE,
        "duration": _FLOAT,
        **_CAPTIONS,
        "start": _FLOAT,
        "end": _FLOAT,
        "repeats": _INT,
        **_READING,
        **_EXTRA_INPUTS,
    }
)
CLIPS = pa.schema(
    {
        **_ORIGIN,
        "start": _FLOAT,
        "end": _FLOAT,
        "kept": pa.bool_(),
        "reason": _TEXT,
        "split": _TEXT,
        **_PICTURE,  # after the crop
        **_CAPTIONS,
        "first_frame": _INT,
        "repeats": _INT,
        **_CROP,
        **dict.fromkeys(SCORES, _FLOAT),
        "duplicate_of": _TEXT,
        "caption_from": _TEXT,  # a `CaptionFrom`
        **_READING,
        **_EXTRA_INPUTS,
    }
)
SAMPLES = pa.schema(_SAMPLE)
# `audio` is HAS_AUDIO, or why a window has no sound. It is empty for an image, and for a model without sound.
LATENTS = pa.schema({**_SAMPLE, "latent_key": _TEXT, "text_keys": pa.list_(_TEXT), **_STATUS, "audio": _TEXT})
HAS_AUDIO = "ok"


STAND_IN_CAPTION = "(caption to be written)"
"""How a caption begins that a forecast counts on, and `caption` has yet to write. No stage's table holds one."""


class CaptionFrom:
    """The values of a clip's `caption_from`."""

    FILE = ""  # its sidecar, manifest or data.default_caption; also where it has no caption
    SHARED = "shared"  # the same, where that is the caption of several scenes
    EDITS = "edits"
    MODEL = "model"


# What each column that earlier tables lack is for a whole, uncropped file.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("clip_id", "first_frame", *CROP_COLUMNS), 0),
    **dict.fromkeys(("start", "end", *SCORES), math.nan),
    "repeats": 1,
    "duplicate_of": "",
    "caption_from": "",
    "period": 0.0,
    "corrections": "",
    "until": ON_SHOW,
    "extra_inputs": "",
    "audio": "",
}


def completed(rows: pd.DataFrame, schema: pa.Schema) -> pd.DataFrame:
    """The rows, with a default in each column of the schema that older tables lack."""
    return rows.assign(**{name: _DEFAULTS[name] for name in schema.names if name in _DEFAULTS and name not in rows})


def write_table(path: Path, rows: pd.DataFrame, schema: pa.Schema) -> None:
    rows = completed(rows, schema)
    schema = schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
    with atomic(path) as partial, pq.ParquetWriter(partial, schema) as writer:
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = pa.Table.from_pandas(rows[first : first + _ROWS_AT_ONCE], schema, preserve_index=False)
            writer.write_table(some.combine_chunks())


def read_table(path: Path, schema: pa.Schema, leave_out: Collection[str] = ()) -> pd.DataFrame:
    schema = pa.schema(field for field in schema if field.name not in leave_out)
    try:
        with pq.ParquetFile(path) as file:
            version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY, b"0").decode()
            check_format(path, FORMAT_VERSION if version == "1" else version, FORMAT_VERSION)
            table = file.read([name for name in schema.names if name in file.schema_arrow.names], use_threads=False)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise ReelmillError(f"{path} cannot be read ({first_line(error)}). Run `dvc repro`.") from error
    if "captions" in table.column_names:  # Earlier releases wrote them as `string`.
        captions = table["captions"].cast(CAPTION_LISTS)
        table = table.set_column(table.column_names.index("captions"), "captions", captions)
    return completed(to_frame(table), schema)[schema.names]


def to_frame(table: pa.Table) -> pd.DataFrame:
    """A DataFrame whose lists stay in Arrow's form: a million captions as Python objects take far more memory."""
    return table.to_pandas(
        types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_list(kind) else None, split_blocks=True
    )


def records_of(rows: pd.DataFrame, schema: pa.Schema) -> list[dict[str, Any]]:
    """Each row as a dict of plain values, with None for NaN."""
    return list(pa.Table.from_pandas(rows, schema, preserve_index=False).to_pylist())


def table_of(records: list[dict[str, Any]], schema: pa.Schema) -> pd.DataFrame:
    return to_frame(pa.Table.from_pylist(records, schema))


def is_own_table(schema: pa.Schema) -> bool:
    return _VERSION_KEY in (schema.metadata or {})


def has_captions(rows: pd.DataFrame) -> np.ndarray:
    return np.asarray(pc.list_value_length(pa.array(rows["captions"], CAPTION_LISTS))) > 0


def joined_captions(rows: pd.DataFrame) -> pd.Series:
    """Each row's captions as one text."""
    lists = pa.array(rows["captions"], CAPTION_LISTS)
    return pd.Series(pd.array(pc.binary_join(lists, pa.scalar("\n", pa.large_string())), "str"), rows.index)


def usable_rows(latents: pd.DataFrame, split: str) -> pd.DataFrame:
    """The encoded rows of one split, in an order that comes from content alone."""
    rows = latents[(latents["status"] == "ok") & (latents["split"] == split)]
    return rows.sort_values(["sample_id", "choice"], ignore_index=True)


def largest_buckets(latents: pd.DataFrame, split: str) -> pd.DataFrame:
    """One row per sample: the largest of its buckets that was encoded."""
    return usable_rows(latents, split).drop_duplicates("sample_id")


def data_summary(latents: pd.DataFrame) -> dict[str, Any]:
    """Counts for a model card. It holds no name or caption."""
    trained = largest_buckets(latents, "train")
    validation = largest_buckets(latents, "holdout")
    rows = usable_rows(
        latents[["status", "split", "sample_id", "choice", "keep_prob", "frames", "height", "width"]], "train"
    )
    # The expected samples of each shape: the chance of falling as far as a bucket, times that of staying in it.
    stays = rows["keep_prob"].where(rows.duplicated("sample_id", keep="last"), 1)
    arrives = (1 - stays).groupby(rows["sample_id"]).cumprod().groupby(rows["sample_id"]).shift(fill_value=1)
    shapes = (stays * arrives).groupby([rows["frames"], rows["height"], rows["width"]]).sum()[::-1]
    return {
        "files": len(trained.drop_duplicates(["source", "path"])),
        "samples": len(trained),
        "stills": int((trained["frames"] == 1).sum()),
        "held_out_samples": len(validation),
        "shapes": [
            [*map(int, shape), round(size, 1)]
            for shape, size in shapes.sort_values(ascending=False, kind="stable").items()
        ],
    }


def audio_counts(latents: pd.DataFrame) -> dict[str, int]:
    """How many windows have sound, under HAS_AUDIO, and how many lack it for each reason."""
    windows = latents[["sample_id", "audio"]][(latents["audio"] != "") & (latents["status"] == "ok")]
    return {
        cause: int(number) for cause, number in windows.drop_duplicates("sample_id")["audio"].value_counts().items()
    }


def bucket_names(rows: pd.DataFrame) -> list[str]:
    return [f"{height}×{width}×{frames}" for height, width, frames in rows[["height", "width", "frames"]].to_numpy()]


def write_csv(path: Path, numbers: pd.DataFrame) -> None:
    """Write a CSV for `dvc plots`, which reads no Parquet."""
    write_text(path, numbers.to_csv(index=False, float_format="%.6g", lineterminator="\n"))
