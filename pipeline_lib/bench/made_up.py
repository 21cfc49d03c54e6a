"""A dataset of millions of distinct rows that fits one disk: one real file, and made-up probes, measures and packs."""

import csv
import hashlib
import os
import uuid
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline_lib.bench.footage import write_footage
from pipeline_lib.dataset.frame_analysis import measure
from pipeline_lib.dataset.frame_stats import Measures
from pipeline_lib.dataset.measurer import measures_key
from pipeline_lib.dataset.probe import probe_all
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.lookup import KeyedSamples
from pipeline_lib.models.identity import identify
from pipeline_lib.project import Project
from pipeline_lib.sampling.steps import Position, StepStream
from pipeline_lib.store.keys import KEY, key_array
from pipeline_lib.store.pack import ENTRY, write_index
from pipeline_lib.tables import FILES, SAMPLES, open_table

MANIFEST = "data/raw/clips.csv"
_ORIGINAL = "data/raw/original.mp4"
_CAPTION_BYTES = 500
_FOLDER_FILES = 1000
_ROWS_AT_ONCE = 100 * _FOLDER_FILES
_LATENTS_A_PACK = 30  # what a GPU encodes before it closes one
_TEXTS_A_PACK = 3000
_FILLER = bytes(16)
_READ_FIRST = 64  # Validation, previews and prompts take the first samples of each split.


def write_dataset(project: Project, rows: int) -> None:
    """Each row has a path, a caption and a SHA-256 of its own. The paths all lead to one file."""
    original = write_footage(project.root / _ORIGINAL, 2, 64, 64)
    [(_, facts, _)] = probe_all([original], 1)
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlu"), size)) for size in rng.integers(2, 10, 2000)]
    text = " ".join(rng.choice(words, 200_000))
    with (project.root / MANIFEST).open("w", newline="") as file:
        probes = Probes(project.store, project.root / MANIFEST)
        writer = csv.writer(file)
        writer.writerow(["path", "text"])
        for first in range(0, rows, _ROWS_AT_ONCE):
            numbers = range(first, min(rows, first + _ROWS_AT_ONCE))
            names = [_link(original.parent, number) for number in numbers]
            starts = rng.integers(len(text) - _CAPTION_BYTES, size=len(numbers)).tolist()
            captions = (
                f"{number:08} {text[at : at + _CAPTION_BYTES - 10]}."
                for number, at in zip(numbers, starts, strict=True)
            )
            writer.writerows(zip(names, captions, strict=True))
            columns = {name: pa.repeat(value, len(names)) for name, value in facts.items()}
            hashes = [hashlib.sha256(name.encode()).hexdigest() for name in names]
            probes.assume(pa.table(columns | {"path": names, "sha256": hashes}))


def _link(folder: Path, number: int) -> str:
    """A folder's files are hard links to one symbolic link, which take no inode and still count as different files."""
    subfolder = f"videos/{number // _FOLDER_FILES:05}"
    name = f"{subfolder}/{number:08}.mp4"
    if number % _FOLDER_FILES:
        first = f"{folder}/{subfolder}/{number - number % _FOLDER_FILES:08}.mp4"
        os.link(first, f"{folder}/{name}", follow_symlinks=False)
    else:
        (folder / subfolder).mkdir(parents=True)
        (folder / name).symlink_to("../../original.mp4")
    return name


def write_measures(project: Project) -> None:
    """Two frames for each file, with thumbnails of its own."""
    rng = np.random.default_rng(0)
    frames = measure(project.root / _ORIGINAL).frames[[0, 30]]
    with project.store.measures.writer({}) as writer:
        for batch in open_table(project.root / "data/files.parquet", FILES).batches(["sha256"]):
            thumbnails = rng.integers(256, size=(len(batch), *frames["thumbnail"].shape), dtype=np.uint8)
            for sha256, own in zip(batch["sha256"].tolist(), thumbnails, strict=True):
                frames["thumbnail"] = own
                writer.add(measures_key(sha256, ""), Measures(frames).to_bytes())


def write_latents(project: Project) -> None:
    """Filler for each sample but those that later stages read, which `extract` is left to encode.

    For each seven latents that are used, there is one that is not.
    """
    params = project.params
    store = project.store
    keys = CacheKeys(params, project.model.spec, identify(project.model, store))
    rows = KeyedSamples.of(open_table(project.root / "data/samples.parquet", SAMPLES), keys, params.data).rows
    is_trained = rows.has("split", "train")
    trained = np.flatnonzero(is_trained)
    stream = StepStream(rows.filter(is_trained), project.model.spec.flops, params.seed)
    is_read = np.zeros(len(rows), bool)
    is_read[trained[:_READ_FIRST]] = True
    is_read[np.flatnonzero(~is_trained)[:_READ_FIRST]] = True
    for step in islice(stream.steps(params.train.batches_per_step, Position()), params.train.steps):
        for batch in step.batches:
            is_read[trained[batch.rows]] = True
    rng = np.random.default_rng(0)
    for some in rows.filter(~is_read).batches(["latent_key", "text_keys"]):
        latent_keys = np.concatenate([key_array(some["latent_key"].tolist()), _unused_keys(len(some) // 7)])
        _write_packs(store.latents.folder, rng.permutation(latent_keys), _LATENTS_A_PACK)
        _write_packs(store.text.folder, key_array(some["text_keys"].explode().tolist()), _TEXTS_A_PACK)


def write_unused_packs(project: Project, rows: int) -> None:
    """With those of `write_latents`, a quarter of all latents are then unused."""
    _write_packs(project.store.latents.folder, _unused_keys(rows * 4 // 21), _LATENTS_A_PACK)


def _unused_keys(count: int) -> np.ndarray:
    return np.frombuffer(os.urandom(16 * count).hex().encode(), KEY)


def _write_packs(folder: Path, keys: np.ndarray, items_each: int) -> None:
    """Without `PackWriter`'s flush to disk, which would take an hour for a third of a million."""
    for first in range(0, len(keys), items_each):
        entries = np.zeros(len(keys[first : first + items_each]), ENTRY)
        entries["key"] = keys[first : first + items_each]
        entries["offset"] = len(_FILLER) * np.arange(len(entries))
        entries["size"] = len(_FILLER)
        entries["crc"] = zlib.crc32(_FILLER)
        with (folder / f"{uuid.uuid4().hex}.pack").open("wb") as file:
            file.write(_FILLER * len(entries))
            write_index(file, entries, {})
