"""Find what the store lacks, have it encoded, and index the result. A full store needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline_lib.conditioning.cached import CachedCondition
from pipeline_lib.conditioning.captions import training_captions
from pipeline_lib.config.schema import Data
from pipeline_lib.console import listing, pluralize, say
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.jobs import ClipJob, ExtractionWork, missing_texts
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.project import Project
from pipeline_lib.store import Store
from pipeline_lib.store.reservations import reserved
from pipeline_lib.tables import LATENTS, SAMPLES, completed
from pipeline_lib.utils.process_pool import is_passing
from pipeline_lib.window import ON_SHOW, Window


@dataclass(frozen=True)
class Pending:
    """What `extract` would do."""

    rows: pd.DataFrame  # the latents table, if all that is yet to be decoded does
    latents: int
    conditions: int
    texts: int


def extract(project: Project, samples: pd.DataFrame) -> tuple[pd.DataFrame, ModelIdentity]:
    """The latents table, and the identity of the model that it belongs to."""
    store = project.store
    samples = completed(samples, SAMPLES)
    _check_plan(samples, project.model.spec)
    project.model.download()
    store.create()
    identity = identify(project.model, store)
    keys = CacheKeys(project.params, project.model.spec, identity)
    rows, texts = _with_keys(samples, keys, project.params.data)
    distinct = rows.drop_duplicates("latent_key")
    store.references.claim(project.root, chain(distinct["latent_key"], texts.values(), _condition_keys(distinct, keys)))
    store.refresh()

    lacking = _unencoded(distinct, keys, store, project.params.runtime.retry_failed)
    _announce_corrections(lacking[~lacking["has_latent"]], keys, store)
    work = ExtractionWork()
    if len(lacking) or missing_texts(texts, store):
        work = _encode(project, identity, keys, lacking, texts)
    present, _ = store.latents.lookup(rows["latent_key"].tolist())
    rows, reasons = _with_status(rows, present, store)
    decoded = [clip for clip in work.clips if clip.key not in reasons]
    say(_report(rows, len(distinct) - len(reasons), len(texts), decoded, len(work.texts)))
    if not ((rows["status"] == "ok") & (rows["split"] == "train")).any():
        raise ReelmillError("no clip of the training split could be decoded. Replace the files listed above.")
    return rows, identity


def encode_missing(project: Project, identity: ModelIdentity, rows: pd.DataFrame) -> None:
    """Encode what the store lacks of these rows of the latents table."""
    keys = CacheKeys(project.params, project.model.spec, identity)
    usable = rows[rows["status"] == "ok"].drop_duplicates("latent_key")
    project.store.refresh()  # Another process may be the one that found an item damaged.
    lacking = _unencoded(usable, keys, project.store, project.params.runtime.retry_failed)
    _encode(project, identity, keys, lacking, keys.of_captions(["", *rows["captions"].explode()]))


def pending_work(project: Project, identity: ModelIdentity, samples: pd.DataFrame) -> Pending:
    store = project.store
    keys = CacheKeys(project.params, project.model.spec, identity)
    rows, texts = _with_keys(completed(samples, SAMPLES), keys, project.params.data)
    lacking = _unencoded(rows.drop_duplicates("latent_key"), keys, store, project.params.runtime.retry_failed)
    present, _ = store.latents.lookup(rows["latent_key"].tolist())
    rows, _ = _with_status(rows, present | rows["latent_key"].isin(lacking["latent_key"]).to_numpy(), store)
    latents = int((~lacking["has_latent"]).sum())
    return Pending(rows, latents, sum(map(len, lacking["conditions"])), len(missing_texts(texts, store)))


def _encode(
    project: Project, identity: ModelIdentity, keys: CacheKeys, lacking: pd.DataFrame, texts: dict[str, str]
) -> ExtractionWork:
    """Returns what there still was to encode of the `lacking` rows and the texts, once they were reserved."""
    store = project.store
    # Experiments side by side mostly need the same items. The first encodes them, the rest wait. Texts are quick,
    # so a caption in common is no reason to wait for another's videos.
    wanted = lacking["latent_key"].tolist() or list(missing_texts(texts, store))
    with reserved(store, wanted, "Another run is encoding the same items; waiting for it."):
        store.refresh()
        work = ExtractionWork(texts=missing_texts(texts, store))
        for source, group in _unencoded(lacking, keys, store, project.params.runtime.retry_failed).groupby("source"):
            files = Probes(store, project.source_place(source)).scanned(group["path"], group["sha256"])
            for row, file in zip(group.itertuples(), files, strict=True):
                work.clips.append(ClipJob(row.latent_key, file, Window.of(row), row.conditions, row.has_latent))
        if work.clips or work.texts:
            from pipeline_lib.extraction.encode import encode_all  # Only now, since it needs torch.

            encode_all(project.params, project.model, store, identity, work)
            store.refresh()
    return work


def _with_keys(samples: pd.DataFrame, keys: CacheKeys, data: Data) -> tuple[pd.DataFrame, dict[str, str]]:
    """The rows with their captions as they are trained and their keys, and each caption's key."""
    if data.trigger or data.caption_per_line:
        written = zip(samples["captions"], samples["source"].tolist(), strict=True)
        samples = samples.assign(captions=[training_captions(each, data, source) for each, source in written])
    captions = pa.array(samples["captions"], LATENTS.field("captions").type)
    captions = captions.combine_chunks() if isinstance(captions, pa.ChunkedArray) else captions
    encoded = captions.flatten().dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    texts = keys.of_captions(["", *distinct])  # The empty caption is what caption dropout gives.
    text_keys = pa.array([texts[caption] for caption in distinct], pa.string()).take(encoded.indices)
    offsets = np.concatenate([[0], captions.value_lengths().to_numpy().cumsum()]).astype(np.int32)
    rows = samples.assign(
        latent_key=keys.of_latents(samples),
        text_keys=pd.arrays.ArrowExtensionArray(pa.ListArray.from_arrays(offsets, text_keys)),
    )
    return rows, texts


def _with_status(rows: pd.DataFrame, is_ok: np.ndarray, store: Store) -> tuple[pd.DataFrame, dict[str, str]]:
    """Also returns the stored reason for each key that has failed."""
    reasons = {key: store.latents.read(key).decode() for key in rows["latent_key"][~is_ok]}
    rows = rows.assign(
        status=np.where(is_ok, "ok", "failed"), reason=[reasons.get(key, "") for key in rows["latent_key"].tolist()]
    )
    return rows, reasons


def _announce_corrections(lacking: pd.DataFrame, keys: CacheKeys, store: Store) -> None:
    """Why windows are encoded although the store holds them as an earlier release read them."""
    rows = lacking[(lacking["corrections"] != "") | (lacking["until"] != ON_SHOW)]
    held, _ = store.latents.lookup(keys.of_latents(rows.assign(until=ON_SHOW, corrections="")))
    if len(files := rows[held].drop_duplicates(["source", "path"])):
        reasons = [each or "nearest frames, in an even cadence" for each in files["corrections"]]
        say(
            f"Encoding {pluralize(int(held.sum()), 'window')} of {pluralize(len(files), 'file')} again, since "
            f"this release corrects their pixels:{listing(files['path'].tolist(), reasons, 'data/latents.parquet')}"
        )


def _check_plan(samples: pd.DataFrame, spec: ModelSpec) -> None:
    """A project keeps its own stages/plan.py, which may not pass on all of a model's limits."""
    other_size = spec.fixed_size and (samples[["height", "width"]] != list(spec.fixed_size)).any(axis=None)
    if other_size or (spec.image and (samples["frames"] == 1).any()):
        raise ReelmillError(
            "data/samples.parquet has images or sizes that this model does not take. "
            "Replace stages/ and dvc.yaml with those that `reelmill init` writes."
        )


def _condition_keys(rows: pd.DataFrame, keys: CacheKeys) -> Iterator[str]:
    if keys.conditions:
        for key, frames in zip(rows["latent_key"], rows["frames"], strict=True):
            yield from (each.key for each in keys.conditions.of(key, frames))


def _unencoded(rows: pd.DataFrame, keys: CacheKeys, store: Store, retry_failed: bool) -> pd.DataFrame:
    """The rows that lack something, each with `has_latent` and the `conditions` that it lacks."""
    latents = store.latents
    present, failed = latents.lookup(rows["latent_key"].tolist())
    decodable = ~failed
    decodable[failed] = [retry_failed or is_passing(latents.read(key).decode()) for key in rows["latent_key"][failed]]
    lacking: dict[str, tuple[CachedCondition, ...]] = {}
    if keys.conditions:
        windows = zip(rows["latent_key"][decodable], rows["frames"][decodable], strict=True)
        wanted = [(key, each) for key, frames in windows for each in keys.conditions.of(key, frames)]
        held, _ = latents.lookup([each.key for _, each in wanted])
        for (key, condition), is_held in zip(wanted, held, strict=True):
            if not is_held:
                lacking[key] = (*lacking.get(key, ()), condition)
    chosen = decodable & (~present | rows["latent_key"].isin(list(lacking)).to_numpy())
    rows = rows[chosen]
    return rows.assign(has_latent=present[chosen], conditions=[lacking.get(key, ()) for key in rows["latent_key"]])


def unchanged_report(rows: pd.DataFrame) -> str:
    """What `extract` says when it finds these rows encoded."""
    texts = len({"", *rows["captions"].explode().unique()})
    return _report(rows, rows["latent_key"][rows["status"] == "ok"].nunique(), texts, [], 0)


def _report(rows: pd.DataFrame, latents: int, texts: int, decoded: list[ClipJob], new_texts: int) -> str:
    encoded = sum(not clip.has_latent for clip in decoded)
    report = (
        f"Latents: encoded {encoded:,}, reused {latents - encoded:,}. "
        f"Texts: encoded {new_texts:,}, reused {texts - new_texts:,}."
    )
    if conditions := sum(len(clip.conditions) for clip in decoded):
        report += f" Conditioning images and degraded copies: encoded {conditions:,}."
    if len(failed := rows[["source", "path", "reason"]][rows["status"] != "ok"]):
        files = failed.drop_duplicates(["source", "path"])
        report += f"\n{pluralize(len(failed), 'window')} failed to decode (runtime.retry_failed tries again):"
        report += listing(files["path"].tolist(), files["reason"].tolist(), "data/latents.parquet")
    return report
