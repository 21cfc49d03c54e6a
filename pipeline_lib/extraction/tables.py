"""From the samples table to the latents table, as files. If nothing has changed, the last result is copied."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic
from pipeline_lib.models.identity import identify
from pipeline_lib.project import Project
from pipeline_lib.store import Store
from pipeline_lib.store.file_cache import read_cache, write_cache
from pipeline_lib.utils.hashing import digest, file_sha256, stat_signature
from pipeline_lib.utils.process_pool import is_passing


def extract_tables(project: Project, samples: Path, stamp: Path, latents: Path, model: Path) -> None:
    """`stamp` holds the params and the hash of the code. Writes `latents` and `model`."""
    store = project.store
    project.model.download()
    store.create()
    identity = identify(project.model, store)
    folder = store.folder / "files" / f"extracted-{digest(str(project.root.resolve()))}"
    inputs = file_sha256(stamp), samples.is_file() and file_sha256(samples), identity.as_dict()

    with suppress(OSError, ReelmillError, KeyError, TypeError):  # It is only a shortcut.
        last = read_cache(folder / "last.json")
        is_claimed = last["inputs"] == digest(inputs) and store.references.claim_again(project.root, last["claim"])
        if is_claimed and last["packs"] == _packs(store) and not project.params.runtime.retry_failed:
            with atomic(latents) as partial:
                if file_sha256(Path(shutil.copyfile(folder / latents.name, partial))) != last["sha256"]:
                    raise KeyError
            identity.write(model)
            return say(last["said"])

    # Only now, since they need pandas.
    from pipeline_lib.extraction.extract import extract_samples
    from pipeline_lib.tables import LATENTS, SAMPLES, open_table, write_table

    extracted = extract_samples(project, open_table(samples, SAMPLES))
    write_table(latents, extracted.rows, LATENTS)
    extracted.identity.write(model)
    if claim := store.references.latest(project.root):
        store.references.link(latents, claim)
    if extracted.identity == identity and not any(map(is_passing, extracted.rows["reason"].unique())):
        with atomic(folder / latents.name) as partial:
            shutil.copyfile(latents, partial)
        last = {"inputs": digest(inputs), "claim": claim, "packs": _packs(store), "sha256": file_sha256(latents)}
        write_cache(folder / "last.json", last | {"said": extracted.unchanged_report})


def _packs(store: Store) -> str:
    """Packs are never meant to change, and damage that has been found is marked by a file."""
    names = (each for packs in (store.latents, store.text) for each in os.scandir(packs.folder) if each.name[0] != ".")
    try:
        return digest(sorted((each.name, stat_signature(each.stat())) for each in names))
    except FileNotFoundError:  # One was pruned just now.
        return _packs(store)
