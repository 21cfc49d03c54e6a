"""Each file's measures, from the store or else from a decoding pass."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.config.schema import Curate
from pipeline_lib.console import progress
from pipeline_lib.dataset.frame_stats import FIRST_RECIPE, FRAME, RECIPE, Measures
from pipeline_lib.dataset.probe import Scanned, probing_seconds
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.store import Store
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.store.reservations import reserved
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import source_signature
from pipeline_lib.utils.hashing import digest
from pipeline_lib.utils.process_pool import Lost, is_passing, isolated

_FILES_AT_ONCE = 2**16

Job = tuple[Scanned, int, str]
"""A file, the pixels of all its frames, and the key of its measures."""


@dataclass(frozen=True)
class Measurer:
    sources: Mapping[str, Path]
    store: Store
    workers: int
    retry: bool = False  # whether to read again the files that could not be read
    takes_earlier: bool = True  # whether release 1's measures will do, which mark no transitions

    def under(self, settings: Curate) -> "Measurer":
        return replace(self, takes_earlier=not (settings.split_scenes and settings.drop_transitions is True))

    def prepare(self, files: pd.DataFrame) -> int:
        """Measure those of these rows that the store lacks. Returns how many files that took."""
        self.store.create()
        files = files.drop_duplicates("sha256")
        if not (keys := _keys(self.missing(files))):
            return 0
        with reserved(self.store, keys, "Another run is measuring the same files; waiting for it."):
            self.store.measures.refresh()
            self._measure_all(missing := self.missing(files))
        return len(missing)

    def read(self, files: pd.DataFrame, sha256: str, corrections: str) -> Measures:
        key, earlier = _key(sha256, corrections), _key(sha256, corrections, FIRST_RECIPE)
        try:
            has_current, has_earlier = self.store.measures.lookup([key, earlier])[0]
            if self.takes_earlier and has_earlier and not has_current:
                return Measures.from_bytes(self.store.measures.read(earlier), FIRST_RECIPE)
            return Measures.from_bytes(self.store.measures.read(key))
        except CacheMiss:
            self.store.measures.refresh()
            self.prepare(files)
            return Measures.from_bytes(self.store.measures.read(key))

    def missing(self, files: pd.DataFrame) -> pd.DataFrame:
        files = self._without_current(files)
        return files[~self._have_earlier(files)] if self.takes_earlier else files

    def unsearched(self, files: pd.DataFrame) -> int:
        """How many of these files have only measures that mark no transitions."""
        videos = self._without_current(files[~files["is_image"]].drop_duplicates("sha256"))
        return int(self._have_earlier(videos).sum())

    def _have_earlier(self, files: pd.DataFrame) -> np.ndarray:
        return self.store.measures.lookup(_keys(files, FIRST_RECIPE))[0]

    def _without_current(self, files: pd.DataFrame) -> pd.DataFrame:
        present, failed = self.store.measures.lookup(_keys(files))
        failed[failed] = [not self.retry and self._is_to_blame(key) for key in _keys(files[failed])]
        return files[~(present | failed)]

    def _is_to_blame(self, key: str) -> bool:
        """For its stored failure."""
        try:
            return not is_passing(Measures.from_bytes(self.store.measures.read(key)).problem)
        except CacheMiss:
            return False

    def _measure_all(self, files: pd.DataFrame) -> None:
        def jobs() -> Iterator[Job]:
            for source, rows in files.groupby("source"):
                probes = Probes(self.store, self.sources[source])
                for first in range(0, len(rows), _FILES_AT_ONCE):
                    some = rows[first : first + _FILES_AT_ONCE]
                    pixels = (some["frames"] * some["height"] * some["width"]).tolist()
                    yield from zip(probes.scanned(some["path"], some["sha256"]), pixels, _keys(some), strict=True)

        if not len(files):
            return
        from pipeline_lib.dataset.frame_analysis import measure_scanned  # Where all is stored, no decoder is needed.

        workers, total = min(self.workers, len(files)), int((files["frames"] * files["height"] * files["width"]).sum())
        with (
            self.store.measures.writer({}) as writer,
            progress("measure", total, counted=False) as bar,
            closing(isolated(measure_scanned, jobs(), _seconds, workers, ahead=16 * workers)) as results,
        ):
            for (file, pixels, key), result in results:
                if isinstance(result, Lost):
                    file.confirm(source_signature(file.path), decoded=False)
                    result = Measures(np.zeros(0, FRAME), result.reason)
                writer.add(key, result.to_bytes(), failed=bool(result.problem))
                bar.update(pixels)
        self.store.measures.refresh()


def _key(sha256: str, corrections: str, recipe: int = RECIPE) -> str:
    return digest("measures", recipe, sha256, *filter(None, [corrections]))


def _keys(files: pd.DataFrame, recipe: int = RECIPE) -> list[str]:
    return [_key(*file, recipe) for file in zip(files["sha256"].tolist(), files["corrections"].tolist(), strict=True)]


def _seconds(job: Job) -> float:
    return probing_seconds(job[0].path) + job[1] / input_limits.SLOWEST_PIXELS_PER_S
