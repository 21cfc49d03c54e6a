"""Find what the store lacks, have it encoded, and index the result. A full store needs no torch."""

import numpy as np
import pandas as pd

from pipeline_lib.console import count, listing, say
from pipeline_lib.dataset.scan import SCAN_CACHE
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.jobs import ClipJob, Share, caption_keys, missing_texts
from pipeline_lib.fileio import locked
from pipeline_lib.hashing import digest, signature
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.project import Project
from pipeline_lib.store.keys import latent_key
from pipeline_lib.window import Window


def extract(project: Project, samples: pd.DataFrame) -> tuple[pd.DataFrame, ModelIdentity]:
    """The latents table, and the identity of the model that it belongs to."""
    project.model.download()
    store = project.store
    store.create()
    identity = identify(project.model, store)
    encoder = digest(identity.vae, project.params.extract.precision)
    # The empty caption is what caption dropout gives.
    texts = caption_keys({"", *samples["captions"].explode()}, project, identity)
    rows = samples.assign(
        latent_key=[latent_key(row.sha256, Window.of(row), encoder) for row in samples.itertuples()],
        text_keys=[[texts[caption] for caption in captions] for captions in samples["captions"]],
    )
    distinct = rows.drop_duplicates("latent_key")

    complete = not (len(_unencoded(project, distinct)) or missing_texts(texts, project))
    work = Share() if complete else encode_missing(project, identity, distinct, texts)
    present, _ = store.latents.lookup(rows["latent_key"].tolist())
    reasons = {key: store.latents.read(key).decode() for key in rows["latent_key"][~present]}
    rows = rows.assign(
        status=np.where(present, "ok", "failed"), reason=[reasons.get(key, "") for key in rows["latent_key"]]
    )

    encoded = sum(clip.key not in reasons for clip in work.clips)
    say(
        f"Latents: encoded {encoded:,}, reused {len(distinct) - len(reasons) - encoded:,}. "
        f"Texts: encoded {len(work.texts):,}, reused {len(texts) - len(work.texts):,}."
    )
    _report_failures(rows)
    return rows, identity


def encode_missing(project: Project, identity: ModelIdentity, rows: pd.DataFrame, texts: dict[str, str]) -> Share:
    """Returns what there was to encode."""
    store = project.store
    # Experiments side by side mostly need the very same items. The first encodes them, the rest wait.
    name = digest(sorted(rows["latent_key"]), sorted(texts.values()))
    with locked(store.lock_file(f"extract-{name}"), "Another run is encoding the same items; waiting for it."):
        store.refresh()
        work = _missing(project, rows, texts)
        if work.clips or work.texts:
            from pipeline_lib.extraction.encode import encode_all

            encode_all(project, identity, work)
            store.refresh()
    return work


def _unencoded(project: Project, rows: pd.DataFrame) -> pd.DataFrame:
    present, failed = project.store.latents.lookup(rows["latent_key"].tolist())
    return rows[~present if project.params.runtime.retry_failed else ~(present | failed)]


def _missing(project: Project, rows: pd.DataFrame, texts: dict[str, str]) -> Share:
    work = Share(texts=missing_texts(texts, project))
    for source, group in _unencoded(project, rows).groupby("source"):
        folder = project.source_folder(source)
        scanned = project.store.file_cache(SCAN_CACHE, folder)
        for row in group.itertuples():
            path = folder / row.path
            stamp = signature(path)
            known = (scanned.get(row.path, stamp) or {}).get("sha256") == row.sha256
            work.clips.append(ClipJob(row.latent_key, path, row.sha256, stamp if known else None, Window.of(row)))
    return work


def _report_failures(rows: pd.DataFrame) -> None:
    failed = rows[rows["status"] != "ok"]
    if len(failed):
        files = failed.drop_duplicates(["source", "path"])
        say(
            f"{count(len(failed), 'window')} failed to decode (runtime.retry_failed tries again):"
            + listing(files["path"].tolist(), files["reason"].tolist(), "data/latents.parquet")
        )
    if not ((rows["status"] == "ok") & (rows["split"] == "train")).any():
        raise ReelmillError("no clip of the training split could be decoded. Replace the files listed above.")
