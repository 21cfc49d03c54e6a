"""Synthetic footage for the benchmark, encoded as cameras and sites do: H.264 with B-frames."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

FPS = 30
_LOOP_S = 2
_BT601 = 6


def write_footage(path: Path, seconds: int, height: int, width: int) -> Path:
    """A pan over detail of several sizes. Two seconds are encoded, and repeated."""
    rng = np.random.default_rng(0)
    loop = path.with_suffix(".loop.mp4")
    size = width + 4 * FPS * _LOOP_S, height
    layers = (
        rng.integers(256, size=(height // cell + 1, size[0] // cell + 1, 3), dtype=np.uint8) for cell in (96, 24, 6)
    )
    scene = sum(
        weight * np.asarray(Image.fromarray(each).resize(size), np.float32)
        for weight, each in zip((0.6, 0.25, 0.15), layers, strict=True)
    )
    with av.open(str(loop), "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast", "crf": "20"})
        stream.height = height
        stream.width = width
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _BT601  # which is what PyAV converts with
        for number in range(FPS * _LOOP_S):
            noise = 2 * rng.standard_normal((height, width, 1), np.float32)
            picture = np.asarray(scene)[:, 3 * number : 3 * number + width] + noise
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture.clip(0, 255).astype(np.uint8))))
        container.mux(stream.encode())
    with av.open(str(path), "w") as target:
        for turn in range(max(1, seconds // _LOOP_S)):
            with av.open(str(loop)) as source:
                copy = target.streams[0] if turn else target.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.pts is not None and packet.dts is not None:
                        later = round(Fraction(turn * _LOOP_S) / packet.time_base)
                        packet.pts += later
                        packet.dts += later
                        packet.stream = copy
                        target.mux(packet)
    loop.unlink()
    return path


def distinct_copy(content: bytes, number: int) -> bytes:
    """The same pictures under another hash. Players skip this box in an MP4, and all that follows a PNG's end."""
    return content + (16).to_bytes(4) + b"free" + number.to_bytes(8)


def write_stills(folder: Path, number: int) -> None:
    """Write tiny images that all differ, each with a caption of its own."""
    rng = np.random.default_rng(0)
    for each in range(number):
        path = folder / f"{each // 1000:03}" / f"{each:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
        path.with_suffix(".txt").write_text(caption(each))


def caption(number: int) -> str:
    """A distinct caption of a usual length."""
    return f"Clip {number}: " + "a slow pan across a quiet street at dusk, " * 5
