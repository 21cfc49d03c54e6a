"""A window's control and other extra inputs as pictures, for people to check against the clip."""

from pathlib import Path

import numpy as np

from pipeline_lib.conditioning.control import FILE, Control
from pipeline_lib.dataset.extra_inputs import ExtraInputs
from pipeline_lib.extraction.decode import read_input
from pipeline_lib.window import Window


def control_as_shown(
    control: Control, frames: np.ndarray, folder: Path, path: str, window: Window, inputs: ExtraInputs
) -> list[np.ndarray]:
    """Any reference images, and the control video unless it is empty: uint8, each in the shape of the clip's `frames`.

    `folder` is the source's, and `path` the clip's within it.
    """
    shown = [read_input(each, folder / each.path, folder / path, window) for each in inputs.references]
    if control != Control():
        files = (inputs.control, inputs.mask) if control.kind == FILE else ()
        read = [read_input(each, folder / each.path, folder / path, window) if each else None for each in files]
        shown.append(control.pixels(frames, *read)[0].astype(np.uint8))
    return [np.broadcast_to(each, frames.shape) for each in shown]
