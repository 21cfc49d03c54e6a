"""Stand-ins for what decoders do in their workers. They import little, so that they start quickly."""

import os
import signal
import time
from pathlib import Path

from pipeline_lib.dataset import examine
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
    misbehave(wanted[1].path)
    return decode._decode(wanted)


def troubled_examine(item):
    misbehave(item[1])
    return examine._examine(item)


def troubled_measure(job):
    from pipeline_lib.dataset import measure

    misbehave(job[0].path)
    return measure.measure_scanned(job)
