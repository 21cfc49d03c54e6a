"""Sound, read beside its frames. Each file has a flash and a click at the same moments."""

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.audio import Audio
from pipeline_lib.media import probe
from pipeline_lib.media.audio import NO_TRACK, SILENT, read_whole_audio, read_window_audio
from pipeline_lib.media.audio_sync import MARGIN_S, synchronised
from pipeline_lib.media.read import read_window
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.ltx2.audio import log_mel
from pipeline_lib.window import Window
from tests.support.footage import Track, clock_frames, frame_numbers, write_video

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


def assert_in_step(path, fps=24, moments=FLASHES_S, within=0.02):
    for moment in moments:
        frames, audio = heard(path, moment - 0.5, fps)
        flash_s = np.argmax(frames.mean((1, 2, 3)) > 128) / fps
        for channel in np.abs(audio.samples):
            assert np.argmax(channel > 0.3 * channel.max()) / RATE == pytest.approx(flash_s, abs=within)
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


@pytest.mark.parametrize(
    ("video", "options"), [("mpeg4", {}), ("mpeg4", {"bf": "2"}), ("libx264", {}), ("libx264", {"bf": "0"})]
)
@pytest.mark.parametrize(
    ("codec", "rate"),
    [("libmp3lame", 48000), ("libmp3lame", 11025), ("aac", 22050), ("mp2", 22050), ("pcm_s16le", 8000)],
)
def test_and_one_in_avi_which_cannot_state_the_codecs_delay(tmp_path, video, options, codec, rate):
    track = clicking(rate=rate, codec=codec)
    path = write_video(tmp_path / "a.avi", flashing(24), 24, video, options=options | {"b": "2M"}, track=track)
    assert_in_step(path, within=0.003)


def remuxed(source, target, moved=lambda packet: 0, content=bytes):
    """By stream copy, with each packet `moved` by some seconds, and the sound's packets given other `content`."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        streams = [new.add_stream_from_template(each) for each in old.streams]
        for packet in old.demux():
            if packet.dts is not None:
                ticks = round(moved(packet) / packet.time_base)
                packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
                if packet.stream.type == "audio":
                    packet.update(content(packet))
                packet.stream = streams[packet.stream.index]
                new.mux(packet)
    return target


def toned(tmp_path, codec="aac", layout="stereo", level=0.5, suffix="mkv"):
    tone = level * np.sin(2 * np.pi * 220 * np.arange(7 * 48000) / 48000)
    return write_video(tmp_path / f"tone.{suffix}", flashing(24), 24, track=Track([(0, tone)], codec, layout=layout))


def share_of_tone(samples, hertz=220):
    power = abs(np.fft.rfft(samples[:RATE])) ** 2
    return power[hertz] / power.sum()


@pytest.mark.parametrize("cut", [0.02, 0.295, 0.25])
def test_and_one_whose_edit_list_begins_within_a_frame(tmp_path, cut):
    whole = write_video(tmp_path / "a.mp4", flashing(24), 24, track=clicking())
    path = remuxed(whole, tmp_path / "cut.mp4", lambda packet: -cut)
    assert_in_step(path, moments=[each - cut for each in FLASHES_S], within=0.003)


@pytest.mark.parametrize("spans", [[(0, 7)], [(0, 5.5)], []], ids=["whole", "ends early", "none"])
def test_and_files_that_were_joined(tmp_path, spans):
    usual = write_video(tmp_path / "a.ts", flashing(24), 24, track=clicking()).read_bytes()
    middle = write_video(tmp_path / "b.ts", flashing(24), 24, track=clicking(spans) if spans else None).read_bytes()
    (path := tmp_path / "joined.ts").write_bytes(usual + middle + usual + usual)
    assert_in_step(path, moments=(1, 15, 19, 26), within=0.003)
    assert (heard(path, 7.5)[1] == SILENT) == (not spans)


@pytest.mark.parametrize("cut", [0.1, 0.23, 0.4])
def test_and_one_with_vorbis_whose_sound_is_moved_too(tmp_path, cut):
    track = clicking(codec="vorbis", options={"strict": "experimental"})
    whole = write_video(tmp_path / "a.mkv", flashing(24), 24, options={"bf": "0"}, track=track)
    path = remuxed(whole, tmp_path / "cut.mp4", lambda packet: -cut)
    assert_in_step(path, moments=[each - cut for each in FLASHES_S], within=0.003)


def as_broadcast(path, track, codec="libx264", seconds=0):
    """Its bytes, with a key frame each half second, and a clock that begins at `seconds`."""
    options = {"g": "12", "bf": "2", "b": "2M", "sc_threshold": "1000000000" if codec == "mpeg2video" else "0"}
    muxer = {"output_ts_offset": str(seconds), "max_interleave_delta": "0"}
    return write_video(path, flashing(24), 24, codec, options=options, muxer=muxer, track=track).read_bytes()


def captured(path, content):
    """Without the first of its frames, which is a key frame."""
    path.write_bytes(content)
    with av.open(str(path)) as container:
        return content[[each.pos for each in container.demux(video=0)][1] :]


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_and_joined_captures_that_begin_between_key_frames(tmp_path, codec):
    whole = as_broadcast(path := tmp_path / "a.ts", clicking(codec="mp2"), codec)
    part = captured(path, whole)
    path.write_bytes(part + whole + part)
    assert (probe(path).frames, probe(path).corrections) == (156 + 168 + 156, "joined captures")
    assert_in_step(path, moments=(4.5, 7.5, 11.5, 14, 18), within=0.003)


@pytest.mark.parametrize("clocks", [(100, 0), (0, 5000)], ids=["back", "forward"])
def test_and_joined_recordings_whose_clocks_are_far_apart(tmp_path, clocks):
    path = tmp_path / "a.ts"
    path.write_bytes(b"".join([as_broadcast(path, clicking(codec="mp2"), seconds=each) for each in clocks]))
    assert (probe(path).duration, probe(path).corrections) == (14, "joined captures")
    assert_in_step(path, moments=(5, 8, 12), within=0.003)


def test_sound_that_outlasts_its_frames_ends_at_a_join(tmp_path):
    path = tmp_path / "a.ts"
    long = as_broadcast(path, Track([(0, np.sin(np.arange(11 * 48000) / 30))], "mp2"))
    path.write_bytes(long + as_broadcast(path, clicking(codec="mp2")))
    assert probe(path).corrections == ""
    assert_in_step(path, moments=(8, 12), within=0.003)


def test_and_a_broadcast_whose_clock_wraps(tmp_path):
    whole = write_video(tmp_path / "a.ts", flashing(24), 24, track=clicking())
    path = remuxed(whole, tmp_path / "wraps.ts", lambda packet: 2**33 / 90000 - 3)
    assert probe(path).frames == 168
    assert_in_step(path, within=0.003)


def test_and_an_avi_that_dropped_an_early_frame(tmp_path):
    ticks = [0, 1, *range(3, 168)]
    track = clicking(codec="libmp3lame")
    assert_in_step(write_video(tmp_path / "a.avi", flashing(24)[ticks], 24, "mpeg4", ticks=ticks, track=track))


def test_timestamps_that_jitter_make_no_holes(tmp_path):
    random = np.random.default_rng(0)
    path = remuxed(
        toned(tmp_path), tmp_path / "a.mkv", lambda packet: random.uniform(0, 0.016) * (packet.stream.type == "audio")
    )
    assert share_of_tone(heard(path, 2)[1].samples[0]) > 0.999


@pytest.mark.parametrize("layout", ["5.1", "7.1", "9 channels"])
def test_many_loud_channels_are_mixed_down_without_clipping(tmp_path, layout):
    samples = heard(toned(tmp_path, "pcm_s16le", layout, level=0.9), 2)[1].samples
    assert 0.5 < abs(samples).max() <= 1
    assert min(map(share_of_tone, samples)) > 0.999


def write_channels(path, layouts, channels):
    """A master with a track for each of `layouts`, which take the rows of `channels` in turn."""
    rows = iter(channels.astype(np.float32))
    with av.open(str(write_video(path.with_suffix(".mp4"), flashing(24), 24))) as old, av.open(str(path), "w") as new:
        pictures = new.add_stream_from_template(old.streams.video[0])
        for track in [new.add_stream("pcm_s24le", RATE, layout=each) for each in layouts]:
            planes = np.stack([next(rows) for _ in track.layout.channels])
            frame = av.AudioFrame.from_ndarray(planes, "fltp", track.layout.name)
            frame.sample_rate, frame.pts = RATE, 0
            new.mux(track.encode(frame))
        for packet in old.demux():
            if packet.dts is not None:
                packet.stream = pictures
                new.mux(packet)
    return path


@pytest.mark.parametrize(
    ("tracks", "same_as"),
    [
        (["FL", "FR"], "stereo"),
        (["FL", "FR", "FL", "FR"], "stereo"),
        (["FL", "FR", "FC", "LFE", "SL", "SR", "stereo"], "5.1(side)"),
        (["mono", "mono"], "mono"),
    ],
    ids=["stereo", "two languages", "surround and its downmix", "two microphones"],
)
def test_a_track_for_each_channel_sounds_as_one_track_with_them_all(tmp_path, tracks, same_as):
    channels = np.random.default_rng(0).uniform(-0.2, 0.2, (8, 3 * RATE))
    apart = heard(write_channels(tmp_path / "apart.mov", tracks, channels), 0.5)[1]
    together = heard(write_channels(tmp_path / "together.mov", [same_as], channels), 0.5)[1]
    np.testing.assert_allclose(apart.samples, together.samples, atol=1e-4)


def test_a_wmv_whose_frames_begin_after_its_sound_is_whole_and_in_step(tmp_path):
    track = clicking(late=1, codec="pcm_s16le")
    track.parts.insert(0, (0, np.zeros(48000)))
    path = write_video(tmp_path / "a.wmv", flashing(24), 24, "wmv2", ticks=range(24, 192), track=track)
    assert probe(path).frames == 168
    assert_in_step(path)


@pytest.mark.parametrize("codec", ["ac3", "eac3"])
def test_a_packet_that_a_broadcast_lost_costs_only_its_own_sound(tmp_path, codec):
    whole = as_broadcast(path := tmp_path / "a.ts", Track([(0, 0.5 * np.sin(np.arange(7 * 48000) / 30))], codec))
    packets = np.frombuffer(whole, np.uint8).reshape(-1, 188)
    of_sound = np.flatnonzero((packets[:, 1] & 31 == 1) & (packets[:, 2] == 1))  # PID 0x101
    path.write_bytes(np.delete(packets, of_sound[len(of_sound) * 5 // 14], 0).tobytes())
    assert 0.85 < np.mean(abs(heard(path, 2)[1].samples) > 1e-4) < 0.99


def test_ambisonic_sound_is_heard_from_all_directions(tmp_path):
    track = clicking(codec="libopus", layout="ambisonic 1", options={"mapping_family": "2"})
    assert_in_step(write_video(tmp_path / "a.mp4", flashing(24), 24, track=track))


def test_a_damaged_track_is_not_called_silent(tmp_path):
    path = remuxed(toned(tmp_path, "flac"), tmp_path / "a.mkv", content=lambda packet: b"\1" * packet.size)
    assert "does not decode" in heard(path, 2)[1]


@pytest.mark.parametrize("own", [23, 25, 26, 50])
def test_a_short_window_of_another_rate_keeps_its_sound_and_pitch(tmp_path, own):
    tone = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(3 * RATE) / RATE)
    path = write_video(tmp_path / "a.mkv", flashing(own), own, track=Track([(0, tone)], "flac", RATE))
    for start in np.arange(8) / 7:
        spectrum = abs(np.fft.rfft(heard(path, start, frames=9)[1].samples[0], RATE))
        assert spectrum.argmax() == pytest.approx(1000, abs=3)


def write_clicks_on_each_frame(path, ticks, fps):
    """Each frame's grey level tells its number, and so does the height of the click with which it begins."""
    samples = np.zeros(round((ticks[-1] + 1) / fps * RATE))
    samples[np.rint(np.array(ticks) / fps * RATE).astype(int)] = (10 + np.arange(len(ticks))) / 100
    track = Track([(0, samples)], "pcm_s16le", RATE)
    return write_video(path, clock_frames(len(ticks)), fps, ticks=ticks, track=track)


def assert_each_new_frame_has_its_click(path, window, fps):
    numbers = np.array(frame_numbers(read_window(path, window)))
    audio = read_window_audio(path, window, fps, RATE, round(window.frames / fps * RATE))
    new = np.flatnonzero(np.diff(numbers)) + 1
    assert len(new) > 3
    for place in new:
        [click] = np.flatnonzero(abs(100 * audio.samples[0] - 10 - numbers[place]) < 0.1)
        assert click / RATE == pytest.approx(place / fps, abs=0.02)


@pytest.mark.parametrize(("own", "trained"), [(12, 25), (10, 24), (15, 24), (15, 16), (20, 16), (8, 24), (30, 24)])
def test_every_frame_of_an_uneven_cadence_has_its_own_sound_once(tmp_path, own, trained):
    path = write_clicks_on_each_frame(tmp_path / "a.mov", list(range(58)), own)
    for start in (0, 0.13, 0.27):
        assert_each_new_frame_has_its_click(path, Window("seconds", start, 1 / trained, 25, 32, 32), trained)


def test_and_of_a_screen_recording_whose_window_begins_in_a_pause(tmp_path):
    path = write_clicks_on_each_frame(tmp_path / "a.mov", [0, 1, *range(72, 100, 2), *range(130, 150)], 24)
    assert_each_new_frame_has_its_click(path, Window("seconds", 2.5, 1 / 24, 81, 32, 32), 24)


@given(st.lists(st.floats(-0.03, 0.03), min_size=2, max_size=30))
def test_whatever_the_offsets_a_click_is_heard_once_and_within_20_ms(errors):
    appears = (1 + np.arange(len(errors))) / 8
    offsets = np.array(errors) + 0.03 + MARGIN_S
    track = np.zeros((2, 5 * RATE), np.float32)
    track[:, np.rint((appears + offsets) * RATE).astype(int)] = 1
    samples = synchronised(track, RATE, appears, offsets, 4 * RATE)[0]
    assert np.flatnonzero(samples) / RATE == pytest.approx(appears, abs=0.02)
    assert samples.sum() == pytest.approx(len(appears))


@pytest.mark.parametrize("hertz", [110, 440, 1234])
def test_a_splice_keeps_a_tone_whole_and_a_beat_between_frames(hertz):
    appears = np.arange(24) / 12
    offsets = MARGIN_S + np.arange(24) % 6 / 100
    tone = np.sin(2 * np.pi * hertz * np.arange(3 * RATE) / RATE).astype(np.float32)
    spliced = synchronised(tone[None], RATE, appears, offsets, 2 * RATE)[0]
    power = abs(np.fft.rfft(spliced)) ** 2
    assert power[2 * hertz - 4 : 2 * hertz + 5].sum() > 0.99 * power.sum()

    beats = np.zeros((1, 3 * RATE), np.float32)
    beats[0, RATE // 10 + hertz : 30000 : 3100] = 1
    small = MARGIN_S + np.arange(24) % 12 / 275  # as when 12 frames a second become 25
    assert synchronised(beats, RATE, appears, small, 2 * RATE).sum() == pytest.approx(beats.sum())


def test_frames_in_quick_succession_after_a_pause_are_each_heard_once():
    appears = np.array([1, 1 + 1 / 24, 1.5])
    offsets = MARGIN_S + np.array([0.042, 0.017, 0])
    track = np.zeros((1, 3 * RATE), np.float32)
    track[0, np.rint((appears + offsets) * RATE).astype(int)] = 1
    clicks = np.flatnonzero(synchronised(track, RATE, appears, offsets, 2 * RATE)[0]) / RATE
    assert clicks == pytest.approx(appears, abs=0.02)


def test_a_dropped_frame_is_spliced_around_and_the_cadence_is_not():
    offsets = MARGIN_S + np.arange(120) % 4 / 120  # 24 of 30 frames a second
    offsets[60] = MARGIN_S + 0.042
    clock = np.arange(6 * RATE, dtype=np.float32)[None]
    shifts = synchronised(clock, RATE, np.arange(120) / 24, offsets, 5 * RATE)[0] - clock[0, : 5 * RATE]
    assert 0 < np.count_nonzero(np.diff(shifts[:: RATE // 24])) <= 2


def test_sound_that_one_offset_suits_is_not_spliced():
    track = np.random.default_rng(0).random((2, 2 * RATE), np.float32)
    offsets = MARGIN_S + np.arange(24) / 600  # 24 of 25 frames a second
    shift = round(offsets.mean() * RATE)
    assert (synchronised(track, RATE, np.arange(24) / 24, offsets, RATE) == track[:, shift : shift + RATE]).all()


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
