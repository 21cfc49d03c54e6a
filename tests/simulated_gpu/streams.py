"""Find races between streams, and note each time that the host waits for the device.

The device does all work at once, so a missing wait would not show in the numbers. Vector clocks find it: each stream
knows how much of every other stream's work it is sure to come after. A copy to pinned memory is held back until the
host has waited for it, so a host that reads too early gets NaN.

Findings are appended to a file, where a test also sees those of other processes.
"""

import ctypes
import json
import os
import sys
import threading
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tests.simulated_gpu import LOG_VARIABLE
from tests.simulated_gpu.native import Notice

Clock = dict[int, int]
"""For each stream, a number of its operations."""


@dataclass
class _Block:
    home: int  # the stream that allocated it, and that will be given it again
    uses: Clock
    last_write: Clock = field(default_factory=dict)
    recorded: set[int] = field(default_factory=set)  # the streams that `record_stream` named


@dataclass
class _LateCopy:
    content: bytes
    clock: Clock


class Streams:
    def __init__(self):
        self._clocks = defaultdict(dict)
        self._host = {}  # what the host has waited for, and so all later work comes after
        self._events = {}
        self._blocks = {}
        self._freed_in_use = defaultdict(list)  # by home stream: the uses on others, and where it was freed
        self._late_copies = {}  # by address
        self._lock = threading.RLock()
        self.warns_of_waits = False

    def hear(self, notice, key, size, stream, name):
        with self._lock:
            match notice:
                case Notice.READ | Notice.WRITE if key in self._blocks:
                    self._access(self._blocks[key], stream, name.decode(), writes=notice == Notice.WRITE)
                case Notice.ALLOCATE:
                    self._allocate(key, stream)
                case Notice.FREE if key in self._blocks:
                    self._free(self._blocks.pop(key))
                case Notice.RECORD_STREAM if key in self._blocks:
                    self._blocks[key].recorded.add(stream)
                case Notice.RECORD_EVENT:
                    self._events[key] = dict(self._clocks[stream])
                case Notice.WAIT_EVENT:
                    _merge(self._clocks[stream], self._events.get(key, {}))
                case Notice.HOST_WAITS_FOR_STREAM if key in self._blocks:
                    pass  # A copy within the device: gloo hands DDP its result as a CPU tensor on the device's memory.
                case Notice.HOST_WAITS_FOR_STREAM:
                    self._host_waits(name.decode(), [self._clocks[stream]])
                case Notice.HOST_WAITS_FOR_EVENT:
                    self._host_waits(name.decode(), [self._events.get(key, {})], warns=False)
                case Notice.HOST_WAITS_FOR_DEVICE:
                    self._host_waits(name.decode(), list(self._clocks.values()))
                case Notice.HOST_STAGES_COPY:
                    self._host_waits(name.decode(), [])
                case Notice.COPY_TO_PINNED:
                    self._late_copies[key] = _LateCopy(ctypes.string_at(key, size), self._tick(stream))
                    ctypes.memset(key, 0xFF, size)
                case Notice.COPY_FROM_PINNED if key in self._late_copies:
                    if not self._follows(stream, self._late_copies[key].clock):
                        _report("race", "pinned memory is read before the copy to it has ended")
                    self._deliver(key)
                case Notice.FREE_PINNED:
                    for address in [each for each in self._late_copies if key <= each < key + size]:
                        del self._late_copies[address]

    def _tick(self, stream):
        clock = self._clocks[stream]
        clock[stream] = clock.get(stream, 0) + 1
        return {stream: clock[stream]}

    def _follows(self, stream, work):
        clock = self._clocks[stream]
        return all(time <= max(clock.get(other, 0), self._host.get(other, 0)) for other, time in work.items())

    def _access(self, block, stream, name, writes):
        if not self._follows(stream, block.uses if writes else block.last_write):
            _report("race", f"{name} {'writes' if writes else 'reads'} what another stream may be using")
        now = self._tick(stream)
        block.uses |= now
        if writes:
            block.last_write = now

    def _allocate(self, address, stream):
        # The caching allocator may hand out any block that this stream has freed.
        for uses, place in self._freed_in_use.pop(stream, ()):
            if not self._follows(stream, uses):
                _report("race", f"memory is used again that another stream may be using. It was freed at {place}")
        self._blocks[address] = _Block(stream, self._tick(stream))

    def _free(self, block):
        uses = {stream: time for stream, time in block.uses.items() if stream not in block.recorded}
        if not self._follows(block.home, uses):
            self._freed_in_use[block.home].append((uses, _place()))

    def _host_waits(self, what, clocks, warns=True):
        """torch's sync debug mode says nothing of a wait for an event."""
        _report("wait", what)
        if self.warns_of_waits and warns and clocks:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=4)
        for clock in clocks:
            _merge(self._host, clock)
        for address, copy in list(self._late_copies.items()):
            if all(time <= self._host.get(stream, 0) for stream, time in copy.clock.items()):
                self._deliver(address)

    def _deliver(self, address):
        if copy := self._late_copies.pop(address, None):
            ctypes.memmove(address, copy.content, len(copy.content))


def _merge(clock, other):
    for stream, time in other.items():
        clock[stream] = max(time, clock.get(stream, 0))


def _place():
    """The innermost function of the project that is running, as `training/loop.py:run_steps`."""
    frame = sys._getframe()
    while frame:
        _, found, path = frame.f_code.co_filename.rpartition("/pipeline_lib/")
        if found:
            return f"{path}:{frame.f_code.co_qualname}"
        frame = frame.f_back
    return "outside the project"


def _report(kind, what):
    if path := os.environ.get(LOG_VARIABLE):
        finding = {"kind": kind, "what": what, "place": _place(), "process": os.getpid()}
        with Path(path).open("a") as log:
            log.write(json.dumps(finding) + "\n")


class Findings:
    """Those since this was made, in this process and in its children."""

    def __init__(self):
        self._path = Path(os.environ[LOG_VARIABLE])
        self.clear()

    def clear(self):
        self._path.write_text("")

    @property
    def races(self):
        return sorted({f"{each['what']}, at {each['place']}" for each in self._of_kind("race")})

    @property
    def waits(self):
        """For each process, in their order: the place and what was waited for."""
        by_process = defaultdict(list)
        for each in self._of_kind("wait"):
            by_process[each["process"]].append((each["place"], each["what"]))
        return list(by_process.values())

    def _of_kind(self, kind):
        return [each for each in map(json.loads, self._path.read_text().splitlines()) if each["kind"] == kind]
