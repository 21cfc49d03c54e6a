"""The Parquet tables that pass between stages: their columns, their files, and reading them in batches."""

# ruff: noqa: F401

from pipeline_lib.tables.files import (
    FORMAT_VERSION,
    ROW_BYTES,
    check_row_count,
    is_own_table,
    most_rows,
    open_table,
    read_table,
    write_csv,
    write_table,
)
from pipeline_lib.tables.lazy_table import (
    LazyTable,
    Rows,
    SameRows,
    Spill,
    lazy,
    like,
    records_of,
    spilled,
    table_of,
    to_frame,
)
from pipeline_lib.tables.queries import (
    audio_counts,
    bucket_names,
    completed,
    content_ids,
    data_summary,
    first_choices,
    has_captions,
    joined_captions,
    largest_buckets,
    list_rows,
    ranks_among_copies,
    usable_rows,
)
from pipeline_lib.tables.schemas import (
    CAPTION_LISTS,
    CLIPS,
    FILES,
    HAS_AUDIO,
    LATENTS,
    SAMPLES,
    SCORES,
    STAND_IN_CAPTION,
    CaptionFrom,
)

__all__: list[str] = []
