"""What is known of a source's files, kept for as long as they stay the same. Only a cache, so it may be lost."""

import hashlib
import os
import posixpath
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline_lib.console import progress
from pipeline_lib.dataset.probe import Facts, Scanned, probe_all
from pipeline_lib.errors import naming
from pipeline_lib.fileio import partial_path, publish
from pipeline_lib.store import Store
from pipeline_lib.tables import LazyTable, Spill
from pipeline_lib.utils.archives import remote_signature, source_signature, split_member
from pipeline_lib.utils.hashing import file_sha256, stat_signature
from pipeline_lib.utils.object_storage import is_url
from pipeline_lib.utils.ray_tasks import Workers
from pipeline_lib.utils.source_patterns import folder_of

_SUFFIX = ".4.parquet"  # after the content's SHA-256. Raise this cache version when probing would give other answers.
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
_SCHEMA = pa.Table.from_pylist([UNKNOWN]).schema.insert(0, pa.field("key", pa.large_string()))
_NAMED = pa.schema({"name": pa.large_string(), "key": pa.large_string()})
_KEY_HASH = pa.binary(16)
_NOT_A_FILE = "it is a broken link or not a regular file"


class _HashedRows:
    """Rows that go to disk, while a hash of each one's key stays in memory."""

    def __init__(self, schema: pa.Schema) -> None:
        self.spill = Spill(schema)
        self._hashes: list[pa.Array] = []

    def add(self, rows: pa.Table) -> None:
        self.spill.add(rows)
        keys = rows["key"].cast(pa.large_binary()).to_pylist()
        self._hashes.append(pa.array([hashlib.blake2b(key, digest_size=16).digest() for key in keys], _KEY_HASH))

    @property
    def hashes(self) -> pa.Array:
        if len(self._hashes) != 1:
            self._hashes = [pa.chunked_array(self._hashes, _KEY_HASH).combine_chunks()]
        return self._hashes[0]


class Probes:
    """The cached hashes and media info of one source's files."""

    def __init__(self, store: Store, source: Path) -> None:
        self._cache_folder = store.probes(source)
        self._folder = folder_of(source)
        self._files = sorted(self._cache_folder.glob("[!.]*.parquet"))

    def learn(self, names: Iterable[pa.ChunkedArray], workers: Workers, retry: bool) -> tuple[LazyTable, int]:
        """A row of facts for each of the batches' names, and how many files had to be read.

        With `retry`, the rejected ones are read again.
        """
        wanted = _HashedRows(_NAMED)
        for batch in names:
            wanted.add(pa.table([batch, self._keys(batch)], _NAMED))
        known = _HashedRows(_SCHEMA)
        cached_rows = 0
        for batch in self._cached():
            cached_rows += len(batch)
            known.add(batch.filter(pc.equal(batch["reason"], "")) if retry else batch)
        unknown = np.flatnonzero(pc.invert(pc.is_in(wanted.hashes, known.hashes)))
        # Hard links share a key, and are read once.
        unknown_hashes = wanted.hashes.take(unknown)
        todo = wanted.spill.finish().take(unknown[pc.index_in(unknown_hashes.unique(), unknown_hashes).to_numpy()])
        transient = []
        with progress("scan", len(todo)) as bar:
            for batch in todo.arrow_batches():
                transient.append(self._probe(batch, workers, known, bar.update))
        lasting_rows = known.spill.rows
        for batch in transient:
            known.add(batch)

        places = pc.index_in(wanted.hashes, known.hashes).to_numpy()
        every = known.spill.finish()
        is_used = np.zeros(len(every), bool)
        is_used[places] = True
        is_used[lasting_rows:] = False
        if len(self._files) > 1 or not cached_rows == lasting_rows == is_used.sum():
            older = self._files
            self._files = []
            self._save(every.filter(is_used).arrow_batches())
            for path in set(older) - set(self._files):
                path.unlink(missing_ok=True)
        return every.select(UNKNOWN).take(places), len(todo)

    def assume(self, facts: pa.Table) -> None:
        """Cache these facts without reading their files, which the column `path` names. For benchmarks."""
        self._save([facts.append_column("key", self._keys(facts["path"])).select(_SCHEMA.names).cast(_SCHEMA)])

    def scanned(self, names: Iterable[str], hashes: Iterable[str]) -> list[Scanned]:
        """The files of a table's rows, which may be older than this cache."""
        return list(self.each_scanned(names, hashes))

    def each_scanned(self, names: Iterable[str], hashes: Iterable[str]) -> Iterator[Scanned]:
        """The same, one at a time. A call goes through the whole cache, so give it all the rows at once."""
        paths = pa.array(list(names), pa.large_string())
        if not len(paths):
            return
        is_remote = is_url(self._folder)  # Then by name, which takes no request. The reader compares the signatures.
        wanted = paths if is_remote else self._keys(paths)

        def looked_up_by(rows: pa.Table) -> pa.ChunkedArray:
            return pc.list_element(pc.split_pattern(rows["key"], " ", max_splits=1), 1) if is_remote else rows["key"]

        found = (batch.filter(pc.is_in(looked_up_by(batch), wanted)) for batch in self._cached())
        known = pa.concat_tables([_SCHEMA.empty_table(), *found])
        known = known.take(pc.index_in(wanted, looked_up_by(known).combine_chunks()))
        columns = (_values(each) for each in (paths, known["key"], known["sha256"]))
        for name, key, was, sha256 in zip(*columns, hashes, strict=True):
            yield Scanned(self._folder / name, sha256, key.partition(" ")[0] if sha256 == was else None)

    def _cached(self) -> Iterator[pa.Table]:
        """The cache, in batches. A file of it has no rows if it is damaged, or of another cache version."""
        for path in self._files:
            with suppress(OSError, ValueError, pa.ArrowException):
                if path.name == file_sha256(path) + _SUFFIX:
                    with pq.ParquetFile(path) as file:
                        for group in range(file.num_row_groups):
                            yield file.read_row_group(group, use_threads=False).cast(_SCHEMA)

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

    def _probe(self, files: pa.Table, workers: Workers, known: _HashedRows, count: Callable[[], object]) -> pa.Table:
        """Probe these files, and add the results to the cache and to `known`. Returns those that may not hold."""
        names = files["name"]
        keys = files["key"]
        readable = pc.invert(pc.starts_with(keys, "other "))
        transient = [_row(key, {"reason": _NOT_A_FILE}) for key in keys.filter(pc.invert(readable)).to_pylist()]
        paths = [posixpath.join(self._folder, name) for name in names.filter(readable).to_pylist()]
        keys = keys.filter(readable)
        cacheable: list[Facts] = []
        saved_at = time.monotonic()
        try:
            with closing(probe_all(paths, workers)) as results:
                for index, facts, signature in results:
                    key = keys[index].as_py()
                    if key.startswith(f"{signature} "):
                        cacheable.append(_row(key, facts))
                    else:
                        transient.append(_row(key, facts))
                    if time.monotonic() - saved_at > _SAVE_EVERY_S:
                        self._remember(cacheable, known)
                        saved_at = time.monotonic()
                    count()
        finally:
            self._remember(cacheable, known)
        return pa.Table.from_pylist(transient, _SCHEMA)

    def _remember(self, rows: list[Facts], known: _HashedRows) -> None:
        """Move these rows out of the list and into the cache."""
        if rows:
            table = pa.Table.from_pylist(rows, _SCHEMA)
            rows.clear()
            self._save([table])
            known.add(table)

    def _save(self, batches: Iterable[pa.Table]) -> None:
        partial = partial_path(self._cache_folder / "probes")
        try:
            with naming(self._cache_folder):
                with pq.ParquetWriter(partial, _SCHEMA) as writer:
                    for batch in batches:
                        writer.write_table(batch)
                path = self._cache_folder / f"{file_sha256(partial)}{_SUFFIX}"
                publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        self._files.append(path)


def _values(column: pa.Array) -> Iterator[str]:
    for first in range(0, len(column), 2**16):
        yield from column[first : first + 2**16].to_pylist()


def _row(key: str, facts: Facts) -> Facts:
    reason = facts["reason"].encode(errors="backslashreplace").decode()
    return {"key": key, **UNKNOWN} | facts | {"reason": reason}
