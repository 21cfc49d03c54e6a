"""Shots joined and faded by FFmpeg's own filters. Frames are uint8 [T, H, W, 3]."""

from fractions import Fraction

import av
import numpy as np


def joined(first, second, fps, kind, start_s, seconds):
    """`kind` is a transition of the `xfade` filter. The second shot begins at `start_s`."""
    return _filtered([first, second], fps, "xfade", f"transition={kind}:offset={start_s}:duration={seconds}", "yuv444p")


def faded(shot, fps, direction, start_s, seconds, colour="black"):
    """`direction` is "in" or "out"."""
    return _filtered([shot], fps, "fade", f"t={direction}:st={start_s}:d={seconds}:c={colour}", "rgb24")


def _filtered(shots, fps, name, arguments, pixel_format):
    graph, period = av.filter.Graph(), 1 / Fraction(fps)
    height, width = shots[0].shape[1:3]
    layout = f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base={period}:frame_rate={1 / period}"
    sources = [graph.add("buffer", f"{layout}:pixel_aspect=1") for _ in shots]
    effect, sink = graph.add(name, arguments), graph.add("buffersink")
    for number, source in enumerate(sources):
        source.link_to(effect, 0, number)
    effect.link_to(sink)
    graph.configure()

    for source, shot in zip(sources, shots, strict=True):
        for number, pixels in enumerate(shot):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels)).reformat(format=pixel_format)
            frame.pts, frame.time_base = number, period
            source.push(frame)
        source.push(None)
    frames = []
    while True:
        try:
            frames.append(sink.pull().to_ndarray(format="rgb24"))
        except av.EOFError:
            return np.stack(frames)
