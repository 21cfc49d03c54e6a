"""Write what each controlled validation video was given, beside the clip that it came from."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline_lib.extraction.shown import control_as_shown
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.media import MediaError
from pipeline_lib.media.read import read_window
from pipeline_lib.media.write import write_mp4
from pipeline_lib.project import Project


def write_controls(project: Project, videos: VideoGenerator, folder: Path) -> dict[VideoRequest, str]:
    """Each one's file within `folder`. They are read from the footage, so there is none where that is gone."""
    written = {}
    for request in videos.requests:
        if (clip := request.clip) and project.model.spec.control:
            with suppress(MediaError, OSError):
                source = project.source_folder(clip.source)
                frames = read_window(source / clip.path, clip.window)
                control = videos.control_of(request)
                if shown := control_as_shown(control, frames, source, clip.path, clip.window, clip.encoded.inputs):
                    name = f"controls/{request.name}.mp4"
                    write_mp4(folder / name, np.concatenate([*shown, frames], axis=2), project.params.buckets.fps)
                    written[request] = name
    return written
