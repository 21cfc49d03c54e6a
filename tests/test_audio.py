"""Sound, read beside its frames. Each file has a flash and a click at the same moments."""

import numpy as np
import pytest
import torch

from pipeline_lib.audio import Audio
from pipeline_lib.media.audio import NO_TRACK, SILENT, read_whole_audio, read_window_audio
from pipeline_lib.media.read import read_window
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.ltx2.audio import log_mel
from pipeline_lib.window import Window
from tests.support.footage import Track, write_video

RATE = 16000
FLASHES_S = (1, 5)


def flashing(fps):
    frames = np.zeros((round(7 * fps), 32, 32, 3), np.uint8)
    for moment in FLASHES_S:  # Two frames long, so that a lower frame rate has it too.
        frames[round(moment * fps) : round(moment * fps) + 2] = 255
    return frames


def clicking(spans=((0, 7),), late=0.0, rate=48000, **encoding):
    """A track that has sound within these spans of the video, whose first frame is at `late`."""
    times = np.arange(7 * rate) / rate
    samples = sum(0.8 * np.sin(6000 * (times - each)) * (times >= each) * (times < each + 0.01) for each in FLASHES_S)
    parts = [(late + start, samples[round(start * rate) : round(end * rate)]) for start, end in spans]
    return Track(parts, rate=rate, **encoding)


def heard(path, start, fps=24, frames=25):
    window = Window("seconds", start, 1 / fps, frames, 32, 32)
    return read_window(path, window), read_window_audio(path, window, fps, RATE, round(frames / fps * RATE))


def assert_in_step(path, fps=24, moments=FLASHES_S):
    for moment in moments:
        frames, audio = heard(path, moment - 0.5, fps)
        flash_s = np.argmax(frames.mean((1, 2, 3)) > 128) / fps
        for channel in np.abs(audio.samples):
            assert np.argmax(channel > 0.3 * channel.max()) / RATE == pytest.approx(flash_s, abs=0.02)
        assert flash_s > 0.4


@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "layout"),
    [
        ("mp4", "aac", 44100, "stereo"),
        ("mp4", "aac", 48000, "5.1"),
        ("mp4", "libmp3lame", 22050, "mono"),
        ("mov", "pcm_s24le", 96000, "stereo"),
        ("mov", "alac", 32000, "mono"),
        ("mkv", "libopus", 48000, "7.1"),
        ("mkv", "flac", 11025, "quad"),
        ("mkv", "aac", 48000, "stereo"),
        ("mkv", "pcm_u8", 8000, "mono"),
        ("ts", "ac3", 48000, "5.1(side)"),
        ("ts", "mp2", 48000, "stereo"),
        ("flv", "aac", 44100, "stereo"),
    ],
)
def test_any_codec_rate_and_layout_stays_within_20_ms_of_its_frames(tmp_path, suffix, codec, rate, layout):
    track = clicking(rate=rate, codec=codec, layout=layout)
    assert_in_step(write_video(tmp_path / f"a.{suffix}", flashing(24), 24, track=track))


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "aac"), ("mkv", "flac"), ("mkv", "pcm_s16le"), ("ts", "aac")])
@pytest.mark.parametrize(
    "spans", [[(0.8, 7)], [(0, 5.2)], [(0, 2.048), (4.8, 7)]], ids=["starts late", "ends early", "has a gap"]
)
def test_so_does_a_track_that_covers_only_a_part(tmp_path, suffix, codec, spans):
    assert_in_step(write_video(tmp_path / f"a.{suffix}", flashing(24), 24, track=clicking(spans, codec=codec)))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_and_one_that_starts_before_the_first_frame(tmp_path, suffix):
    track = clicking(late=0.5)
    track.parts.insert(0, (0, np.zeros(24000)))
    assert_in_step(write_video(tmp_path / f"a.{suffix}", flashing(24), 24, ticks=range(12, 180), track=track))


@pytest.mark.parametrize(("own", "trained"), [(25, 24), (24, 25), (30, 24), (60, 24), (48, 24), (12, 24)])
def test_and_one_whose_frames_are_resampled(tmp_path, own, trained):
    assert_in_step(write_video(tmp_path / "a.mp4", flashing(own), own, track=clicking()), trained)


def test_no_track_silence_and_another_speed_each_give_their_reason(tmp_path):
    assert heard(write_video(tmp_path / "mute.mp4", flashing(24), 24), 0.5)[1] == NO_TRACK
    path = write_video(tmp_path / "a.mp4", flashing(24), 24, track=clicking([(0, 5.5)]))
    assert [heard(path, start)[1] for start in (2, 5.8)] == [SILENT, SILENT]
    assert "another speed" in read_window_audio(path, Window("frames", 0, 2, 25, 32, 32), 24, RATE, RATE)


def test_written_sound_stays_in_step_and_ends_with_the_frames(tmp_path):
    [(_, samples)] = clicking(rate=24000).parts
    write_mp4(path := tmp_path / "a.mp4", flashing(24)[:144], 24, audio=Audio(np.stack([samples] * 2), 24000))
    assert_in_step(path)
    assert read_whole_audio(path, RATE).samples.shape == (2, 6 * RATE)


@pytest.mark.parametrize("hertz", [500, 1000, 3900])
def test_the_mel_spectrogram_is_of_magnitudes_on_slaneys_scale(hertz):
    def mel_of(frequency):  # linear up to 1 kHz, and logarithmic above
        return 3 * frequency / 200 if frequency < 1000 else 15 + 27 * np.log(frequency / 1000) / np.log(6.4)

    tone = torch.sin(2 * torch.pi * hertz * torch.arange(RATE) / RATE)
    mel = log_mel(torch.stack([tone, 0.5 * tone, 0 * tone]), RATE, hop=160, bins=64)
    assert mel.shape == (3, 101, 64)
    loudest = int(mel[0, 50].argmax())
    assert loudest == pytest.approx(65 * mel_of(hertz) / mel_of(8000) - 1, abs=0.6)
    assert float(mel[0, 50, loudest] - mel[1, 50, loudest]) == pytest.approx(np.log(2), abs=1e-4)
    assert mel[2].unique().tolist() == pytest.approx([np.log(1e-5)])
