"""Find what the store lacks, have it encoded, and index the result. A full store needs no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline_lib.conditioning.cached import CachedCondition
from pipeline_lib.conditioning.captions import training_captions
from pipeline_lib.console import listing, pluralize, say
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.jobs import ClipJob, ExtractionWork, caption_keys, extras_of, missing_texts
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.project import Project
from pipeline_lib.store.keys import latent_key
from pipeline_lib.store.reservations import reserved
from pipeline_lib.tables import LATENTS, SAMPLES, completed
from pipeline_lib.utils.hashing import digest
from pipeline_lib.utils.process_pool import is_passing
from pipeline_lib.window import ON_SHOW, WINDOW_COLUMNS, Window


@dataclass(frozen=True)
class Pending:
    """What `extract` would do."""

    rows: pd.DataFrame  # the latents table, if all that is yet to be decoded does
    latents: int
    extras: int
    texts: int


def extract(project: Project, samples: pd.DataFrame) -> tuple[pd.DataFrame, ModelIdentity]:
    """The latents table, and the identity of the model that it belongs to."""
    store = project.store
    _check_plan(samples := completed(samples, SAMPLES), project.model.spec)
    project.model.download()
    store.create()
    identity = identify(project.model, store)
    rows, texts = _with_keys(project, identity, samples)
    distinct = rows.drop_duplicates("latent_key")
    store.references.claim(
        project.root, chain(distinct["latent_key"], texts.values(), _extra_keys(project, identity, distinct))
    )
    store.refresh()

    lacking = _unencoded(project, identity, distinct)
    _announce_corrections(project, identity, lacking[~lacking["has_latent"]])
    complete = not (len(lacking) or missing_texts(texts, project))
    work = ExtractionWork() if complete else encode_missing(project, identity, distinct, texts)
    present, _ = store.latents.lookup(rows["latent_key"].tolist())
    rows, reasons = _with_status(project, rows, present)

    say(
        _report(
            rows,
            len(distinct) - len(reasons),
            len(texts),
            [clip for clip in work.clips if clip.key not in reasons],
            len(work.texts),
        )
    )
    if not ((rows["status"] == "ok") & (rows["split"] == "train")).any():
        raise ReelmillError("no clip of the training split could be decoded. Replace the files listed above.")
    return rows, identity


def pending_work(project: Project, identity: ModelIdentity, samples: pd.DataFrame) -> Pending:
    rows, texts = _with_keys(project, identity, completed(samples, SAMPLES))
    lacking = _unencoded(project, identity, rows.drop_duplicates("latent_key"))
    present, _ = project.store.latents.lookup(rows["latent_key"].tolist())
    rows, _ = _with_status(project, rows, present | rows["latent_key"].isin(lacking["latent_key"]).to_numpy())
    latents, extras = int((~lacking["has_latent"]).sum()), sum(map(len, lacking["extras"]))
    return Pending(rows, latents, extras, len(missing_texts(texts, project)))


def _with_keys(project: Project, identity: ModelIdentity, samples: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """The rows with their captions as they are trained and their keys, and each caption's key."""
    data = project.params.data
    if data.trigger or data.caption_per_line:
        samples = samples.assign(captions=[training_captions(each, data) for each in samples["captions"]])
    # The empty caption is what caption dropout gives.
    captions = pa.array(samples["captions"], LATENTS.field("captions").type)
    captions = captions.combine_chunks() if isinstance(captions, pa.ChunkedArray) else captions
    each = captions.flatten().dictionary_encode()
    texts = caption_keys({"", *each.dictionary.to_pylist()}, project, identity)
    keys = pa.array([texts[caption] for caption in each.dictionary.to_pylist()], pa.string()).take(each.indices)
    offsets = np.concatenate([[0], captions.value_lengths().to_numpy().cumsum()]).astype(np.int32)
    rows = samples.assign(
        latent_key=_latent_keys(project, identity, samples),
        text_keys=pd.arrays.ArrowExtensionArray(pa.ListArray.from_arrays(offsets, keys)),
    )
    return rows, texts


def _with_status(project: Project, rows: pd.DataFrame, is_ok: np.ndarray) -> tuple[pd.DataFrame, dict[str, str]]:
    """Also returns the stored reason for each key that has failed."""
    reasons = {key: project.store.latents.read(key).decode() for key in rows["latent_key"][~is_ok]}
    rows = rows.assign(
        status=np.where(is_ok, "ok", "failed"), reason=[reasons.get(key, "") for key in rows["latent_key"].tolist()]
    )
    return rows, reasons


def _latent_keys(project: Project, identity: ModelIdentity, rows: pd.DataFrame) -> list[str]:
    encoder = digest(identity.vae, project.params.extract.precision, *filter(None, [project.model.spec.vae_recipe]))
    tile = project.params.extract.tile or math.inf
    encoders = encoder, digest(encoder, "tiles", str(tile))  # for frames that fit one tile, and for the rest
    windows = map(Window.of, rows[list(WINDOW_COLUMNS)].astype({"unit": object, "corrections": object}).itertuples())
    return [
        latent_key(sha256, window, encoders[int(max(window.height, window.width) > tile)])
        for sha256, window in zip(rows["sha256"].tolist(), windows, strict=True)
    ]


def _announce_corrections(project: Project, identity: ModelIdentity, lacking: pd.DataFrame) -> None:
    """Why windows are encoded although the store holds them as an earlier release read them."""
    rows = lacking[(lacking["corrections"] != "") | (lacking["until"] != ON_SHOW)]
    held, _ = project.store.latents.lookup(_latent_keys(project, identity, rows.assign(until=ON_SHOW, corrections="")))
    if len(files := rows[held].drop_duplicates(["source", "path"])):
        reasons = [each or "nearest frames, in an even cadence" for each in files["corrections"]]
        say(
            f"Encoding {pluralize(int(held.sum()), 'window')} of {pluralize(len(files), 'file')} again, since "
            "this release "
            f"corrects their pixels:{listing(files['path'].tolist(), reasons, 'data/latents.parquet')}"
        )


def encode_missing(
    project: Project, identity: ModelIdentity, rows: pd.DataFrame, texts: dict[str, str]
) -> ExtractionWork:
    """Returns what there was to encode."""
    store = project.store
    # Experiments side by side mostly need the same items. The first encodes them, the rest wait. Texts are quick,
    # so a caption in common is no reason to wait for another's videos.
    keys = _unencoded(project, identity, rows)["latent_key"].tolist() or list(missing_texts(texts, project))
    with reserved(store, keys, "Another run is encoding the same items; waiting for it."):
        store.refresh()
        work = _missing(project, identity, rows, texts)
        if work.clips or work.texts:
            from pipeline_lib.extraction.encode import encode_all

            encode_all(project, identity, work)
            store.refresh()
    return work


def _check_plan(samples: pd.DataFrame, spec: ModelSpec) -> None:
    """A project keeps its own stages/plan.py, which may not pass on all of a model's limits."""
    other_size = spec.fixed_size and (samples[["height", "width"]] != list(spec.fixed_size)).any(axis=None)
    if other_size or (spec.image and (samples["frames"] == 1).any()):
        raise ReelmillError(
            "data/samples.parquet has stills or sizes that this model does not take. "
            "Replace stages/ and dvc.yaml with those that `reelmill init` writes."
        )


def _extra_keys(project: Project, identity: ModelIdentity, rows: pd.DataFrame) -> Iterator[str]:
    if extras := extras_of(project, identity):
        for key, frames in zip(rows["latent_key"], rows["frames"], strict=True):
            yield from (extra.key for extra in extras.of(key, frames))


def _unencoded(project: Project, identity: ModelIdentity, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that lack something, each with `has_latent` and the `extras` that it lacks."""
    shelf, extras = project.store.latents, extras_of(project, identity)
    present, failed = shelf.lookup(rows["latent_key"].tolist())
    decodable = ~failed
    decodable[failed] = [
        project.params.runtime.retry_failed or is_passing(shelf.read(key).decode())
        for key in rows["latent_key"][failed]
    ]
    lacking: dict[str, tuple[CachedCondition, ...]] = {}
    if extras:
        windows = zip(rows["latent_key"][decodable], rows["frames"][decodable], strict=True)
        wanted = [(key, extra) for key, frames in windows for extra in extras.of(key, frames)]
        for (key, extra), held in zip(wanted, shelf.lookup([extra.key for _, extra in wanted])[0], strict=True):
            if not held:
                lacking[key] = (*lacking.get(key, ()), extra)
    chosen = decodable & (~present | rows["latent_key"].isin(list(lacking)).to_numpy())
    rows = rows[chosen]
    return rows.assign(has_latent=present[chosen], extras=[lacking.get(key, ()) for key in rows["latent_key"]])


def _missing(project: Project, identity: ModelIdentity, rows: pd.DataFrame, texts: dict[str, str]) -> ExtractionWork:
    work = ExtractionWork(texts=missing_texts(texts, project))
    for source, group in _unencoded(project, identity, rows).groupby("source"):
        files = Probes(project.store, project.source_place(source)).scanned(group["path"], group["sha256"])
        for row, file in zip(group.itertuples(), files, strict=True):
            work.clips.append(ClipJob(row.latent_key, file, Window.of(row), row.extras, row.has_latent))
    return work


def unchanged_report(rows: pd.DataFrame) -> str:
    """What `extract` says when it finds these rows encoded."""
    texts = len({"", *rows["captions"].explode().unique()})
    return _report(rows, rows["latent_key"][rows["status"] == "ok"].nunique(), texts, [], 0)


def _report(rows: pd.DataFrame, latents: int, texts: int, decoded: list[ClipJob], new_texts: int) -> str:
    encoded, extras = sum(not clip.has_latent for clip in decoded), sum(len(clip.extras) for clip in decoded)
    report = (
        f"Latents: encoded {encoded:,}, reused {latents - encoded:,}. "
        f"Texts: encoded {new_texts:,}, reused {texts - new_texts:,}."
    ) + f" Stills, image conditions and degraded copies: encoded {extras:,}." * bool(extras)
    if len(failed := rows[["source", "path", "reason"]][rows["status"] != "ok"]):
        files = failed.drop_duplicates(["source", "path"])
        report += f"\n{pluralize(len(failed), 'window')} failed to decode (runtime.retry_failed tries again):"
        report += listing(files["path"].tolist(), files["reason"].tolist(), "data/latents.parquet")
    return report
