"""Real media files, written with PyAV and Pillow directly and not with the code under test."""

from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from PIL import Image

QUADRANTS = np.array([[200, 40, 40], [40, 180, 60], [50, 60, 200], [220, 200, 50]])


def clock_frames(count, height=48, width=64):
    """Four coloured quadrants, and a centre whose grey level tells the frame's number."""
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = QUADRANTS.reshape(2, 2, 3).repeat(height // 2, 0).repeat(width // 2, 1)
    levels = 20 + 4 * np.arange(count)
    frames[:, height // 3 : -height // 3, width // 3 : -width // 3] = levels[:, None, None, None]
    return frames


def frame_numbers(frames):
    centre = frames[:, frames.shape[1] // 2, frames.shape[2] // 2].mean(-1)
    return np.rint((centre - 20) / 4).astype(int).tolist()


def quadrants(frame):
    height, width = frame.shape[:2]
    return frame[np.ix_([height // 6, -height // 6], [width // 6, -width // 6])].reshape(4, 3).astype(int)


@dataclass(frozen=True)
class Track:
    """Sound for `write_video`. Each of `parts` is when it begins in seconds, and its samples, for every channel."""

    parts: list
    codec: str = "aac"
    rate: int = 48000
    layout: str = "stereo"
    options: dict | None = None

    def packets(self, stream):
        size = stream.codec_context.frame_size or 1024
        for begins, samples in self.parts:
            for offset in range(0, len(samples), size):
                planes = np.tile(samples[offset : offset + size].astype(np.float32), (stream.layout.nb_channels, 1))
                frame = av.AudioFrame.from_ndarray(planes, "fltp", self.layout)
                frame.sample_rate, frame.time_base = self.rate, Fraction(1, self.rate)
                frame.pts = round(begins * self.rate) + offset
                yield from stream.encode(frame)
        yield from stream.encode()


def write_video(
    path, frames, fps=8, codec="libx264", *, ticks=None, options=None, muxer=None, prepare=None, track=None
):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"fflags": "+bitexact"} | (muxer or {})) as container:
        same_bytes = {"x264-params": "cpu-independent=1"} if codec == "libx264" else {}
        stream = container.add_stream(codec, Fraction(fps), same_bytes | (options or {"crf": "8", "b": "2M"}))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        convert = (prepare(stream) if prepare else None) or {}
        if track:
            sound = container.add_stream(track.codec, track.rate, track.options, layout=track.layout)
            container.start_encoding()
            container.mux(list(track.packets(sound)))
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels)).reformat(format=stream.pix_fmt, **convert)
            frame.pts, frame.time_base = tick, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def noise_frames(seed, count, height, width):
    coarse = np.random.default_rng(seed).integers(256, size=(count, height // 8, width // 8, 3), dtype=np.uint8)
    return coarse.repeat(8, 1).repeat(8, 2)


def pan(seed, frames=12, size=(72, 128), speed=2):
    """Across coloured tiles, none of them black."""
    tiles = np.random.default_rng(seed).integers(50, 220, size=(size[0] // 12 + 1, 60, 3), dtype=np.uint8)
    scene = tiles.repeat(12, 0).repeat(12, 1)[: size[0]]
    return np.stack([np.roll(scene, -speed * number, 1)[:, : size[1]] for number in range(frames)])


def add_scenes(folder, name, seed, lengths=(12, 24, 12), caption=None):
    """A video of 12 frames a second with a cut after each scene. It has no caption unless one is given."""
    scenes = [pan(10 * seed + number, length) for number, length in enumerate(lengths)]
    path = write_video(folder / name, np.concatenate(scenes), 12)
    if caption:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def add_clip(folder, name, seed, *, frames=5, size=(32, 32), fps=8, caption=None, sound=False):
    """A captioned video, or a still if the name ends in .png."""
    path, pixels = folder / name, noise_frames(seed, frames, *size)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(pixels[0]).save(path)
    else:
        tone = 0.3 * np.sin(np.arange(48000 * frames // fps) * 0.02 * (1 + seed))
        write_video(path, pixels, fps, track=Track([(0, tone)]) if sound else None)
    path.with_suffix(".txt").write_text(caption or f"clip number {seed}", encoding="utf-8")
    return path


def add_extra_inputs(folder, settings):
    """Those that these settings train on. Each clip gets a control, and every other one the rest."""
    for number, caption in enumerate(sorted(folder.glob("*.txt"))):
        [clip] = (each for each in folder.glob(f"{caption.stem}.*") if each != caption)
        with av.open(str(clip)) as container:
            frames, *size, _ = np.stack([each.to_ndarray(format="rgb24") for each in container.decode(video=0)]).shape
        left_half = np.zeros((*size, 3), np.uint8)
        left_half[:, : size[1] // 2] = 255
        if settings.get("train.control.file"):
            add_clip(folder / "control", clip.name, 50 + number, frames=frames, size=size).with_suffix(".txt").unlink()
        if number % 2:
            continue
        if settings.get("train.control.file"):
            Image.fromarray(left_half).save(folder / f"{clip.stem}_mask.png")
        if settings.get("train.loss_mask.enabled"):
            Image.fromarray(255 - left_half).save(folder / f"{clip.stem}_loss_mask.png")
        for image in range(settings.get("train.control.references", 0)):
            shape = [(32, 48), (48, 32)][size[0] > size[1]]
            Image.fromarray(noise_frames(70 + number + image, 1, *shape)[0]).save(
                folder / f"{clip.stem}_ref{image}.png"
            )


def add_mixed_footage(folder):
    """Eleven usable files of mixed sizes, lengths and rates."""
    for seed in range(5):
        add_clip(folder, f"short-{seed}.mp4", seed)
    for seed in range(5, 8):
        add_clip(folder, f"wide/{seed}.mkv", seed, frames=30, size=(48, 88), fps=24)
    for seed in range(8, 11):
        add_clip(folder, f"still-{seed}.png", seed, size=(40, 40))


def damage_middle(path):
    """Leave the header and the first frame sound, so that only decoding further finds the fault."""
    with av.open(str(path)) as container:
        packet = [each for each in container.demux(video=0) if each.size][3]
        start, size = packet.pos, packet.size
    content = bytearray(path.read_bytes())
    content[start : start + size] = b"\xff" * size
    path.write_bytes(content)
