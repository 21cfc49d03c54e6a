import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.config.schema import Bucket, Buckets
from pipeline_lib.sampling.plan import clip_buckets, plan_samples
from pipeline_lib.sampling.shapes import Grid, bucket_size
from pipeline_lib.tables import CLIPS, completed
from pipeline_lib.utils.hashing import digest

GRID = Grid(frame_multiple=4, size_multiple=16)


def clips_of(*shapes):
    """From (height, width, frames, fps); a still has no rate."""
    rows = [
        {"path": f"{number}.mp4", "sha256": digest(number), "height": height, "width": width, "frames": frames}
        | {"is_image": not fps, "end": frames / fps if fps else 0.0, "captions": ["text"]}
        for number, (height, width, frames, fps) in enumerate(shapes)
    ]
    return pd.DataFrame(rows).assign(source="raw", start=0.0, kept=True, split="train")


def buckets_of(*rows, **settings):
    table = [Bucket(**dict(zip(("resolution", "frames", "keep_prob"), row, strict=False))) for row in rows]
    return Buckets(table=table, **settings)


def choices(plan, path="0.mp4"):
    rows = plan.samples[plan.samples.path == path]
    return list(rows[rows.start == 0][["resolution", "frames"]].itertuples(index=False, name=None))


def test_the_native_sizes_of_wan_can_be_reached():
    assert bucket_size(632, "16:9", 16) == (480, 832)
    assert bucket_size(960, "9:16", 16) == (1280, 720)
    assert bucket_size(632, "1:1", 16) == (624, 624)


def test_clips_that_lose_over_half_their_pixels_are_counted_and_the_presets_keep_standard_definition():
    clips = clips_of((480, 720, 99, 30), (480, 640, 99, 30), (1080, 1920, 99, 30), (480, 854, 99, 30))
    table = PRESETS["wan-1.3b"]["buckets.table"]
    for rows, losing in ((table, 1), ([row for row in table if row["resolution"] != 480], 3)):
        buckets = Buckets(table=rows, fps=16)
        plan = plan_samples(clips, buckets, GRID)
        assert [number for note, number in plan.notes.items() if "half their pixels" in note] == [losing]
        shown = clip_buckets(completed(clips, CLIPS), buckets, GRID).drop(columns="reason")
        assert len(shown.merge(plan.samples[plan.samples["choice"] == 0]).drop_duplicates("clip_id")) == 4


def test_a_clip_takes_the_largest_bucket_that_it_fills():
    clips = clips_of((128, 128, 17, 8), (128, 128, 16, 8), (127, 127, 17, 8), (256, 256, 1, None), (256, 256, 3, 8))
    plan = plan_samples(clips, buckets_of((64, 17), (128, 9), (256, 1), (128, 17), (64, 1)), GRID)
    assert [choices(plan, path) for path in clips.path] == [[(128, 17)], [(128, 9)], [(64, 17)], [(256, 1)], [(256, 1)]]
    assert [number for note, number in plan.notes.items() if "one image" in note] == [1]


def test_videos_that_can_fall_to_a_still_are_counted():
    plan = plan_samples(clips_of((64, 64, 9, 8), (64, 64, 1, None)), buckets_of((64, 9, 0.3), (64, 1)), GRID)
    assert [number for note, number in plan.notes.items() if "keep_prob" in note] == [1]


def test_only_buckets_that_a_clip_can_land_in_are_listed():
    table = buckets_of((128, 9, 0.5), (96, 9, 0), (64, 9, 1), (32, 9, 1), (32, 5, 0))
    plan = plan_samples(clips_of((128, 128, 9, 8), (32, 32, 5, 8)), table, GRID)
    assert choices(plan) == [(128, 9), (64, 9)]
    assert choices(plan, "1.mp4") == [(32, 5)]


def test_a_long_clip_gives_windows_spread_over_it_by_time_or_by_interval():
    clips = clips_of((64, 128, 300, 30))
    by_time = plan_samples(clips, buckets_of((32, 9), max_windows=3), GRID).samples.sort_values("start")
    assert (by_time.start * 8).tolist() == [0, 27, 63]
    assert set(zip(by_time.unit, by_time.step, strict=True)) == {("seconds", 1 / 8)}
    by_count = plan_samples(clips, buckets_of((32, 9), frame_interval=16), GRID).samples.sort_values("start")
    assert list(zip(by_count.unit, by_count.start, by_count.step, strict=True)) == [
        ("frames", 0, 16),
        ("frames", 144, 16),
    ]


def test_crop_loss_is_the_share_of_the_picture_that_is_cut():
    plan = plan_samples(clips_of((64, 256, 1, None)), buckets_of((64, 1), aspect_ratios=["1:1"]), GRID)
    assert plan.samples.crop_loss.tolist() == [pytest.approx(0.75)]


def test_copies_of_a_file_are_separate_samples():
    clips = clips_of((64, 64, 9, 8), (64, 64, 9, 8)).assign(sha256=digest(0))
    assert plan_samples(clips, buckets_of((64, 9)), GRID).samples.sample_id.nunique() == 2


sides = st.integers(16, 200)
videos = st.tuples(sides, sides, st.integers(1, 90), st.sampled_from([5, 8, 23.976, 30]))
shapes = st.lists(videos | st.tuples(sides, sides, st.just(1), st.none()), min_size=1, max_size=8)
rows = st.tuples(st.sampled_from([32, 50, 96]), st.sampled_from([1, 5, 17]), st.sampled_from([0, 0.5, 1]))
tables = st.lists(rows, min_size=1, max_size=4, unique_by=lambda row: row[:2])


@given(shapes, tables, st.sampled_from([None, 1, 3]))
def test_each_clip_is_planned_within_its_bounds_or_told_what_would_admit_it(shapes, table, interval):
    clips = clips_of(*shapes)
    plan = plan_samples(clips, buckets_of(*table, frame_interval=interval), GRID)
    assert sorted([*plan.samples.path.unique(), *(row["path"] for row in plan.dropped)]) == sorted(clips.path)
    for row in plan.samples.itertuples():
        clip = clips.set_index("path").loc[row.path]
        last = row.start + row.step * (row.frames - 1)
        assert last == 0 or last < (clip.end if row.unit == "seconds" else clip.frames)
        assert row.height <= clip.height
        assert row.width <= clip.width
        assert row.height % 16 == row.width % 16 == 0
    for lost in plan.dropped:
        row = tuple(map(int, re.search(r"resolution: (\d+), frames: (\d+)} to buckets.table", lost["reason"]).groups()))
        assert row[1] % 4 == 1
        assert lost["path"] in set(plan_samples(clips, buckets_of(row, frame_interval=interval), GRID).samples.path)


@given(shapes, tables, st.randoms())
def test_ids_and_order_do_not_depend_on_names_or_rows(shapes, table, random):
    clips = clips_of(*shapes)
    moved = clips.iloc[random.sample(range(len(clips)), len(clips))].assign(path=np.arange(len(clips)).astype(str))
    first, second = (
        plan_samples(each, buckets_of(*table), GRID).samples.drop(columns="path") for each in (clips, moved)
    )
    pd.testing.assert_frame_equal(first, second)
