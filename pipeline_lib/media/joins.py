"""Lay the parts of an MPEG stream that was joined from several files on one clock."""

from typing import NamedTuple

import av

JOINABLE_FORMATS = ("mpegts", "mpeg")
_LONGEST_PAUSE_S = 600  # A longer step is another recording's clock. FFmpeg gives a long step back as one of 26 hours.


class Join(NamedTuple):
    """Where a file was appended to another."""

    position: int  # in bytes, of its first frame
    shift_s: float  # which is added to its timestamps
    begins_s: float  # after that shift


class Parts:
    """Takes a video stream's packets in the file's order, from the first."""

    def __init__(self) -> None:
        self.joins: list[Join] = []
        self.has_skipped = False  # frames that do not decode, or the time between two recordings
        self._pending: int | None = None  # the position of a part whose first key frame is yet to come
        self._last_dts: int | None = None
        self._shift = 0
        self._begins = 0
        self._next = 0
        self._reached = 0

    def place(self, packet: av.Packet) -> bool:
        """Shift its timestamps. False if it refers to frames that were cut off, as at the start of a capture."""
        if packet.dts is not None and self._last_dts is not None:
            has_leapt = (packet.dts - self._last_dts) * packet.time_base > _LONGEST_PAUSE_S
            self.has_skipped |= has_leapt
            if self._pending is None and (has_leapt or packet.dts < self._last_dts):
                self._pending = packet.pos or 0
        own = packet.dts if packet.pts is None else packet.pts
        if own is not None:
            self._last_dts = packet.dts
            if self._pending is not None and packet.is_keyframe:
                self._shift = self._reached - own
                self._begins = self._reached
                shift_s = float(self._shift * packet.time_base)
                self.joins.append(Join(self._pending, shift_s, float(self._begins * packet.time_base)))
                self._pending = None
        is_leading = bool(self.joins) and packet.pts is not None and packet.pts + self._shift < self._begins
        if self._pending is not None or is_leading:
            self.has_skipped = True
            return False

        self._next = (self._next if own is None else own + self._shift) + (packet.duration or 1)
        self._reached = max(self._reached, self._next)
        if packet.pts is not None:
            packet.pts += self._shift
        if packet.dts is not None:
            packet.dts += self._shift
        return True
