"""Stand-ins for what decoders do in their workers. They import little, so that they start quickly."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from pipeline_lib.dataset import probe
from pipeline_lib.extraction import decode

_SIGNALS = {"crashes": signal.SIGSEGV, "killed": signal.SIGKILL}


def misbehave(path):
    """As the file's name says."""
    stem = Path(path).stem
    if stem in _SIGNALS:
        os.kill(os.getpid(), _SIGNALS[stem])
    if stem == "starves":
        raise MemoryError
    if stem == "sleeps once" and not (slept := Path(path).with_suffix(".slept")).exists():
        slept.touch()
        stem = "hangs"
    time.sleep(600 * (stem == "hangs"))


def troubled_decode(wanted):
    misbehave(wanted[1].file.path)
    return decode._decode(wanted)


def black_frames(wanted):
    window = wanted[1].window
    return {decode.FRAMES: np.zeros((window.frames, window.height, window.width, 3), np.uint8)}


def troubled_probe(item):
    misbehave(item[1])
    return probe._probe_one(item)


def troubled_measure(job):
    misbehave(job[0].path)
    from pipeline_lib.dataset import frame_analysis  # Only now, or the time limit could pass during it.

    return frame_analysis.measure_scanned(job)
