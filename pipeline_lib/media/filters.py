"""Deinterlace and crop frames, with FFmpeg's filters."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby

import av
from av.filter import Graph
from av.video.frame import VideoFrame

from pipeline_lib.media.shape import Crop

Numbered = tuple[int, VideoFrame]


def deinterlaced(numbered: Iterator[Numbered], parity: str | None = None) -> Iterator[Numbered]:
    """Each frame, deinterlaced with the help of its neighbours. Without a `parity`, only flagged frames change."""
    which = {"deint": "all", "parity": parity} if parity else {"deint": "interlaced"}
    for _, alike in groupby(numbered, lambda each: (each[1].width, each[1].height, each[1].format.name)):
        first = next(alike)
        graph = _graph_for(first[1], "bwdif", mode="send_frame", **which)
        waiting: deque[Numbered] = deque()
        for each in chain([first], alike, [None]):
            if each:
                waiting.append(each)
            graph.vpush(each[1] if each else None)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    result = graph.vpull()
                    number, source = waiting.popleft()
                    yield number, source if source.is_corrupt else result  # The filter drops that flag.


def cropped(frames: Iterator[VideoFrame], crop: Crop) -> Iterator[VideoFrame]:
    top, bottom, left, right = crop
    # Inwards to a whole chroma sample. The filter garbles colours of over 8 bits if it begins within one.
    x = f"ceil({left}/hsub)*hsub"
    y = f"ceil({top}/vsub)*vsub"
    area = {"x": x, "y": y, "w": f"max(1,iw-{right}-{x})", "h": f"max(1,ih-{bottom}-{y})"}
    for _, alike in groupby(frames, lambda each: (each.width, each.height, each.format.name)):
        first = next(alike)
        graph = _graph_for(first, "crop", exact="1", **area)
        for frame in chain([first], alike):
            graph.vpush(frame)
            result = graph.vpull()
            yield frame if frame.is_corrupt else result


def _graph_for(frame: VideoFrame, name: str, **options: str) -> Graph:
    graph = Graph()
    graph.threads = 1  # Callers decode several files at once.
    graph.link_nodes(
        graph.add("buffer", video_size=f"{frame.width}x{frame.height}", pix_fmt=frame.format.name, time_base="1/1000"),
        graph.add(name, None, **options),
        graph.add("buffersink"),
    ).configure()
    return graph
