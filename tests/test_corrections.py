"""Footage that is easily misread, and what is encoded again when its reading is corrected."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction import decode
from pipeline_lib.extraction.extract import extract
from pipeline_lib.media import MediaError, probe, read_frames
from pipeline_lib.media.read import read_all, read_window
from pipeline_lib.window import ON_SHOW, Window
from tests.support.decoders import black_frames
from tests.support.footage import QUADRANTS, clock_frames, frame_numbers, noise_frames, quadrants, write_video
from tests.support.projects import load_project, planned_samples

INTERLACED = {"crf": "8", "flags": "+ildct+ilme", "g": "4", "x264-params": "tff=1"}
ONE_BUCKET = {"buckets.table": [{"resolution": 32, "frames": 49}], "buckets.fps": 24, "curate.holdout": 0}
# sRGB's (200, 40, 40) in linear light is (0.578, 0.021, 0.021). These are that colour in the other primaries.
RED = {"BT.2020": (9, (164, 69, 48)), "Display P3": (12, (184, 56, 48))}


def tagged(**tags):
    def prepare(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        return {"dst_colorspace": tags.get("colorspace", 5), "dst_color_range": tags.get("color_range", 1)}

    return prepare


def combed(count):
    """A bar that moves 4 pixels between one field and the next."""
    fields = np.zeros((2 * count, 48, 128, 3), np.uint8)
    for number, field in enumerate(fields):
        field[:, 4 * number : 4 * number + 24] = 200
    frames = fields[::2].copy()
    frames[:, 1::2] = fields[1::2, 1::2]
    return frames


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_film_at_23_976_is_taken_frame_by_frame_and_read_frames_keeps_its_meaning(name, tmp_path):
    path = write_video(tmp_path / name, clock_frames(55), Fraction(24000, 1001))
    assert probe(path).period == pytest.approx(1001 / 24000)
    assert frame_numbers(read_window(path, Window("seconds", 0, 1 / 24, 49, 48, 64))) == list(range(49))
    assert frame_numbers(read_frames(path, [2.0])) == [47]
    assert frame_numbers(read_window(path, Window("seconds", 0, 1 / 24, 49, 48, 64, until=ON_SHOW)))[-1] == 47


def test_film_at_23_976_is_not_counted_a_frame_longer_than_it_is(tmp_path):
    for frames in (96, 97, 98):
        write_video(tmp_path / f"data/raw/{frames}.mp4", noise_frames(0, frames, 32, 32), Fraction(24000, 1001))
    bucket = {"data.default_caption": "a clock"}
    project = load_project(tmp_path, ONE_BUCKET | bucket)
    assert planned_samples(project)["path"].value_counts().to_dict() == {"96.mp4": 1, "97.mp4": 1, "98.mp4": 2}


def test_interlaced_video_loses_its_combs_and_a_frame_is_the_same_wherever_reading_began(tmp_path):
    path = write_video(tmp_path / "a.ts", combed(12), 25, options=INTERLACED)
    frames = read_all(path)

    def combing(pictures):
        return abs(np.diff(pictures.astype(int), axis=1)).mean()

    assert (len(frames), probe(path).corrections) == (12, "deinterlaced")
    assert combing(frames) < combing(combed(12)) / 10
    for number, frame in enumerate(frames):
        assert np.array_equal(read_frames(path, [number / 25])[0], frame)


def test_deinterlacing_keeps_the_colours_and_the_order(tmp_path):
    tags = tagged(colorspace=1, color_range=2)
    frames = read_all(write_video(tmp_path / "a.mp4", clock_frames(9), 25, options=INTERLACED, prepare=tags))
    assert frame_numbers(frames) == list(range(9))
    assert abs(quadrants(frames[4]) - QUADRANTS).max() <= 4


@pytest.mark.parametrize(("primaries", "stored"), RED.values(), ids=RED)
def test_sdr_of_a_wide_gamut_becomes_srgb(primaries, stored, tmp_path):
    frames = np.full((3, 32, 32, 3), stored, np.uint8)
    path = write_video(tmp_path / "a.mp4", frames, prepare=tagged(color_primaries=primaries, color_trc=13))
    assert probe(path).corrections == "gamut"
    assert abs(read_all(path)[0, 16, 16].astype(int) - (200, 40, 40)).max() <= 5


def test_so_does_a_heic_that_names_its_primaries(tmp_path):
    primaries, stored = RED["Display P3"]
    tags = {"color_primaries": primaries, "transfer_characteristics": 13, "matrix_coefficients": 6}
    Image.new("RGB", (64, 64), stored).save(path := tmp_path / "a.heic", quality=-1, save_nclx_profile=True, **tags)
    assert probe(path).corrections == "gamut"
    assert abs(read_all(path)[0, 16, 16].astype(int) - (200, 40, 40)).max() <= 5


def test_an_icc_profile_is_applied_unless_it_is_srgbs_or_damaged(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    for name, profile, expected in [("a.png", swapped, (40, 200, 90)), ("b.png", srgb, None), ("c.png", b"x", None)]:
        Image.new("RGB", (8, 8), (200, 40, 90)).save(path := tmp_path / name, icc_profile=profile)
        assert probe(path).corrections == ("ICC profile" if expected else "")
        assert abs(read_all(path)[0, 0, 0].astype(int) - (expected or (200, 40, 90))).max() <= 1


def test_the_default_stream_is_read_and_not_a_preview_before_it(tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        streams = [container.add_stream("libx264", 8, width=side, height=side) for side in (16, 64)]
        streams[1].disposition = av.stream.Disposition.default
        for stream in streams:
            picture = av.VideoFrame.from_ndarray(np.zeros((stream.height, stream.width, 3), np.uint8))
            container.mux([*stream.encode(picture), *stream.encode()])
    assert (probe(path).width, probe(path).corrections) == (64, "default stream")


def test_dolby_vision_profile_5_is_refused_by_name(tmp_path):
    path = write_video(tmp_path / "a.mp4", clock_frames(3), codec="libx265", options={"x265-params": "log-level=0"})
    path.write_bytes(path.read_bytes().replace(b"hev1", b"dvhe"))
    with pytest.raises(MediaError, match="Dolby Vision profile 5"):
        probe(path)


def test_an_avi_that_was_written_to_a_pipe_is_not_called_cut_short(tmp_path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    with av.open(pipe := Pipe(), "w", "avi") as container:
        stream = container.add_stream("mpeg4", 8, width=64, height=48)
        for picture in clock_frames(16):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())
    assert struct.pack("<I", 2**30) in pipe.getvalue()[:200]
    (tmp_path / "a.avi").write_bytes(pipe.getvalue())
    assert probe(tmp_path / "a.avi").frames == 16


def test_an_open_gop_that_was_cut_by_stream_copy_has_the_frames_that_decode(tmp_path):
    options = {"x265-params": "log-level=0:qp=4:keyint=12:min-keyint=12:open-gop=1:bframes=4:b-adapt=0:scenecut=0"}
    whole = write_video(tmp_path / "whole.mkv", clock_frames(36), 24, "libx265", options=options)
    cutting = {"avoid_negative_ts": "disabled"}
    with av.open(str(whole)) as source, av.open(str(tmp_path / "cut.mkv"), "w", options=cutting) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [each for each in source.demux() if each.size]
        first = [number for number, each in enumerate(packets) if each.is_keyframe][1]
        for packet in packets[first:]:
            packet.pts, packet.dts, packet.stream = packet.pts - 500, packet.dts - 500, stream
            target.mux(packet)
    assert probe(tmp_path / "cut.mkv").corrections == "open GOP"
    assert frame_numbers(read_all(tmp_path / "cut.mkv")) == list(range(12, 36))


def test_only_the_files_whose_pixels_change_are_encoded_again_and_it_says_so(tmp_path, capsys, monkeypatch):
    raw = tmp_path / "data/raw"
    write_video(raw / "plain.mp4", clock_frames(50), 24)
    write_video(raw / "film.mp4", clock_frames(50), Fraction(24000, 1001))
    write_video(raw / "camcorder.mp4", clock_frames(50), 24, options=INTERLACED)
    project = load_project(tmp_path, ONE_BUCKET | {"data.default_caption": "a clock"})
    samples = planned_samples(project)
    as_released = samples.drop(columns=["until", "corrections"])
    with pytest.raises(ReelmillError, match=r"camcorder\.mp4 was scanned by a release that read it otherwise"):
        extract(project, as_released)
    with monkeypatch.context() as release:
        release.setattr(decode, "_decode", black_frames)
        extract(project, as_released)
    capsys.readouterr()
    extract(project, samples)
    said = capsys.readouterr().out
    assert "Latents: encoded 2, reused 1." in said
    assert "camcorder.mp4: deinterlaced" in said
    assert "film.mp4: nearest frames" in said
    assert "plain.mp4" not in said
