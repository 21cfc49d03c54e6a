"""Count the transitions that curation finds in real footage, and its false alarms.

    python -m tests.survey_transitions FOOTAGE WORK [--seed 0]

FOOTAGE is a folder of videos that have no gradual transitions. Their shots are joined and faded by FFmpeg, and are
also cropped, panned, zoomed and exposed anew. The edits are kept in WORK.
"""

import argparse
import json
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import av
import cv2
import numpy as np

from pipeline_lib.config.schema import Curate
from pipeline_lib.dataset.frame_analysis import measure
from tests.support.editing import faded, joined
from tests.support.footage import write_video

SIZE = (160, 96)
RATES = (12, 24, 25, 30)
LENGTHS_S = (0.3, 0.5, 1, 2, 3)
JOINS = {
    "dissolve": ["fade", "fade", "dissolve"],
    "straight wipe": ["wipeleft", "wiperight", "wipeup", "wipedown"],
    "other wipe": ["smoothleft", "diagtl", "circleopen", "radial", "horzopen", "vertclose", "wipetl"],
    "fade between shots": ["fadeblack", "fadewhite"],
}
EDITS = [*JOINS, "fade in or out"]
PLAIN = ["crop", "pan", "zoom", "exposure"]
OF_EACH = 40


class Shot:
    def __init__(self, name, pictures, times):
        self.name, self.pictures, self.times = name, pictures, times - times[0]

    def played(self, rng, seconds, fps):
        """From anywhere, and back and forth if it is too short."""
        length = self.times[-1]
        times = rng.uniform(0, max(0, length - seconds)) + np.arange(round(seconds * fps)) / fps
        times = length - abs(times % (2 * length) - length)
        return [self.pictures[number] for number in np.searchsorted(self.times, times - 1e-6)]


def shots_of(path, frames):
    with av.open(str(path)) as container:
        pictures = [frame.to_ndarray(format="rgb24", width=400, height=240) for frame in container.decode(video=0)]
    cuts = np.flatnonzero(frames["cut"] >= Curate().cut_threshold)
    for first, stop in pairwise([0, *cuts, min(len(frames), len(pictures))]):
        if stop - first >= 24:
            yield Shot(path.name, pictures[first:stop], frames["time"][first:stop])


def framed(pictures, share=1.0, place=0.5):
    """A part of each picture. `share` is of each side, and `place` goes from 0 to 1; either may change by frame."""
    shares, places = np.broadcast_to(share, len(pictures)), np.broadcast_to(place, (len(pictures), 2))
    frames = []
    for picture, share, place in zip(pictures, shares, places, strict=True):
        whole = np.array(picture.shape[1::-1])
        (left, top), (across, down) = place * (1 - share) * whole, share * whole / SIZE / 2
        matrix = np.array([[across, 0, left], [0, down, top]])
        flags, double = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (2 * SIZE[0], 2 * SIZE[1])
        part = cv2.warpAffine(picture, matrix, double, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        frames.append(cv2.resize(part, SIZE, interpolation=cv2.INTER_AREA))
    return np.stack(frames)


def edit(kind, number, shots, rng):
    """The frames of one case, and what is true of them."""
    fps, seconds, start = int(rng.choice(RATES)), LENGTHS_S[number % len(LENGTHS_S)], round(rng.uniform(1, 2), 2)
    shot, total = rng.choice(shots), start + seconds + 1.5
    truth = {"kind": kind, "seconds": seconds, "start": start, "end": start + seconds, "shots": shot.name}
    pictures = shot.played(rng, total, fps)
    if kind in JOINS:
        other, effect = rng.choice([each for each in shots if each.name != shot.name]), str(rng.choice(JOINS[kind]))
        frames = joined(framed(pictures), framed(other.played(rng, seconds + 1.5, fps)), fps, effect, start, seconds)
        return frames, fps, truth | {"effect": effect, "shots": f"{shot.name} {other.name}"}
    if kind == "fade in or out":
        direction, colour = str(rng.choice(["in", "out"])), str(rng.choice(["black", "white"]))
        start = 0 if direction == "in" else total - seconds
        frames = faded(framed(pictures), fps, direction, start, seconds, colour)
        return frames, fps, truth | {"effect": f"{direction} {colour}", "start": start, "end": start + seconds}

    progress = np.clip((np.arange(len(pictures)) / fps - start) / seconds, 0, 1)
    if rng.random() < 0.5:
        progress = progress**2 * (3 - 2 * progress)
    if rng.random() < 0.5:
        progress = 1 - progress
    share, place = rng.uniform(0.25, 0.6), rng.random(2)
    if kind == "crop":  # so that those who walk by fill the picture
        return framed(pictures, share * 0.7, place), fps, truth
    if kind == "pan":
        return framed(pictures, share, place + progress[:, None] * (place.round() * -1 + 1 - place)), fps, truth
    if kind == "zoom":
        return framed(pictures, share**progress, place), fps, truth
    gain = rng.choice([0.35, 0.5, 2, 3]) ** progress
    return (framed(pictures) * gain[:, None, None, None]).clip(0, 255).astype(np.uint8), fps, truth


def cases(footage, work, seed):
    """What is true of each video, by its path. The edits are made once."""
    index = work / f"{seed}.json"
    if not index.exists():
        rng, shots, truths = np.random.default_rng(seed), [], {}
        for path in sorted(footage.iterdir()):
            shots += shots_of(path, measure(path).frames)
            truths[str(path)] = {"kind": "as it is"}
        for kind in EDITS + PLAIN:
            for number in range(OF_EACH):
                path = work / f"{seed} {kind} {number}.mp4"
                frames, fps, truths[str(path)] = edit(kind, number, shots, rng)
                write_video(path, frames, fps, options={"crf": "23", "preset": "veryfast"})
        index.write_text(json.dumps(truths))
    return json.loads(index.read_text())


def outcome(frames, truth):
    times, is_marked = frames["time"], frames["transition"] > 0
    if truth["kind"] not in EDITS:
        return "false" if is_marked.any() else "left alone"
    progress = (times - truth["start"]) / truth["seconds"]
    if is_marked[(times < truth["start"] - 1) | (times > truth["end"] + 1)].any():
        return "false"
    if is_marked[(progress > 0.1) & (progress < 0.9)].all():
        return "found"
    return "found in part" if is_marked.any() else "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments, outcomes = parser.parse_args(), defaultdict(Counter)
    for path, truth in cases(arguments.footage, arguments.work, arguments.seed).items():
        outcomes[truth["kind"]][outcome(measure(Path(path)).frames, truth)] += 1
    for kind, counts in outcomes.items():
        print(f"{kind}: " + ", ".join(f"{number} {name}" for name, number in sorted(counts.items())))


if __name__ == "__main__":
    main()
