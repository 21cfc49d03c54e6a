"""Judge the demo's generated videos by their written MP4s."""

from pathlib import Path

import numpy as np

from pipeline_lib.dataset import demo
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.media.read import read_all, read_window


def follows_caption(requests: list[VideoRequest], folder: Path) -> dict[str, float] | None:
    """The share of the demo's prompts that get the colour, the direction and the shape asked for."""
    asked = [request for request in requests if request.prompt in demo.PROMPTS and request.clip is None]
    if not asked:
        return None
    right = []
    for request in asked:
        frames = read_all(folder / request.files["mp4"])
        right.append([seen in request.prompt.split() for seen in (*demo.judge(frames), demo.judge_shape(frames))])
    return dict(zip(("colour", "direction", "shape"), np.mean(right, axis=0).tolist(), strict=True))


def continues_image(requests: list[VideoRequest], folder: Path, footage: Path) -> dict[str, float] | None:
    """The share of validation first frames after which the shape is where the real clip's is, and of its colour."""
    verdicts = [
        demo.judge_continuation(
            read_all(folder / each.files["mp4"]), read_window(footage / each.clip.path, each.clip.window)
        )
        for each in requests
        if each.mask == "image_head" and each.clip and each.clip.held_out
    ]
    if not verdicts:
        return None
    place, colour = np.mean(verdicts, axis=0).tolist()
    return {"clips": len(verdicts), "place": place, "colour": colour}
