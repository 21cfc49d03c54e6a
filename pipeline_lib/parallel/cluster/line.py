"""An agent's line to the head."""

import json
import os
import re
import select
import sys
import threading
from contextlib import suppress
from typing import Any

from pipeline_lib.parallel.cluster import MARK

_SILENCE_S = 300  # A head that loses power closes nothing, but its heartbeats end.


class Line:
    """Takes over this process's standard streams, and so those of its workers.

    What they print passes through a pipe, so that it cannot break into a message, nor fail once the head has gone.
    """

    def __init__(self) -> None:
        self._from_head, self._to_head = os.dup(0), os.dup(1)
        self._unread = b""
        self._writing = threading.Lock()
        printed, printing = os.pipe()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(printing, 1)
        os.dup2(printing, 2)
        os.close(printing)
        self._relay = threading.Thread(target=self._pass_on, args=(printed,), daemon=True)
        self._relay.start()

    def receive(self) -> dict[str, Any] | None:
        """The next message, or None if the head has gone."""
        while b"\n" not in self._unread:
            ready = select.select([self._from_head], [], [], _SILENCE_S)[0]
            if not ready or not (more := os.read(self._from_head, 2**16)):
                return None
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def send(self, **message: object) -> None:
        self._write(f"{MARK}{json.dumps(message)}\n".encode())

    def close(self, **message: object) -> None:
        """Send a last message, after all that was printed."""
        sys.stdout.flush()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
        self._relay.join(1)
        self.send(**message)

    def _pass_on(self, printed: int) -> None:
        rest = b""
        while more := os.read(printed, 2**16):
            *lines, rest = re.split(b"[\r\n]", rest + more)
            # A file's name, which workers print, must not pass for a message.
            self._write(b"".join(b" " * line.startswith(MARK.encode()) + line + b"\n" for line in lines))
        self._write(rest + b"\n")

    def _write(self, lines: bytes) -> None:
        with self._writing, suppress(OSError):
            while lines:
                lines = lines[os.write(self._to_head, lines) :]
