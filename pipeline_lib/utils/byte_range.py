"""A range of a file's or an object's bytes, read as a file of its own."""

import io
import os


class ByteRange(io.RawIOBase):
    """A subclass reads from `_offset + _position`, and moves `_position`."""

    def __init__(self, offset: int, size: int) -> None:
        self._offset = offset
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
