"""Cuts, bars, filters and duplicates, on generated footage."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from pipeline_lib.config.schema import Bucket, Buckets, Curate, Data
from pipeline_lib.dataset import duplicates
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.frame_analysis import measure
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.scan import scan_sources
from pipeline_lib.dataset.split import source_ids
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import latent_key
from pipeline_lib.media.read import read_window
from pipeline_lib.sampling.plan import plan_samples
from pipeline_lib.sampling.shapes import Grid
from pipeline_lib.store import Store
from pipeline_lib.utils.hashing import digest
from pipeline_lib.window import Window
from tests.support.footage import damage_middle, pan, write_video

FPS = 12
SCENES = (15, 20, 1, 13)


def each_frame(frames, change):
    return np.stack([np.asarray(change(Image.fromarray(frame))) for frame in frames])


def barred(frames, top, bottom, left, right):
    return np.pad(frames, ((0, 0), (top, bottom), (left, right), (0, 0)))


class Footage:
    def __init__(self, root):
        self.raw, self.store = root / "raw", Store(root / "store")
        on_black = np.zeros((12, 72, 128, 3), np.uint8)
        for number, frame in enumerate(on_black):
            frame[20:44, 10 + 4 * number : 34 + 4 * number] = 200
        grain = np.random.default_rng(0).integers(-5, 6, (12, 72, 128, 1))
        videos = {
            "film": np.concatenate([pan(seed, frames) for seed, frames in enumerate(SCENES)]),
            "fast": pan(5, 24, speed=9),
            "on threes": pan(6, 8, speed=9).repeat(3, 0),
            "letterbox": barred(pan(7), 10, 14, 0, 0),
            "pillarbox": barred(pan(8, size=(360, 202)), 0, 0, 219, 219),
            "on black": on_black,
            "static": (pan(9, speed=0) + grain).astype(np.uint8),
            "blurred": each_frame(pan(10), lambda frame: frame.filter(ImageFilter.GaussianBlur(6))),
            "dark": pan(11) // 16,
            "dim": pan(12) // 4,
            "bright": 255 - pan(13) // 16,
            "original": pan(14, 24),
            "smaller": each_frame(pan(14, 24), lambda frame: frame.reduce(2)),
            "reversed": pan(14, 24)[::-1],
        }
        for name, frames in videos.items():
            write_video(self.raw / f"{name}.mp4", frames, FPS)
        write_video(self.raw / "recoded.avi", pan(14, 24), FPS, "mpeg4", options={"b": "60k"})
        shutil.copy(self.raw / "original.mp4", self.raw / "renamed.mp4")
        (self.raw / "renamed.txt").write_text("other words")
        damage_middle(write_video(self.raw / "damaged.mp4", pan(15, 48), FPS, options={"g": "12", "bf": "0"}))
        self.files = self.scan(self.raw)

    def scan(self, source, **data):
        return scan_sources({"raw": source}, self.store, Data(default_caption="the same", **data), 2, []).files

    def clips(self, files=None, seed=0, **settings):
        measurer = Measurer({"raw": self.raw}, self.store, 2)
        clips = curate_files(self.files if files is None else files, Curate(**settings), seed, measurer)
        return clips.set_index(clips.path.str[:-4].to_numpy())


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    footage = Footage(tmp_path_factory.mktemp("curation"))
    footage.clips()
    return footage


def planned(clips, **buckets):
    table = [Bucket(resolution=48, frames=5)]
    return plan_samples(
        clips.reset_index(drop=True), Buckets(table=table, max_windows=9, **buckets), Grid(4, 16)
    ).samples


def test_cuts_are_found_at_their_frames_and_motion_is_no_cut(footage):
    clips = footage.clips()
    assert clips.first_frame["film"].tolist() == [0, 15, 35, 36]
    assert clips.start["film"].tolist() == pytest.approx(np.array([0, 15, 35, 36]) / FPS)
    assert clips.reason["film"].str.contains("min_seconds").tolist() == [False, False, True, False]
    assert clips.frames[["fast", "on threes"]].tolist() == [24, 24]
    assert footage.clips(split_scenes=False).frames["film"] == footage.clips(cut_threshold=300).frames["film"] == 49


@pytest.mark.parametrize("rate", [{"fps": 8}, {"fps": 30}, {"frame_interval": 1}, {"frame_interval": 3}], ids=str)
def test_no_window_spans_a_cut(footage, rate):
    samples, seen = planned(footage.clips().loc[["film"]], **rate), set()
    for row in samples.itertuples():
        frames = read_window(footage.raw / "film.mp4", replace(Window.of(row), height=72, width=128)).astype(int)
        errors = [
            [abs(pan(seed, length) - frame).mean((1, 2, 3)).min() for seed, length in enumerate(SCENES)]
            for frame in frames
        ]
        [scene] = set(np.argmin(errors, axis=1))
        seen.add(scene)
    assert seen == {0, 1, 3}


def test_black_bars_are_cropped_and_a_black_ground_is_not(footage):
    clips = footage.clips()
    crops = clips[["crop_top", "crop_bottom", "crop_left", "crop_right"]]
    assert (crops.loc["letterbox"].tolist(), clips.height["letterbox"]) == ([10, 14, 0, 0], 72)
    assert crops.loc["pillarbox"].tolist() == pytest.approx([0, 0, 219, 219], abs=1)
    assert set(crops.index[crops.any(axis=1)]) == {"letterbox", "pillarbox"}
    assert footage.clips(crop_bars=False).height["letterbox"] == footage.clips(min_bar=0.2).height["letterbox"] == 96

    for name in ("letterbox", "pillarbox"):
        row = next(planned(clips.loc[[name]]).itertuples())
        assert read_window(footage.raw / row.path, Window.of(row)).max(-1).min() > 30
        whole = Window(row.unit, row.start, row.step, row.frames, row.height, row.width)
        assert latent_key("", Window.of(row), "") != latent_key("", whole, "")


@pytest.mark.parametrize(
    ("name", "key", "switch", "lenient"),
    [
        ("static", "min_motion", "drop_static", 0),
        ("blurred", "min_sharpness", "drop_blurred", 0),
        ("dark", "min_highlights", "drop_dark", 0),
        ("bright", "max_shadows", "drop_bright", 1),
    ],
)
def test_each_filter_drops_its_own_clip_and_has_a_switch_and_a_threshold(footage, name, key, switch, lenient):
    def named(**settings):
        reasons = footage.clips(**settings).reason
        return list(reasons.index[reasons.str.contains(f"curate.{key}")])

    assert named() == [name]
    assert named(**{switch: False}) == named(**{key: lenient}) == []


def test_a_new_threshold_decodes_nothing_and_the_terminal_sums_up(footage, capsys, monkeypatch):
    monkeypatch.delattr("pipeline_lib.dataset.measurer.on_workers")
    clips = footage.clips(min_motion=0.002, cut_threshold=3.5, min_bar=0.02, duplicate_distance=3.9)
    line = f"17 files → {clips.kept.sum()} clips; {(~clips.kept).sum()} dropped: 2 duplicate (curate.drop_duplicates), "
    assert line in (said := capsys.readouterr().out)
    assert "1 static (curate.min_motion)" in said
    assert clips.kept[["dim", "on black", "fast"]].all()
    assert footage.clips(enabled=False).kept.tolist() == [True] * 17
    with pytest.raises(ReelmillError, match=r"no clip is left.*min_highlights"):
        footage.clips(min_highlights=1)


def test_damage_costs_only_the_frames_until_the_next_sound_ones(footage):
    clips = footage.clips().loc["damaged"]
    assert clips.reason.str.contains("undecodable").tolist() == [False, True, False]
    assert clips.frames.iloc[-1] >= 12
    for row in planned(clips).itertuples():
        assert len(read_window(footage.raw / row.path, Window.of(row))) == 5


def test_duplicates_are_found_and_the_best_stays(footage):
    def kept(**settings):
        clips = footage.clips(**settings).loc[["original", "renamed", "smaller", "recoded", "reversed"]]
        return set(clips.index[clips.kept]) - {"reversed"} if clips.kept["reversed"] else None

    assert kept() == {"original", "renamed"}
    assert kept(drop_duplicates="all") == {"renamed"}
    assert kept(drop_duplicates="none") == kept(find_duplicates=False) == {"original", "renamed", "smaller", "recoded"}
    assert footage.clips().duplicate_of[["smaller", "reversed"]].tolist() == ["original.mp4", ""]


def test_duplicates_and_the_clips_of_one_file_never_straddle_the_split(footage):
    sides = set()
    for seed in range(30):
        split = footage.clips(seed=seed, holdout=0.7, drop_duplicates="none").split
        assert split[["original", "renamed", "smaller", "recoded"]].nunique() == split["film"].nunique() == 1
        sides.add((split["original"], split["reversed"]))
    assert len(sides) == 4


def test_a_live_photo_is_one_source():
    paths = ["a/IMG_1.HEIC", "a/IMG_1.mov", "b/IMG_1.mov", "c.mp4", "c.mkv"]
    clips = pd.DataFrame({"path": paths, "sha256": [digest(each) for each in paths], "source": "raw"})
    ids = source_ids(clips.assign(is_image=clips.path.str.endswith("HEIC")), np.arange(5), seed=0)
    assert (ids[0] == ids[1], len(set(ids))) == (True, 4)


def test_a_manifests_parts_are_cut_too_and_repeats_multiply_training_samples(footage, tmp_path):
    rows = [f"{footage.raw}/{row}" for row in ("film.mp4,0.5,2,one", "film.mp4,3,,two", "fast.mp4,,,x")]
    (tmp_path / "parts.csv").write_text("\n".join(["path,start,end,text", *rows]))
    files = footage.scan(tmp_path / "parts.csv", repeats=3)
    film = footage.clips(files).query("path.str.endswith('film.mp4')")
    assert film[["start", "end"]].to_numpy() == pytest.approx(np.array([[0.5, 1.25], [1.25, 2], [3, 49 / 12]]))
    assert film.captions.tolist() == [["one"], ["one"], ["two"]]

    clips = footage.clips(files, enabled=False, holdout=0.5)
    assert clips[["first_frame", "frames"]].to_numpy().tolist() == [[0, 24], [6, 18], [36, 13]]
    once, thrice = planned(clips.assign(repeats=1)), planned(clips)
    assert thrice.sample_id.is_unique
    assert set(once.sample_id) <= set(thrice.sample_id)
    assert (thrice.split.value_counts() / once.split.value_counts()).to_dict() == {"train": 3, "holdout": 1}


def test_the_search_for_duplicates_finds_them_with_few_comparisons(monkeypatch):
    rng, number, compared = np.random.default_rng(0), 5000, []
    prints = (rng.normal(128, 30, (number, 1, 96)) + rng.normal(0, 8, (number, 4, 96))).clip(9, 246)
    copies = prints[:1000] + rng.normal(0, 1.2, (1000, 1, 96)) + rng.normal(0, 0.4, (1000, 4, 96))
    prints = np.concatenate([prints, copies, prints[[4999] * 500]]).round().astype(np.uint8)
    distance = duplicates.distance
    monkeypatch.setattr(duplicates, "distance", lambda *pair: compared.append(len(pair[0])) or distance(*pair))
    groups = duplicates.find_groups(prints, np.ones(len(prints)), limit=4)
    assert groups.tolist() == [*range(number), *range(1000), *[4999] * 500]
    assert sum(compared) < 3 * len(prints)


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=14))
def test_groups_are_what_chains_of_pairs_join(pairs):
    expected = list(range(12))
    for pair in pairs:
        ends = {expected[each] for each in pair}
        expected = [min(ends) if group in ends else group for group in expected]
    first, second = np.array(pairs, int).reshape(-1, 2).T
    assert duplicates.joined(np.arange(12), first, second).tolist() == expected


def test_bars_hide_no_cut_and_a_files_first_frames_make_none(tmp_path):
    film = np.concatenate([pan(0, 8), pan(1, 8)]) // 3 + 60
    unsteady = pan(2, 60, speed=1)[[0, 8, 12, 17, 21, 26]]
    for name, frames, cuts in [("bars", barred(film, 120, 120, 0, 0), [8]), ("unsteady", unsteady, [])]:
        scores = measure(write_video(tmp_path / f"{name}.mp4", frames, FPS)).frames["cut"]
        assert np.flatnonzero(scores >= Curate().cut_threshold).tolist() == cuts


def test_of_equal_sizes_the_copy_with_all_its_frames_stays(tmp_path):
    frames = pan(3, 24, speed=1)
    write_video(tmp_path / "all.mp4", each_frame(frames, lambda each: each.filter(ImageFilter.SMOOTH)), 24)
    write_video(tmp_path / "half.mp4", frames[::2], 12)
    sources, store = {"raw": tmp_path}, Store(tmp_path / ".store")
    files = scan_sources(sources, store, Data(default_caption="x"), 1, []).files
    assert curate_files(files, Curate(), 0, Measurer(sources, store, 1)).kept.tolist() == [True, False]
