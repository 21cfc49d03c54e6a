"""Which frames a window takes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.window import even_period, frames_taken, on_show, takes_those_on_show

RATES = st.sampled_from([8, 10, 12, 15, 24000 / 1001, 24, 25, 30000 / 1001, 30, 48, 50, 60000 / 1001, 60, 120])
BUCKET_RATES = st.sampled_from([8, 12, 15, 16, 24, 25, 30])


def times_at(rate, jitter_s=0.0, seed=0, seconds=60):
    times = np.arange(int(seconds * rate)) / rate
    times[1:] += np.random.default_rng(seed).uniform(-jitter_s, jitter_s, len(times) - 1)
    return times


@pytest.mark.parametrize(
    ("rate", "fps", "stride"),
    [(24000 / 1001, 24, 1), (24, 24, 1), (24000 / 1001, 8, 3), (30000 / 1001, 15, 2), (60, 30, 2), (30.3, 30, 1)],
)
@given(start=st.floats(0, 40), seed=st.integers(0, 99), frames=st.sampled_from([17, 49, 121]))
def test_a_rate_close_to_a_multiple_has_an_even_cadence_whatever_the_jitter(rate, fps, stride, start, seed, frames):
    times = times_at(rate, jitter_s=0.003, seed=seed)
    taken = frames_taken(times, start, 1 / fps, frames)
    assert set(np.diff(taken)) == {stride}
    assert abs(times[taken[0]] - start) <= 0.5 / rate + 0.005


@pytest.mark.parametrize(("rate", "fps"), [(30, 16), (25, 16), (25, 24), (10, 16), (50, 24)])
@given(start=st.floats(0, 40))
def test_any_other_rate_gives_the_nearest_frames(rate, fps, start):
    times = times_at(rate)
    errors = times[frames_taken(times, start, 1 / fps, 81)] - (start + np.arange(81) / fps)
    assert abs(errors).max() <= 0.5 / rate + 0.0011


def test_a_dropped_frame_costs_one_repeat_and_no_time():
    times = np.delete(times_at(24), 20)
    assert np.diff(frames_taken(times, 0, 1 / 24, 49)).tolist() == [1] * 19 + [0] + [1] * 28


def test_a_frame_that_is_held_long_is_not_left_halfway():
    times = np.array([0, 0.04, 0.08, 2.08, 2.12, 2.16])
    assert frames_taken(times, 0, 0.25, 9).tolist() == [0, *[2] * 7, 3]


@given(RATES, BUCKET_RATES, st.integers(0, 50), st.integers(2, 90))
def test_no_frame_comes_from_another_scene(rate, fps, first, length):
    times = times_at(rate)
    start, end = times[first], times[first + length]
    frames = max(1, int(np.ceil((end - start - 0.002) * fps)))
    taken = frames_taken(times, start, 1 / fps, frames, until=end)
    assert taken[0] == first
    assert taken[-1] < first + length
    assert (np.diff(taken) >= 0).all()


@given(RATES, BUCKET_RATES, st.integers(0, 200), st.integers(0, 99), st.sampled_from([5, 17, 81]), st.booleans())
def test_a_window_keeps_its_key_only_if_it_keeps_its_frames(rate, fps, first, later, frames, is_rounded):
    times = times_at(rate).round(3) if is_rounded else times_at(rate)
    start = times[first] + later / fps
    period = even_period(times, [1 / rate])
    assert period == 1 / rate
    if takes_those_on_show(np.array([period]), np.array([start]), 1 / fps, frames)[0]:
        before = on_show(times, start + np.arange(frames) / fps)
        assert frames_taken(times, start, 1 / fps, frames).tolist() == before.tolist()


@pytest.mark.parametrize(
    ("rate", "fps", "is_kept"),
    [(8, 8, True), (24, 8, True), (24, 16, True), (8, 16, True), (30, 16, False), (24000 / 1001, 24, False)],
)
def test_plain_footage_keeps_its_keys(rate, fps, is_kept):
    starts = np.array([0, 49 / fps, 7 / rate, 3600 + 49 / fps])
    assert takes_those_on_show(np.full(4, 1 / rate), starts, 1 / fps, 49).all() == is_kept
    assert not takes_those_on_show(np.zeros(4), starts, 1 / fps, 49).any()
