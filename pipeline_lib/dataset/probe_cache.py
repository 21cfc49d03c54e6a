"""What is known of a source's files, kept for as long as they stay the same. Only a cache, so it may be lost."""

import hashlib
import os
import posixpath
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline_lib.console import progress
from pipeline_lib.dataset.probe import Facts, Scanned, probe_all
from pipeline_lib.fileio import atomic
from pipeline_lib.store import Store
from pipeline_lib.utils.archives import remote_signature, source_signature, split_member
from pipeline_lib.utils.hashing import file_sha256, stat_signature
from pipeline_lib.utils.object_storage import is_url
from pipeline_lib.utils.ray_tasks import Workers
from pipeline_lib.utils.source_patterns import folder_of

_SUFFIX = ".3.parquet"  # after the content's SHA-256. Raise this cache version when probing would give other answers.
_SAVE_EVERY_S = 60
UNKNOWN = {
    "sha256": "",
    "reason": "",
    "is_image": False,
    "width": 0,
    "height": 0,
    "frames": 0,
    "duration": 0.0,
    "period": 0.0,
    "corrections": "",
}
# Ten million keys are near 2 GiB, which is all that a `string` holds.
_SCHEMA = pa.Table.from_pylist([UNKNOWN]).schema.insert(0, pa.field("key", pa.large_string()))
_NOT_A_FILE = "it is a broken link or not a regular file"


class Probes:
    """The cached hashes and media info of one source's files."""

    def __init__(self, store: Store, source: Path) -> None:
        self._cache_folder = store.probes(source)
        self._folder = folder_of(source)
        self._files = sorted(self._cache_folder.glob("[!.]*.parquet"))
        self._known = pa.concat_tables([_SCHEMA.empty_table(), *map(_read, self._files)])

    def learn(self, names: pa.Array, workers: Workers, retry: bool) -> tuple[pa.Table, int]:
        """A row of facts for each name, and how many files had to be read. With `retry`, also the rejected ones."""
        keys = self._keys(names)
        cached_rows = len(self._known)
        if retry:
            self._known = self._known.filter(pc.equal(self._known["reason"], ""))
        unknown = np.flatnonzero(
            pc.invert(pc.is_in(keys, self._known["key"].combine_chunks())).to_numpy(zero_copy_only=False)
        )
        # Hard links share a key, and are read once.
        distinct = keys.take(unknown).unique()
        todo = unknown[pc.index_in(distinct, keys.take(unknown)).to_numpy()]
        transient = self._probe(names.take(todo), distinct, workers)

        every = pa.concat_tables([self._known, transient])
        places = pc.index_in(keys, every["key"].combine_chunks())
        used = places.unique().to_numpy()
        used = np.sort(used[used < len(self._known)])
        is_all_used = cached_rows == len(self._known) == len(used)
        if len(self._files) > 1 or not is_all_used:
            older = self._files
            self._files = []
            self._save(self._known.take(used))
            for path in set(older) - set(self._files):
                path.unlink(missing_ok=True)
        return every.drop_columns(["key"]).take(places), len(todo)

    def scanned(self, names: Iterable[str], hashes: Iterable[str]) -> list[Scanned]:
        """The files of a table's rows, which may be older than this cache."""
        return list(self.each_scanned(names, hashes))

    def each_scanned(self, names: Iterable[str], hashes: Iterable[str]) -> Iterator[Scanned]:
        """The same, one at a time. A call goes through the whole cache, so give it all the rows at once."""
        names = pa.array(names, pa.large_string())
        names = names.combine_chunks() if isinstance(names, pa.ChunkedArray) else names
        known_keys = self._known["key"].combine_chunks()
        if is_url(self._folder):  # By name, which takes no request. The reader compares the signatures.
            known_names = pc.list_element(pc.split_pattern(known_keys, " ", max_splits=1), 1)
            known = self._known.take(pc.index_in(names, known_names))
        else:
            known = self._known.take(pc.index_in(self._keys(names), known_keys))
        columns = (_values(each) for each in (names, known["key"], known["sha256"]))
        for name, key, was, sha256 in zip(*columns, hashes, strict=True):
            yield Scanned(self._folder / name, sha256, key.partition(" ")[0] if sha256 == was else None)

    def _keys(self, names: pa.Array) -> pa.Array:
        """A file's signature, and its name unless a hard link shows that the file system tells files apart."""
        folder = posixpath.join(self._folder, "")

        def key(name: str) -> str:
            file, member = split_member(name if name[0] == "/" else folder + name)
            try:
                found = os.stat(file)  # noqa: PTH116
                if stat.S_ISDIR(found.st_mode):
                    return f"{source_signature(file)} {name}"
            except (OSError, ValueError):
                return f"unread {name}"
            if not stat.S_ISREG(found.st_mode):
                return f"other {name}"
            return f"{stat_signature(found)} {member if found.st_nlink > 1 and found.st_ino else name}"

        def remote_key(name: str) -> str:
            file, _ = split_member(folder + name)
            try:
                return f"{remote_signature(file, afresh=False)} {name}"
            except OSError:
                return f"unread {name}"

        return pa.array(map(remote_key if is_url(folder) else key, _values(names)), pa.large_string())

    def _probe(self, names: pa.Array, keys: pa.Array, workers: Workers) -> pa.Table:
        """Probe these files and cache the results. Returns those that are not cached, as they may not hold."""
        if not len(keys):
            return _SCHEMA.empty_table()
        readable = pc.invert(pc.starts_with(keys, "other "))
        transient = [_row(key, {"reason": _NOT_A_FILE}) for key in keys.filter(pc.invert(readable)).to_pylist()]
        paths = [posixpath.join(self._folder, name) for name in names.filter(readable).to_pylist()]
        keys = keys.filter(readable)
        cacheable: list[Facts] = []
        saved_at = time.monotonic()
        try:
            with progress("scan", len(paths)) as bar, closing(probe_all(paths, workers)) as results:
                for index, facts, signature in results:
                    key = keys[index].as_py()
                    if key.startswith(f"{signature} "):
                        cacheable.append(_row(key, facts))
                    else:
                        transient.append(_row(key, facts))
                    if time.monotonic() - saved_at > _SAVE_EVERY_S:
                        self._remember(cacheable)
                        saved_at = time.monotonic()
                    bar.update()
        finally:
            self._remember(cacheable)
        return pa.Table.from_pylist(transient, _SCHEMA)

    def _remember(self, rows: list[Facts]) -> None:
        """Move these rows out of the list and into the cache."""
        if rows:
            table = pa.Table.from_pylist(rows, _SCHEMA)
            rows.clear()
            self._known = pa.concat_tables([self._known, table])
            self._save(table)

    def _save(self, table: pa.Table) -> None:
        written = pa.BufferOutputStream()
        pq.write_table(table, written)
        content = written.getvalue()
        path = self._cache_folder / f"{hashlib.sha256(content).hexdigest()}{_SUFFIX}"
        with atomic(path) as partial:
            partial.write_bytes(content)
        self._files.append(path)


def _values(column: pa.Array) -> Iterator[str]:
    for first in range(0, len(column), 2**16):
        yield from column[first : first + 2**16].to_pylist()


def _read(path: Path) -> pa.Table:
    """One file of the cache. It has no rows if it is damaged, or of another cache version."""
    with suppress(OSError, ValueError, pa.ArrowException):
        if path.name == file_sha256(path) + _SUFFIX:
            with pq.ParquetFile(path) as file:
                return file.read(use_threads=False).cast(_SCHEMA)
    return _SCHEMA.empty_table()


def _row(key: str, facts: Facts) -> Facts:
    reason = facts["reason"].encode(errors="backslashreplace").decode()
    return {"key": key, **UNKNOWN} | facts | {"reason": reason}
