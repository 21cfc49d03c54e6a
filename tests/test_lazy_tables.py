"""Tables that stay on disk, against pandas; and what keeps a rank's memory small."""

import pickle
import tracemalloc
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import Params
from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel.job_dir import JobDir
from pipeline_lib.sampling import epochs
from pipeline_lib.sampling.steps import Position, StepStream
from pipeline_lib.store.keys import distinct_keys, key_array, key_order, may_be_among, places_in
from pipeline_lib.tables import CAPTION_LISTS, lazy_table, open_table, spilled, to_frame, write_table
from pipeline_lib.utils.hashing import digest

SCHEMA = pa.schema({"number": pa.int64(), "text": pa.string(), "captions": CAPTION_LISTS})


def rows_of(count):
    numbers = list(range(count))
    texts = [f"é{each % 4}" for each in numbers]
    return pa.table([numbers, texts, [["c"] * (each % 3) for each in numbers]], SCHEMA)


@given(st.integers(1, 30), st.integers(1, 7), st.data())
def test_any_choice_of_rows_reads_as_from_a_data_frame(count, batch_rows, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_table, "BATCH_ROWS", batch_rows)
        whole = rows_of(count)
        table = spilled((whole[first : first + 4] for first in range(0, count, 4)), SCHEMA)
        frame = to_frame(whole)
        for turn in range(2):
            table = table.assign(**{f"own{turn}": np.arange(len(table)) / 2, "same": "x"})
            frame = frame.assign(**{f"own{turn}": np.arange(len(frame)) / 2, "same": "x"})
            rows = data.draw(st.lists(st.integers(0, max(0, len(frame) - 1)), max_size=40 * bool(len(frame))))
            rows = np.array(sorted(rows) if data.draw(st.booleans()) else rows, np.int64)
            table = table.take(rows)
            frame = frame.take(rows).reset_index(drop=True)
        pd.testing.assert_frame_equal(table.read(), frame)
        cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(frame)), max_size=4))), len(frame)]
        for batch, (first, stop) in zip(table.batches(["number"], cuts), pairwise(cuts), strict=True):
            assert batch["number"].to_dict() == frame["number"][first:stop].to_dict()
        assert table.distinct("text")["number"].tolist() == frame.drop_duplicates("text")["number"].tolist()
        assert table.counts("text").to_dict() == frame["text"].value_counts().to_dict()
        assert table.has("text", "é1", "é2").tolist() == frame["text"].isin(["é1", "é2"]).tolist()


def test_a_table_has_the_same_bytes_however_it_was_put_together(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_table, "BATCH_ROWS", 4)
    schema = SCHEMA.append(pa.field("end", pa.float64()))
    whole = rows_of(19)
    write_table(tmp_path / "a", to_frame(whole).assign(end=np.nan), schema)
    backwards = spilled([whole.take(np.arange(19)[::-1])], SCHEMA)
    write_table(tmp_path / "b", backwards.take(np.arange(19)[::-1]).assign(end=np.full(19, np.nan)), schema)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_damage_in_a_late_row_group_names_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_table, "BATCH_ROWS", 50)
    path = tmp_path / "table.parquet"
    write_table(path, to_frame(rows_of(100)), SCHEMA)
    content = bytearray(path.read_bytes())
    start = pa.parquet.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    content[start : start + 30] = b"\xff" * 30
    path.write_bytes(content)
    table = open_table(path, SCHEMA)
    assert table.head(50)["number"].tolist() == list(range(50))
    with pytest.raises(ReelmillError, match=r"table\.parquet cannot be read .* Run `dvc repro`"):
        table.read()


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["0" * 8, "00000001", "a" * 8]), st.text("0af", min_size=2, max_size=2), st.booleans()
        )
    )
)
def test_keys_that_begin_alike_are_sorted_by_the_rest(parts):
    keys = [start + end * 12 for start, end, _ in parts]
    first = np.array([is_first for *_, is_first in parts], bool)
    expected = sorted(range(len(keys)), key=lambda at: (keys[at], not first[at]))
    assert key_order(key_array(keys), first).tolist() == expected
    assert distinct_keys([key_array(keys[:3]), key_array(keys[3:])]).astype(str).tolist() == sorted(set(keys))


@given(st.lists(st.integers(0, 40), max_size=30), st.lists(st.integers(0, 40), max_size=30))
def test_many_keys_are_found_where_one_at_a_time_would_be(held, wanted):
    held, wanted = sorted(map(digest, held)), list(map(digest, wanted))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline_lib.store.keys._SEARCHED_AT_ONCE", 3)
        places, found = places_in(key_array(held), key_array(wanted))
    assert found.tolist() == [key in held for key in wanted]
    assert may_be_among(key_array(wanted), [key_array(held[:9]), key_array(held[9:])]).tolist() == found.tolist()
    assert places[found].tolist() == [held.index(key) for key in wanted if key in held]


def mixed_stream(samples):
    """Two sources; a third of the samples have two buckets. A batch has one sample, which makes the most batches."""
    rng = np.random.default_rng(0)
    ids = np.repeat(np.sort(rng.integers(2**63, size=samples, dtype=np.uint64)), 1 + (np.arange(samples) % 3 == 0))
    frames = np.where(np.append(False, ids[1:] == ids[:-1]), 1, 9)
    shape = {"resolution": 8, "height": 8, "width": 8, "aspect": "", "batch_size": 1, "keep_prob": 0.5}
    rows = pd.DataFrame({"sample_id": ids, "frames": frames, "source": np.where(ids % 2, "a", "b")} | shape)
    params = Params(
        data={"source": ["a", "b"]},
        buckets={"table": [{"resolution": 8, "frames": 9}, {"resolution": 8, "frames": 1}]},
        train={
            "steps": 8,
            "phases": [{"steps": 4}, {"steps": 4, "bucket_weights": [1, 1], "source_weights": [1, 0.9]}],
        },
    )
    return StepStream(rows, lambda *size: float(np.prod(size)), seed=0), phases_of(params)


def test_the_steps_do_not_depend_on_the_size_of_a_block(monkeypatch):
    def steps():
        stream, phases = mixed_stream(90)
        return [
            [each.rows.tolist() for each in step.batches] for _, step in islice(stream.run(phases, 3, Position()), 99)
        ]

    expected = steps()
    monkeypatch.setattr(epochs, "_BLOCK_ROWS", 4)
    monkeypatch.setattr(lazy_table, "BATCH_ROWS", 7)
    assert steps() == expected


def test_a_rank_maps_its_rows_and_needs_under_50_bytes_for_each_across_epochs_and_phases(tmp_path):
    samples = 600_000
    stream, phases = mixed_stream(samples)
    paths = pa.table({"path": pa.repeat("a long name for a file " * 4, samples)})
    job_dir = JobDir(tmp_path)
    job_dir.submit(print, [(stream, paths)])
    assert len(pickle.dumps((stream, paths))) > 100 * samples

    tracemalloc.start()
    before = pa.total_allocated_bytes()
    try:
        mapped, mapped_paths = job_dir._read_job("job-0")
        steps = [step for _, step in islice(mapped.run(phases, 1, Position(0, samples - 2), 1), 5)]
        peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()
    assert [step.batches[0].epoch for step in steps] == [0, 0, 1, 2, 2]
    assert mapped_paths == paths
    assert 10 * samples < peak < 50 * samples


def test_a_full_temporary_folder_is_named_and_not_the_table_that_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_table, "BATCH_ROWS", 4)
    backwards = spilled([rows_of(19)], SCHEMA).take(np.arange(19)[::-1])
    monkeypatch.setattr("tempfile.TemporaryFile", partial(Path("/dev/full").open, "w+b"))
    with pytest.raises(OSError, match="TMPDIR"):
        write_table(tmp_path / "table.parquet", backwards, SCHEMA)
    assert not list(tmp_path.iterdir())
