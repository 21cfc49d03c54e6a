"""Footage behind a URL, through fsspec: listings, versions, and reads by range with retries.

A failure of the storage is a `StorageError`. That is no `OSError`, so that no reader takes it for a file's fault.
"""

import errno
import hashlib
import io
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from pipeline_lib.errors import StorageError, first_line
from pipeline_lib.fileio import atomic
from pipeline_lib.utils.byte_range import ByteRange
from pipeline_lib.utils.hashing import digest

if TYPE_CHECKING:
    _NativePath = Path
else:
    _NativePath = type(Path())  # Before Python 3.12, `Path` itself cannot be subclassed.

Result = TypeVar("Result")

CACHE_VARIABLE = "REELMILL_OBJECT_CACHE"
REQUESTS_AT_ONCE = 32
_URL = re.compile(r"[a-z][a-z0-9+.-]+://")
BLOCK_BYTES = 2**20
_WAITS_S = (0.5, 2, 8)  # before each retry
# What S3, Azure, Google Cloud Storage, the Hugging Face Hub, HTTP and SFTP call a version, the best first.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime")
_DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_KEPT = "finished work is kept"


class Object(NamedTuple):
    is_folder: bool
    size: int
    version: str  # empty if the server gives none

    @property
    def signature(self) -> str:
        return digest(self.size, self.version)


_listings: dict[str, dict[str, Object]] = {}
_objects: dict[str, Object | None] = {}
_thread = threading.local()


def is_url(path: object) -> bool:
    return bool(_URL.match(str(path)))


def as_path(path: str | os.PathLike[str]) -> Path:
    return RemotePath(path) if is_url(path) else Path(path)


def cache_in(folder: Path) -> None:
    """Where this process and those that it starts keep captions, manifests and the indexes of tars."""
    os.environ[CACHE_VARIABLE] = str(folder)


def forget() -> None:
    """Have the next questions go to the server. Until then, each folder is listed once."""
    _listings.clear()
    _objects.clear()


class RemotePath(_NativePath):
    """A URL, with those methods of `Path` that reading a source takes."""

    def __str__(self) -> str:
        return re.sub(":/*", "://", super().__str__().replace(os.sep, "/"), count=1)

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self, **_: Any) -> bool:
        return find(self) is not None

    def is_dir(self, **_: Any) -> bool:
        found = find(self)
        return found is not None and found.is_folder

    def is_file(self, **_: Any) -> bool:
        found = find(self)
        return found is not None and not found.is_folder

    def stat(self, **_: Any) -> os.stat_result:
        """Only its size is set."""
        return os.stat_result((0, 0, 0, 0, 0, 0, describe(self).size, 0, 0, 0))

    def iterdir(self) -> Generator[Self, None, None]:
        yield from (self / name for name in list_folder(self))

    def open(self, mode: str = "r", buffering: int = -1, *_: Any, **text_options: Any) -> Any:
        """For manifests: what is read is cached, so that the next scan reads nothing."""
        raw = RemoteFile(self, is_cached=True)
        if buffering == 0:
            return raw
        file = io.BufferedReader(raw, BLOCK_BYTES)
        return file if "b" in mode else io.TextIOWrapper(file, **text_options)


def list_folder(url: str | Path) -> dict[str, Object]:
    """What lies directly in a folder, by name. Empty if there is no such folder."""
    url = str(url).rstrip("/")
    if url not in _listings:
        entries = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            own, listed = _ask(url, lambda storage, path: (path, storage.ls(path, detail=True)))
            for details in listed:
                folder, _, name = details["name"].rstrip("/").rpartition("/")
                if folder == own.rstrip("/"):  # The list may hold the folder's own marker, and a page any link.
                    entries[name] = _object_of(details)
        _listings[url] = entries
    return _listings[url]


def find(url: str | Path, afresh: bool = False) -> Object | None:
    """The object or folder, if there is one. A listing of its folder answers without a request."""
    url = str(url).rstrip("/")
    if not afresh:
        if url in _objects:
            return _objects[url]
        folder, _, name = url.rpartition("/")
        listing = _listings.get(folder)
        if listing and (name not in listing or listing[name].is_folder or listing[name].version):
            return listing.get(name)
    try:
        _objects[url] = _object_of(_ask(url, lambda storage, path: storage.info(path)))
    except FileNotFoundError:
        _objects[url] = None
    return _objects[url]


def describe(url: str | Path, afresh: bool = False) -> Object:
    if (found := find(url, afresh)) is None:
        raise FileNotFoundError(errno.ENOENT, "No such object", str(url))
    return found


def open_object(url: str | Path, buffer_bytes: int = BLOCK_BYTES) -> io.BufferedReader:
    return io.BufferedReader(RemoteFile(url), buffer_bytes)


class RemoteFile(ByteRange):
    """An object, or `size` bytes of it from `offset` on. Each read is one request for that range."""

    def __init__(self, url: str | Path, offset: int = 0, size: int | None = None, is_cached: bool = False) -> None:
        self._url = str(url)
        self._is_cached = is_cached
        super().__init__(offset, describe(url).size if size is None else size)

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        memoryview(buffer).cast("B")[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        start = self._offset + self._position
        length = min(most, self._size - self._position)
        if length <= 0:
            return b""
        if self._is_cached:
            content = cached(self._url, range_name(start, length), lambda: _read_range(self._url, start, length))
        else:
            content = _read_range(self._url, start, length)
        self._position += length
        return content


def range_name(start: int, length: int) -> str:
    return f"{start}+{length}"


def cached(url: str | Path, part: str, read: Callable[[], bytes]) -> bytes:
    """What `read` gives for this part of an object. It is called again only if the object's version has changed."""
    found = describe(url)
    if CACHE_VARIABLE not in os.environ or not found.version:
        return read()
    name = digest(str(url), part)
    path = Path(os.environ[CACHE_VARIABLE], name[:2], name)

    def seal(content: bytes) -> bytes:
        return hashlib.sha256(found.signature.encode() + content).digest()

    with suppress(FileNotFoundError):
        stored = path.read_bytes()
        if stored[:32] == seal(stored[32:]):
            return stored[32:]
    content = read()
    with suppress(OSError), atomic(path) as partial:  # A full disk is not the object's fault, and shows soon enough.
        partial.write_bytes(seal(content) + content)
    return content


@contextmanager
def storage_errors_first() -> Iterator[None]:
    """If the storage fails within the block, raise that, whatever a decoder has made of the failed read."""
    before = getattr(_thread, "failure", None)
    try:
        yield
    finally:
        if (failure := getattr(_thread, "failure", None)) and failure is not before:
            raise failure


def _object_of(details: dict[str, Any]) -> Object:
    version = next((str(details[name]) for name in _VERSION_FIELDS if details.get(name)), "")
    return Object(details["type"] == "directory", details.get("size") or 0, version.strip('"'))


def _read_range(url: str, start: int, length: int) -> bytes:
    def read(storage: Any, path: str) -> bytes:
        content = bytes(storage.cat_file(path, start=start, end=start + length))
        if len(content) > length:
            raise _failure(
                f"the server of {url} (data.source) does not send ranges. Use one that does, or download it."
            )
        if len(content) < length:
            raise OSError(f"it sent {len(content):,} bytes for a range of {length:,}")
        return content

    try:
        return _ask(url, read)
    except FileNotFoundError as error:
        raise _failure(f"{url} was removed while it was read. Run `dvc repro` again; {_KEPT}.") from error


def _ask(url: str, request: Callable[[Any, str], Result]) -> Result:
    """Make a request, given fsspec's file system and the path within it. It raises `FileNotFoundError` as it is."""
    storage, path = _connect(url)
    waits = list(_WAITS_S)
    while True:
        try:
            return request(storage, path)
        except (FileNotFoundError, NotADirectoryError) as error:
            # fsspec reports any failure of HTTP as a missing file, with the failure as its cause.
            cause = error.__cause__ if url.startswith("http") else None
            if cause is None or isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
                raise
            failure = cause
        except (MemoryError, StorageError):
            raise
        except Exception as error:  # Each driver has errors of its own.
            failure = error
        if "storage class" in str(failure):  # S3's words
            raise PermissionError(errno.EACCES, "it is archived, and must be restored first", url) from failure
        if _is_refusal(failure):
            raise _failure(
                f"{url} (data.source) was refused: {first_line(failure)}. Check this machine's credentials, and that "
                f"they may list and read it; {_KEPT}."
            ) from failure
        if not waits:
            raise _failure(
                f"{url} (data.source) cannot be read, after {len(_WAITS_S) + 1} tries: {first_line(failure)}. "
                f"Check the network and the endpoint, and run again; {_KEPT}."
            ) from failure
        time.sleep(waits.pop(0))


def _is_refusal(error: BaseException) -> bool:
    is_forbidden = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
    return is_forbidden or "Credential" in type(error).__name__


def _connect(url: str) -> tuple[Any, str]:
    import fsspec  # Slow to import, and most sources are folders.

    try:
        # Without the key, in which fsspec would take `::` for a chain of file systems.
        storage, _ = fsspec.core.url_to_fs("/".join(url.split("/")[:3]), use_listings_cache=False)
        path = storage._strip_protocol(url)
    except ImportError as error:
        driver = _DRIVERS.get(url.partition(":")[0])
        fix = f"Install it: python -m pip install {driver}" if driver else first_line(error)
        raise _failure(f"{url} (data.source) needs a driver for fsspec. {fix}") from error
    except Exception as error:  # Some drivers connect at once.
        raise _failure(f"{url} (data.source) cannot be opened: {first_line(error)}. Check the URL.") from error
    return storage, path


def _failure(message: str) -> StorageError:
    _thread.failure = error = StorageError(message)
    return error
