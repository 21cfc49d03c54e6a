"""The columns of the tables that pass between stages."""

import math
from typing import Any

import pyarrow as pa

from pipeline_lib.window import CROP_COLUMNS, ON_SHOW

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
DEFAULTS: dict[str, Any] = {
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
