"""Fades, dissolves and wipes, as FFmpeg makes them, and the motion and lighting that are none."""

from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pytest

from pipeline_lib.config.schema import Bucket, Buckets, Curate, Data
from pipeline_lib.dataset import demo, transitions
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.frame_analysis import measure
from pipeline_lib.dataset.frame_stats import Transition
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.scan import scan_sources
from pipeline_lib.media.read import read_window
from pipeline_lib.sampling.plan import plan_samples
from pipeline_lib.sampling.shapes import Grid
from pipeline_lib.store import Store
from pipeline_lib.window import Window
from tests.support.editing import faded, joined
from tests.support.footage import clock_frames, noise_frames, write_video

SIDE = 96


def pan(seed, frames, speed=1):
    """Across coloured tiles."""
    scene = np.random.default_rng(seed).integers(30, 230, (8, 40, 3), dtype=np.uint8).repeat(12, 0).repeat(12, 1)
    return np.stack([np.roll(scene, -speed * number, 1)[:, :SIDE] for number in range(frames)])


def two_shots(kind, fps=24, seconds=1.0):
    """They pan in opposite directions, and the transition begins at 1.5 s."""
    frames = round((1.5 + seconds) * fps)
    return joined(pan(1, frames), pan(2, frames, speed=-1), fps, kind, 1.5, seconds)


@pytest.fixture
def measured(tmp_path):
    def measured(frames, fps=24):
        path = write_video(tmp_path / "video.mp4", frames, fps, options={"crf": "20", "preset": "veryfast"})
        return measure(path).frames

    return measured


@pytest.fixture
def curated(tmp_path):
    def curated(frames, fps=24, **settings):
        write_video(tmp_path / "raw/video.mp4", frames, fps)
        sources, store = {"raw": tmp_path / "raw"}, Store(tmp_path / "store")
        files = scan_sources(sources, store, Data(default_caption="x"), 1, []).files
        return curate_files(files, Curate(**settings), 0, Measurer(sources, store, 1))

    return curated


@pytest.fixture
def windows(tmp_path):
    def windows(clips, frames):
        buckets = Buckets(table=[Bucket(resolution=48, frames=frames)], fps=24, max_windows=99)
        rows = plan_samples(clips, buckets, Grid(4, 16)).samples.itertuples()
        return [
            read_window(tmp_path / "raw/video.mp4", replace(Window.of(row), height=SIDE, width=SIDE)) for row in rows
        ]

    return windows


def assert_marked(frames, kind, start_s, seconds):
    """All but the faint ends of the transition, and little else."""
    progress, marks = (frames["time"] - start_s) / seconds, frames["transition"]
    assert set(marks[(progress > 0.05) & (progress < 0.95)].tolist()) == {kind}
    assert not marks[(progress < -0.35) | (progress > 1.35)].any()


@pytest.mark.parametrize(("fps", "seconds"), [(8, 2), (12, 1), (24, 0.5), (25, 1), (30, 1)])
@pytest.mark.parametrize(
    ("effect", "kind"),
    [
        *product(["wipeleft", "wiperight", "wipeup", "wipedown", "wipetl"], [Transition.WIPE]),
        ("fade", Transition.DISSOLVE),
    ],
)
def test_wipes_and_dissolves_between_moving_shots_are_found(measured, effect, kind, fps, seconds):
    assert_marked(measured(two_shots(effect, fps, seconds), fps), kind, 1.5, seconds)


@pytest.mark.parametrize(("effect", "kind"), [("wipeup", Transition.WIPE), ("fade", Transition.DISSOLVE)])
def test_slow_ones_are_found_too(measured, effect, kind):
    """A wipe this slow can be missed if it goes along the pan, and not across it."""
    assert_marked(measured(two_shots(effect, seconds=2)), kind, 1.5, 2)


@pytest.mark.parametrize(("fps", "seconds"), [(8, 0.5), (24, 0.25), (30, 1), (60, 2)])
@pytest.mark.parametrize(("direction", "colour"), list(product(["in", "out"], ["black", "white"])))
def test_fades_are_found(measured, direction, colour, fps, seconds):
    start_s = 0 if direction == "in" else 1
    frames = faded(pan(3, round((1 + seconds) * fps)), fps, direction, start_s, seconds, colour)
    assert_marked(measured(frames, fps), Transition.FADE, start_s, seconds)


@pytest.mark.parametrize(("effect", "kind"), [("wipeup", Transition.WIPE), ("fade", Transition.DISSOLVE)])
def test_bars_and_repeated_frames_hide_none(measured, effect, kind):
    frames = np.pad(two_shots(effect, fps=12), ((0, 0), (24, 24), (0, 0), (0, 0))).repeat(2, 0)
    assert_marked(measured(frames, 24), kind, 1.5, 1)


def test_a_long_video_is_searched_in_parts_that_lose_none(measured, monkeypatch):
    frames = np.concatenate([pan(1, 120)[:0:-1], two_shots("wipeleft", seconds=0.5)])
    whole = measured(frames)["transition"]
    monkeypatch.setattr(transitions, "_HELD_FRAMES", 160)  # The first part ends within the wipe.
    assert whole[160] == Transition.WIPE
    assert measured(frames)["transition"].tolist() == whole.tolist()


@pytest.mark.parametrize(("effect", "name"), [("wipeleft", "wipe"), ("fade", "dissolve"), ("fadeblack", "fade")])
def test_no_window_holds_both_shots_and_the_time_between_is_listed(curated, windows, capsys, effect, name):
    clips = curated(two_shots(effect))
    assert clips.reason.tolist() == ["", f"transition (curate.drop_transitions): a {name}", ""]
    assert [*clips.start, 4] == [0, *clips.end] == pytest.approx([0, 1.5, 2.5, 4], abs=0.25)
    assert "1 dropped: 1 transition (curate.drop_transitions)" in capsys.readouterr().out

    shots, seen = [pan(1, 60).astype(int), pan(2, 60, speed=-1).astype(int)], set()
    for window in windows(clips, frames=9):
        errors = np.array([[abs(shot - frame).mean((1, 2, 3)).min() for shot in shots] for frame in window])
        [shot] = set(errors.argmin(1))
        assert errors[:, shot].max() < 12
        seen.add(shot)
    assert seen == {0, 1}


@pytest.mark.parametrize(("fps", "seconds"), [(24, 1 / 3), (30, 0.3), (24, 0.85), (8, 0.25)])
def test_the_still_of_a_short_clip_comes_from_the_shot(curated, windows, fps, seconds):
    shot = pan(4, fps)
    [still] = windows(curated(faded(shot, fps, "in", 0, seconds), fps), frames=1)
    assert still.mean() == pytest.approx(shot.mean(), rel=0.05)


@pytest.mark.parametrize("switch", ["drop_transitions", "split_scenes"])
def test_they_can_be_kept(curated, switch):
    assert curated(two_shots("wipeleft"), **{switch: False}).frames.tolist() == [96]


def plain_footage():
    shot, ramp = pan(5, 72), np.clip(np.arange(72) / 24 - 1, 0, 1)[:, None, None, None]
    hump = 1 - abs(2 * ramp - 1)
    is_passed = np.arange(SIDE)[:, None] < SIDE * ramp
    passing = np.stack([np.roll(pan(6, 1)[0], 4 * number, 1) for number in range(72)])
    entering = np.zeros_like(shot)
    for number, frame in enumerate(entering):
        cv2.circle(frame, (3 * number - 60, 48), 30, (230, 200, 90), -1, cv2.LINE_AA)
    return {
        "cut": np.concatenate([pan(5, 36), pan(6, 36)]),
        "cut from black": np.concatenate([0 * shot[:6], shot]),
        "pan": pan(5, 72, speed=4),
        "fast pan": pan(5, 72, speed=9),
        "dimmed": shot * (1 - 0.65 * ramp),
        "cloud": shot * (1 - 0.5 * hump),
        "overexposed": shot * (1 + 1.5 * ramp),
        "shadow": pan(5, 72, speed=0) * np.where(is_passed, 0.4, 1),
        "refocused": [
            cv2.GaussianBlur(frame, (0, 0), 0.1 + 3 * blur.item()) for frame, blur in zip(shot, hump, strict=True)
        ],
        "a thing passes": np.where(is_passed, passing, shot),
        "a thing enters": entering,
        "clock": clock_frames(48),
        "noise": noise_frames(0, 48, 48, 48),
        "demo": demo.draw("red", "square", "left", (64, 64), np.random.default_rng(0)),
    }


def test_motion_lighting_and_cuts_are_no_transitions(measured):
    videos = {name: np.clip(frames, 0, 255).astype(np.uint8) for name, frames in plain_footage().items()}
    assert [name for name, frames in videos.items() if measured(frames)["transition"].any()] == []
