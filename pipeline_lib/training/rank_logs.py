"""Each rank's own logs, which keep only their latest lines."""

from pathlib import Path

from pipeline_lib.fileio import atomic

KEPT_BYTES = 2**26  # of each kind of log, over all ranks: the losses of over a million samples


class TrimmedLog:
    """A file to append lines to. At twice its rank's share of KEPT_BYTES, its older half goes."""

    def __init__(self, path: Path, world_size: int, header: str = "") -> None:
        self._path = path
        self._header = header.encode()
        self._share = KEPT_BYTES // world_size
        self._file = path.open("ab")
        if header:
            self.write("\n" if self._file.tell() else header)  # A kill may have left half a line.

    def write(self, lines: str) -> None:
        self._file.write(lines.encode())
        self._file.flush()
        if self._file.tell() > 2 * self._share:
            self._trim()

    def close(self) -> None:
        self._file.close()

    def _trim(self) -> None:
        self._file.close()
        with self._path.open("rb") as old:
            old.seek(-self._share, 2)
            old.readline()
            latest = old.read()
        with atomic(self._path) as partial:
            partial.write_bytes(self._header + latest)
        self._file = self._path.open("ab")
