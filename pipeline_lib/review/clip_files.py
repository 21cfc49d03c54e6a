"""`reelmill clips`: each clip that is in use as a file of its own, cut and cropped, with its caption beside it."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from pipeline_lib.captioning.stored import with_expected_captions
from pipeline_lib.conditioning.captions import training_captions
from pipeline_lib.console import listing, pluralize, progress, say
from pipeline_lib.dataset.probe import probing_seconds
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic, write_text
from pipeline_lib.footage import curate_footage
from pipeline_lib.media import MediaError
from pipeline_lib.media.read import stream_frames
from pipeline_lib.media.write import write_mp4
from pipeline_lib.project import Project
from pipeline_lib.utils.input_limits import SLOWEST_PIXELS_PER_S
from pipeline_lib.utils.process_pool import Lost, isolated

_ENCODING_FACTOR = 10  # how much slower than decoding it may be
_LONGEST_STEM = 48


@dataclass(frozen=True)
class _ClipFile:
    source: Path
    target: Path
    start: float
    end: float
    frames: int
    size: tuple[int, int]  # of the source
    top: int
    left: int
    height: int
    width: int
    caption: str


def write_clips(root: Path, folder: Path) -> None:
    project = Project.load(root / "params.yaml", root)
    project.check_sources(root / "params.yaml")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ReelmillError(f"{folder} is not an empty folder. Delete it, or give another.")
    if any(folder.resolve().is_relative_to(place.resolve()) for place in project.sources.values()):
        raise ReelmillError(f"{folder} is within data.source, so its clips would be trained on twice. Give another.")
    clips, pending = with_expected_captions(project, curate_footage(project))
    if pending.clips:
        raise ReelmillError(f"there is no caption yet for {pluralize(pending.clips, 'clip')}. Run `dvc repro caption`.")

    files = list(_clip_files(project, clips[clips["kept"]], folder.absolute()))
    write_text(folder / ".gitignore", "*\n")  # Or `dvc exp run` could commit the footage.
    failures = {}
    workers = max(1, min(project.workers, len(files)))
    with (
        progress("clips", len(files)) as bar,
        closing(isolated(_write, files, _seconds, workers, ahead=2 * workers)) as results,
    ):
        for file, problem in results:
            if problem:
                failures[file.target.name] = problem.reason if isinstance(problem, Lost) else problem
            bar.update()
    say(f"Wrote {pluralize(len(files) - len(failures), 'clip')} with their captions to {folder}")
    if (clips["extra_inputs"] != "").any():
        say("Their control videos, masks and reference images are not written, and the originals are not cut to match.")
    if failures:
        say(f"Left out: {len(failures):,}{listing(list(failures), list(failures.values()), '')}")


def _clip_files(project: Project, clips: pd.DataFrame, folder: Path) -> Iterator[_ClipFile]:
    data = project.params.data
    taken = set()
    for clip in clips.itertuples():
        part = "regularization" if clip.source in data.regularization else "train"
        stem = name = f"{'validation' if clip.split == 'holdout' else part}/{_stem(clip)}"
        copies = 1
        while name.casefold() in taken:
            copies += 1
            name = f"{stem}-{copies}"
        taken.add(name.casefold())
        yield _ClipFile(
            source=project.source_folder(clip.source) / clip.path,
            target=folder / f"{name}.{'png' if clip.is_image else 'mp4'}",
            start=clip.start,
            end=clip.end,
            frames=clip.frames,
            size=(clip.height + clip.crop_top + clip.crop_bottom, clip.width + clip.crop_left + clip.crop_right),
            top=clip.crop_top,
            left=clip.crop_left,
            height=clip.height,
            width=clip.width,
            caption="\n".join(training_captions(clip.captions, data, clip.source)),
        )


def _stem(clip: Any) -> str:
    """The file's name, and for a video the clip's start in milliseconds."""
    stem = re.sub(r"[^\w-]+", "_", PurePosixPath(clip.path).stem)[:_LONGEST_STEM].lstrip("-") or "clip"
    return stem if clip.is_image else f"{stem}-{round(1000 * clip.start):08}"


def _seconds(file: _ClipFile) -> float:
    return (
        probing_seconds(file.source)
        + _ENCODING_FACTOR * file.frames * file.size[0] * file.size[1] / SLOWEST_PIXELS_PER_S
    )


def _write(file: _ClipFile) -> str | None:
    """Returns why the clip cannot be read, if it cannot. A video keeps its frames, at their mean rate."""
    is_image = file.target.suffix == ".png"
    height, width = (file.height, file.width) if is_image else (file.height // 2 * 2, file.width // 2 * 2)
    if not height or not width:
        return "it is too small for a video"
    step = (file.end - file.start) / file.frames
    whole = stream_frames(file.source, file.start + step * (np.arange(file.frames) + 0.5), file.size)
    frames = (np.ascontiguousarray(each[file.top : file.top + height, file.left : file.left + width]) for each in whole)
    try:
        with atomic(file.target) as partial:
            if is_image:
                Image.fromarray(next(frames)).save(partial, "png")
            else:
                write_mp4(partial, frames, 1 / step)
    except MediaError as error:
        return error.reason
    write_text(file.target.with_suffix(".txt"), file.caption + "\n")
    return None
