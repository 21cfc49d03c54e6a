import subprocess
import sys
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from pipeline_lib.media import MediaError, MediaInfo, probe, read_frames
from pipeline_lib.media.read import read_all, read_window
from pipeline_lib.media.write import write_gif, write_mp4
from pipeline_lib.window import Window
from tests.support.footage import QUADRANTS, clock_frames, frame_numbers, noise_frames, quadrants, write_video

B_FRAMES = {"crf": "8", "g": "10", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", B_FRAMES),
        ("a.mkv", "libx264", B_FRAMES),
        ("a.ts", "libx264", B_FRAMES),
        ("a.avi", "libx264", B_FRAMES),
        ("a.avi", "mpeg4", None),
        ("a.webm", "libvpx-vp9", None),
    ],
)
def test_the_frame_on_show_is_read_in_any_container_and_order(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, clock_frames(48), 24, codec, options=options)
    assert probe(path) == MediaInfo(False, 64, 48, 48, pytest.approx(2, abs=0.002))
    assert frame_numbers(read_frames(path, np.arange(48) / 24)) == list(range(48))
    assert frame_numbers(read_frames(path, [1.99, 1.3, 1.3, 99])) == [47, 31, 31, 47]
    assert [frame_numbers(read_frames(path, [n / 24]))[0] for n in range(0, 48, 3)] == list(range(0, 48, 3))


def test_a_variable_rate_is_read_by_time(tmp_path):
    path = write_video(tmp_path / "a.mkv", clock_frames(5), 10, ticks=[0, 1, 2, 10, 200])
    assert frame_numbers(read_frames(path, [0.1, 0.5, 0.99, 1.0, 19, 20])) == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(("degrees", "mirror"), [(90, False), (180, False), (-90, False), (0, True)])
def test_the_display_matrix_is_applied(tmp_path, degrees, mirror):
    frames = clock_frames(2)
    path = write_video(tmp_path / "a.mp4", frames, prepare=lambda stream: stream.set_display_rotation(degrees, mirror))
    shown = np.rot90(frames[0], degrees // 90)[:, :: -1 if mirror else 1]
    [frame] = read_frames(path, [0])
    assert frame.shape == shown.shape == (probe(path).height, probe(path).width, 3)
    assert np.abs(quadrants(frame) - quadrants(shown)).max() <= 4


def test_wide_pixels_are_made_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert read_frames(write_video(tmp_path / "a.mp4", clock_frames(2), prepare=widen), [0]).shape == (1, 48, 96, 3)


@pytest.mark.parametrize(
    ("width", "matrix", "tag", "colour_range"),
    [(64, "ITU709", 1, 1), (64, "ITU601", 6, 2), (1280, "ITU601", 6, 1), (1280, "ITU709", 2, 1), (64, "ITU601", 2, 1)],
)
def test_colour_follows_the_tags_or_else_the_size(tmp_path, width, matrix, tag, colour_range):
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, colour_range
        return {"dst_colorspace": matrix, "dst_color_range": colour_range}

    path = write_video(tmp_path / "a.mp4", clock_frames(2, width=width), prepare=prepare)
    assert np.abs(quadrants(read_frames(path, [0])[0]) - QUADRANTS).max() <= 4


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_grey_lands_where_sdr_shows_it(tmp_path, transfer):
    """ITU-R BT.2408 puts an 18% grey card at 38% of the signal in both PQ and HLG: 26 of 203 nits."""

    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_trc = 9, transfer

    frames = np.full((2, 48, 64, 3), round(255 * 0.38), np.uint8)
    level = read_frames(write_video(tmp_path / "a.mp4", frames, prepare=prepare), [0]).mean()
    assert level == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=4)


def test_stills_are_upright_opaque_and_eight_bit(tmp_path):
    pixels = clock_frames(1)[0]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "turned.jpg", exif=exif, quality=98)
    assert probe(tmp_path / "turned.jpg") == MediaInfo(True, 48, 64, 1, 0)
    assert np.abs(quadrants(read_frames(tmp_path / "turned.jpg", [0])[0]) - QUADRANTS[[2, 0, 3, 1]]).max() <= 4
    Image.new("RGBA", (4, 4), (200, 100, 50, 128)).save(tmp_path / "misnamed.mp4", "PNG")
    assert read_frames(tmp_path / "misnamed.mp4", [0])[0, 0, 0].tolist() == [100, 50, 25]
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert (read_frames(tmp_path / "deep.png", [0]) == 100).all()


def test_an_animation_keeps_its_uneven_delays(tmp_path):
    first, *rest = map(Image.fromarray, clock_frames(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[100, 400, 50])
    assert probe(tmp_path / "a.gif") == MediaInfo(False, 64, 48, 3, 0.55)
    assert frame_numbers(read_frames(tmp_path / "a.gif", [0.09, 0.1, 0.49, 0.5])) == [0, 1, 1, 2]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.jpg"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    path, frames = tmp_path / name, noise_frames(0, 40, 128, 128)
    if name == "a.jpg":
        Image.fromarray(frames[0]).save(path)
    else:
        write_video(path, frames, muxer={"movflags": "faststart"} if name == "a.mp4" else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(MediaError, match=f"{name}.*(cut short|truncated)"):
        probe(path)


def test_a_playlist_opens_nothing(tmp_path):
    write_video(tmp_path / "a.mp4", clock_frames(3))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(MediaError, match="known format"):
        probe(tmp_path / "list.mp4")


def test_a_window_keeps_the_speed_and_crops_the_centre(tmp_path):
    frames = clock_frames(48, 64, 192)
    frames[:, :, :60] = frames[:, :, -60:] = 255
    path = write_video(tmp_path / "a.mp4", frames, 24)
    by_time = read_window(path, Window("seconds", 0.5, 1 / 8, 5, 32, 32))
    assert frame_numbers(by_time) == [12, 15, 18, 21, 24]
    assert np.abs(by_time[0, [2, -2], [2, -2]] - QUADRANTS[[0, 3]]).max() <= 12
    assert frame_numbers(read_window(path, Window("frames", 3, 2, 3, 32, 32))) == [3, 5, 7]


def test_a_replaced_file_is_read_afresh(tmp_path):
    assert probe(write_video(tmp_path / "a.mp4", clock_frames(3))).frames == 3
    assert probe(write_video(tmp_path / "a.mp4", clock_frames(7))).frames == 7


@pytest.mark.parametrize("width", [64, 1280])
def test_written_videos_keep_their_colours_and_rate(tmp_path, width):
    write_mp4(tmp_path / "a.mp4", clock_frames(5, width=width), 12.5)
    write_gif(tmp_path / "a.gif", clock_frames(5, width=width), 12.5)
    for name in ("a.mp4", "a.gif"):
        with av.open(str(tmp_path / name)) as container:
            assert [frame.time for frame in container.decode(video=0)] == pytest.approx(np.arange(5) / 12.5)
        assert np.abs(quadrants(read_all(tmp_path / name)[0]) - QUADRANTS).max() <= 4


@pytest.mark.parametrize("suffix", ["heic", "avif"])
@pytest.mark.parametrize("orientation", [1, 6, 3])
def test_phone_photos_are_read_upright(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels := clock_frames(1, 96, 128)[0]).save(
        tmp_path / f"a.{suffix}", exif=exif.tobytes(), quality=95
    )
    shown = np.rot90(pixels, {1: 0, 6: -1, 3: 2}[orientation])
    assert probe(tmp_path / f"a.{suffix}") == MediaInfo(True, shown.shape[1], shown.shape[0], 1, 0)
    assert np.abs(quadrants(read_frames(tmp_path / f"a.{suffix}", [0])[0]) - quadrants(shown)).max() <= 6

    (tmp_path / "cut").write_bytes((tmp_path / f"a.{suffix}").read_bytes()[:-40])
    with pytest.raises(MediaError, match="cannot be decoded"):
        probe(tmp_path / "cut")


def test_a_frame_past_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    for side in (16_000, 60_000):
        Image.new("L", (8, 8)).save(tmp_path / "a.png")
        content = bytearray((tmp_path / "a.png").read_bytes())
        content[16:24] = side.to_bytes(4) * 2
        content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
        (tmp_path / f"{side}.png").write_bytes(content)
        with pytest.raises(MediaError, match="over 250,000,000 pixels"):
            probe(tmp_path / f"{side}.png")
    monkeypatch.setattr("pipeline_lib.utils.input_limits.VIDEO_PIXELS", 3000)
    with pytest.raises(MediaError, match="64×48, over 3,000 pixels"):
        probe(write_video(tmp_path / "a.mp4", clock_frames(2)))


def test_transport_streams_that_were_joined_play_one_after_the_other(tmp_path):
    parts = [write_video(tmp_path / f"{first}.ts", clock_frames(16)[first : first + 8]) for first in (0, 8)]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert probe(tmp_path / "joined.ts").duration == 2
    assert frame_numbers(read_frames(tmp_path / "joined.ts", np.arange(16) / 8)) == list(range(16))


def test_stills_in_hdr_or_in_floats_are_not_read_as_dim(tmp_path):
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    Image.new("RGB", (64, 64), (148, 148, 148)).save(tmp_path / "white.heic", **tags)
    Image.new("F", (8, 8), 0.9).save(tmp_path / "white.tiff")
    assert min(read_frames(tmp_path / name, [0]).min() for name in ("white.heic", "white.tiff")) > 225


@pytest.mark.parametrize("module", ["dataset.probe", "dataset.frame_analysis", "extraction.decode"])
def test_what_decoder_processes_run_needs_no_large_library(module):
    script = f"import sys, pipeline_lib.{module}; print(*{{'torch', 'pandas', 'pydantic'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
