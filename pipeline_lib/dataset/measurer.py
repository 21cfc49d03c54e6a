"""Each file's measures, from the store or else from a decoding pass."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.config.schema import Curate
from pipeline_lib.console import progress
from pipeline_lib.dataset.frame_stats import CACHE_VERSION, FIRST_CACHE_VERSION, FRAME, Measures
from pipeline_lib.dataset.probe import Scanned, probing_seconds
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.store import Store
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.store.reservations import reserved
from pipeline_lib.tables import LazyTable, Rows, lazy
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import source_signature
from pipeline_lib.utils.hashing import digest
from pipeline_lib.utils.process_pool import Lost, is_passing
from pipeline_lib.utils.ray_tasks import Workers, on_workers

_BATCHES_AT_ONCE = 4  # of files that are reserved and measured together
_KEYED = ("sha256", "corrections")

Job = tuple[Scanned, int, str]
"""A file, the pixels of all its frames, and the key of its measures."""


@dataclass(frozen=True)
class Measurer:
    """Reads files' measures from the store, and decodes the files whose measures are missing."""

    sources: Mapping[str, Path]
    store: Store
    workers: Workers
    retry: bool = False  # whether to read again the files that could not be read
    accepts_first_version: bool = True  # whether release 1's measures will do, which mark no transitions

    def under(self, settings: Curate) -> "Measurer":
        """A copy that accepts only the cache versions that these settings can use."""
        return replace(self, accepts_first_version=not (settings.split_scenes and settings.drop_transitions is True))

    def prepare(self, files: Rows) -> int:
        """Measure those of these rows that the store lacks. Returns how many files that took."""
        self.store.create()
        files = lazy(files)
        measured = 0
        for part in filter(len, files.filter(self.lacks(files)).distinct("sha256").parts(_BATCHES_AT_ONCE)):
            with reserved(
                self.store, _keys(part.read(_KEYED)), "Another run is measuring the same files; waiting for it."
            ):
                self.store.measures.refresh()
                missing = part.filter(self.lacks(part))
                self._measure_all(missing.read(["source", "path", "frames", "height", "width", *_KEYED]))
            measured += len(missing)
        return measured

    def read(self, files: Rows, sha256: str, corrections: str) -> Measures:
        """One file's measures. If the store has lost them, all that it lacks of `files` are measured again."""
        key = measures_key(sha256, corrections)
        try:
            if self.accepts_first_version and not self.store.measures.lookup([key])[0][0]:
                earlier = measures_key(sha256, corrections, FIRST_CACHE_VERSION)
                if self.store.measures.lookup([earlier])[0][0]:
                    return Measures.from_bytes(self.store.measures.read(earlier), FIRST_CACHE_VERSION)
            return Measures.from_bytes(self.store.measures.read(key))
        except CacheMiss:
            self.store.measures.refresh()
            self.prepare(files)
            return Measures.from_bytes(self.store.measures.read(key))

    def lacks(self, files: LazyTable) -> np.ndarray:
        """Whether each row's file has yet to be measured."""
        return files.compute(self._lacks_any_accepted, _KEYED)

    def unsearched(self, files: LazyTable) -> int:
        """How many of these files have only measures that mark no transitions."""
        videos = files.filter(~files["is_image"])
        others = videos.filter(videos.compute(self._lacks_current, _KEYED))
        return len(others.filter(others.compute(self._has_first_version, _KEYED)).distinct("sha256"))

    def _lacks_any_accepted(self, files: pd.DataFrame) -> np.ndarray:
        lacks = self._lacks_current(files)
        if self.accepts_first_version:
            lacks[lacks] = ~self._has_first_version(files[lacks])
        return lacks

    def _has_first_version(self, files: pd.DataFrame) -> np.ndarray:
        return self.store.measures.lookup(_keys(files, FIRST_CACHE_VERSION))[0]

    def _lacks_current(self, files: pd.DataFrame) -> np.ndarray:
        present, failed = self.store.measures.lookup(_keys(files))
        failed[failed] = [not self.retry and self._is_permanent_failure(key) for key in _keys(files[failed])]
        return ~(present | failed)

    def _is_permanent_failure(self, key: str) -> bool:
        """Whether a stored failure is the file's own, and not the machine's."""
        try:
            return not is_passing(Measures.from_bytes(self.store.measures.read(key)).problem)
        except CacheMiss:
            return False

    def _measure_all(self, files: pd.DataFrame) -> None:
        def jobs() -> Iterator[Job]:
            for source, rows in files.groupby("source"):
                scanned = Probes(self.store, self.sources[source]).each_scanned(rows["path"], rows["sha256"])
                keys = map(measures_key, rows["sha256"], rows["corrections"])
                yield from zip(scanned, rows["frames"] * rows["height"] * rows["width"], keys, strict=True)

        if not len(files):
            return
        from pipeline_lib.dataset.frame_analysis import measure_scanned  # Where all is stored, no decoder is needed.

        total = int((files["frames"] * files["height"] * files["width"]).sum())
        with (
            self.store.measures.writer({}) as writer,
            progress("measure", total, counted=False) as bar,
            closing(on_workers(measure_scanned, jobs(), len(files), _seconds, self.workers, ahead_each=16)) as results,
        ):
            for (file, pixels, key), result in results:
                if isinstance(result, Lost):
                    file.confirm(source_signature(file.path), decoded=False)
                    result = Measures(np.zeros(0, FRAME), result.reason)
                writer.add(key, result.to_bytes(), failed=bool(result.problem))
                bar.update(pixels)
        self.store.measures.refresh()


def measures_key(sha256: str, corrections: str, cache_version: int = CACHE_VERSION) -> str:
    if corrections:
        return digest("measures", cache_version, sha256, corrections)
    return digest("measures", cache_version, sha256)


def _keys(files: pd.DataFrame, cache_version: int = CACHE_VERSION) -> list[str]:
    return [
        measures_key(*file, cache_version)
        for file in zip(files["sha256"].tolist(), files["corrections"].tolist(), strict=True)
    ]


def _seconds(job: Job) -> float:
    file, pixels, _ = job
    return probing_seconds(file.path) + pixels / input_limits.SLOWEST_PIXELS_PER_S
