"""A container's crop, and video whose shape changes on the way."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from pipeline_lib.config.schema import Curate
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.scan import scan
from pipeline_lib.media import probe, read_frames
from pipeline_lib.media.read import read_all
from pipeline_lib.store import Store
from tests.support.footage import clock_frames, frame_numbers, write_video


def with_clean_aperture(path, width, height, right, down):
    """Adds a `clap` box to a MOV whose index is at its end."""
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    moov = data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, moov) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(box))
    at = data.index(b"avcC", moov) - 4
    path.write_bytes(data[:at] + box + data[at:])
    return path


def copied(sources, target):
    """The packets of each, one after the other, at 8 frames a second."""
    with av.open(str(target), "w") as output:
        stream, offset_s = None, 0
        for source in sources:
            with av.open(str(source)) as container:
                part = container.streams.video[0]
                stream, count = stream or output.add_stream_from_template(part, opaque=True), 0
                for count, packet in enumerate((each for each in container.demux(part) if each.size), 1):  # noqa: B007
                    shift = round(offset_s / part.time_base) - part.start_time
                    packet.dts = packet.pts = packet.pts + shift
                    packet.stream = stream
                    output.mux(packet)
                offset_s += Fraction(count, 8)
    return target


def disc(height, width, pixel_aspect=1, brightness=90):
    rows, columns = np.mgrid[:height, :width]
    inside = np.hypot(rows - height / 2, (columns - width / 2) * float(pixel_aspect)) < 24
    return np.broadcast_to(np.where(inside, 250, brightness).astype(np.uint8)[..., None], (16, height, width, 3))


def roundness(frames):
    lit = frames[..., 1] > 180
    return lit.any(1).sum(1) / lit.any(2).sum(1)


def recording(folder, name, codec, *parts):
    """Each part is a height, a width and the shape of its pixels."""
    options = {
        "libx264": {"bf": "0", "x264-params": "repeat-headers=1"},
        "libx265": {"x265-params": "bframes=0:repeat-headers=1:log-level=none:pools=none"},
    }.get(codec, {"b": "2M"})
    paths = []
    for number, (height, width, aspect) in enumerate(parts):

        def prepare(stream, aspect=aspect):
            stream.codec_context.sample_aspect_ratio = Fraction(aspect)

        path = folder / f".{number}.{'ts' if name.endswith('.ts') else name.rpartition('.')[2]}"
        paths.append(write_video(path, disc(height, width, aspect), 8, codec, options=options, prepare=prepare))
    return copied(paths, folder / name)


@pytest.mark.parametrize("suffix", ["mov", "mkv"])
def test_a_containers_crop_is_applied(suffix, tmp_path):
    frames = np.zeros((6, 64, 96, 3), np.uint8)
    frames[:, 12:60, 8:72] = clock_frames(6)
    path = with_clean_aperture(write_video(tmp_path / "a.mov", frames, options={"crf": "4", "bf": "0"}), 64, 48, -8, 4)
    path = copied([path], tmp_path / "b.mkv") if suffix == "mkv" else path
    info = probe(path)
    assert (info.height, info.width, info.corrections) == (48, 64, "container crop")
    assert abs(read_all(path).astype(int) - clock_frames(6)).mean() < 4
    assert frame_numbers(read_frames(path, [0.5])) == [4]
    assert av.logging.get_level() is None


@pytest.mark.parametrize(
    ("name", "codec", "middle"),
    [
        ("a.ts", "libx264", (160, 96, 1)),
        ("a.ts", "libx264", (96, 160, 2)),
        ("a.ts", "libx265", (96, 96, 1)),
        ("a.ts", "mpeg2video", (96, 96, 1)),
        ("a.ts", "mpeg4", (96, 96, 1)),
        ("a.ts", "mpeg4", (96, 160, 2)),
        ("a.mkv", "libx264", (64, 192, 1)),
        ("a.mp4", "libx264", (160, 96, 1)),
        ("a.webm", "libvpx", (160, 96, 1)),
        ("a.webm", "libvpx-vp9", (160, 96, 1)),
    ],
)
def test_a_disc_stays_round_when_the_shape_changes(name, codec, middle, tmp_path):
    path = recording(tmp_path, name, codec, (96, 160, 1), middle, (96, 160, 1))
    info = probe(path)
    assert (info.height, info.width, info.frames, info.corrections) == (96, 160, 48, "changing shape")
    assert roundness(read_all(path)) == pytest.approx(1, abs=0.1)
    assert roundness(read_frames(path, [2.5])) == pytest.approx(1, abs=0.1)


def test_a_change_of_size_alone_corrects_nothing(tmp_path):
    path = recording(tmp_path, "a.ts", "libx264", (96, 160, 1), (192, 320, 1))
    assert probe(path).corrections == ""
    assert read_all(path).min() > 60


def test_curation_cuts_where_the_shape_changes_and_crops_the_bars(tmp_path):
    recording(tmp_path, "a.ts", "libx264", (96, 160, 1), (160, 96, 1))
    store, sources = Store(tmp_path / ".store"), {"here": tmp_path}
    files = scan(sources, store, "a disc", 1, [])
    clips = curate_files(files, Curate(drop_static=False, holdout=0), 0, Measurer(sources, store, 1))
    assert clips[["start", "end", "height", "width"]].to_numpy().tolist() == [[0, 2, 96, 160], [2, 4, 96, 58]]


def combed():
    frames = np.zeros((8, 64, 128, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[::2, 8 * number : 8 * number + 24] = frame[1::2, 8 * number + 4 : 8 * number + 28] = 200
    return frames


def combing(frames):
    return abs(np.diff(frames.astype(int), axis=1)).mean((1, 2, 3))


@pytest.mark.parametrize("codec", ["mpeg2video", "libx264"])
def test_interlaced_frames_after_a_progressive_start_are_deinterlaced(codec, tmp_path):
    parts = [
        write_video(tmp_path / f"{name}.ts", combed(), 8, codec, options={"b": "8M", "bf": "0"} | flags)
        for name, flags in (("title", {}), ("film", {"flags": "+ildct+ilme"}))
    ]
    path = copied(parts, tmp_path / "broadcast.ts")
    assert probe(path).corrections == "deinterlaced"
    assert combing(read_all(path)[9:]).max() < combing(read_all(path)[:8]).min() / 3


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_video_that_only_its_container_flags_is_deinterlaced(codec, tmp_path):
    def top_field_first(stream):
        stream.codec_context.field_order = 2

    path = write_video(tmp_path / "a.mkv", combed(), 8, codec, options={"b": "8M"}, prepare=top_field_first)
    assert probe(path).corrections == "deinterlaced"
    assert combing(read_all(path)).max() < combing(combed()).min() / 3


def test_a_crop_within_a_chroma_sample_keeps_the_colours(tmp_path):
    def ten_bits(stream):
        stream.pix_fmt = "yuv422p10le"

    frames = np.broadcast_to(np.uint8([220, 40, 40]), (2, 64, 96, 3))
    path = with_clean_aperture(write_video(tmp_path / "a.mov", frames, prepare=ten_bits), 78, 62, 0, 0)
    assert abs(read_all(path).astype(int) - frames[:, :62, :78]).max() <= 4
