"""Build and load `device.cpp`. Nothing here imports torch, which must come after it."""

import ctypes
import enum
import functools
import hashlib
import importlib.machinery
import os
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")


class Notice(enum.IntEnum):
    """What the device tells its listener, with an address or an event, a size, a stream and an operator's name."""

    ALLOCATE = 0
    FREE = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()
    RECORD_STREAM = enum.auto()
    RECORD_EVENT = enum.auto()
    WAIT_EVENT = enum.auto()
    HOST_WAITS_FOR_STREAM = enum.auto()
    HOST_WAITS_FOR_EVENT = enum.auto()
    HOST_WAITS_FOR_DEVICE = enum.auto()
    HOST_STAGES_COPY = enum.auto()
    COPY_TO_PINNED = enum.auto()
    COPY_FROM_PINNED = enum.auto()
    FREE_PINNED = enum.auto()


Listener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)


@functools.cache
def library():
    loaded = ctypes.CDLL(str(_built()))
    loaded.held.restype = loaded.peak.restype = ctypes.c_int64
    loaded.set_limit.argtypes = [ctypes.c_int64]
    loaded.resize.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    loaded.resize.restype = ctypes.c_bool
    return loaded


def _built():
    """Once for each source and installation of torch. It takes about 15 s."""
    torch = Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        raise RuntimeError("The simulated GPU needs a CPU build of torch; see docs/testing.md.")
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{torch} {metadata.version('torch')}".encode()).hexdigest()[:16]
    target = Path(tempfile.gettempdir(), f"reelmill-simulated-gpu-{os.getuid()}-{key}.so")
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", _SOURCE, f"-I{torch}/include"]
            command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run([*command, "-o", target.with_suffix(".partial")], check=True)
            target.with_suffix(".partial").rename(target)
    return target
