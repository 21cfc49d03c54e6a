"""Find what the store lacks, have it encoded, and index the result. A full store needs no torch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline_lib.conditioning.cached import CachedCondition, ConditionKind
from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.conditioning.captions import training_captions
from pipeline_lib.config.schema import Data, Params
from pipeline_lib.console import listing, pluralize, say
from pipeline_lib.dataset.extra_inputs import ExtraInputs, Role, counted
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.jobs import ClipJob, ExtractionWork, missing_texts
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.project import UPGRADE_STAGES, Project
from pipeline_lib.store import Store
from pipeline_lib.store.merging import merge_small_packs
from pipeline_lib.store.reservations import reserved
from pipeline_lib.tables import HAS_AUDIO, LATENTS, SAMPLES, audio_counts, completed
from pipeline_lib.utils.process_pool import is_passing
from pipeline_lib.utils.ray_cluster import despite_lost_nodes
from pipeline_lib.window import ON_SHOW, Window

_WINDOW = ["latent_key", "extra_inputs"]  # Copies of a file share their latents, and may have other inputs.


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
    _check_inputs(samples, project.params)
    project.model.download()
    store.create()
    identity = identify(project.model, store)
    keys = CacheKeys(project.params, project.model.spec, identity)
    rows, texts = _with_keys(samples, keys, project.params.data)
    distinct = rows.drop_duplicates(_WINDOW)
    store.references.claim(project.root, chain(distinct["latent_key"], texts.values(), _condition_keys(distinct, keys)))
    store.refresh()

    lacking = _unencoded(distinct, keys, store, project.params.runtime.retry_failed)
    _announce_corrections(lacking[~lacking["has_latent"]], keys, store)
    work = ExtractionWork()
    if len(lacking) or missing_texts(texts, store):
        work = _encode(project, identity, keys, lacking, texts)
    merge_small_packs(store)
    present, _ = store.latents.lookup(rows["latent_key"].tolist())
    failed = set(rows["latent_key"][~present])
    decoded = [clip for clip in work.clips if clip.key not in failed]
    latents = rows["latent_key"][present].nunique()
    rows = _with_status(rows, present, keys, store)
    say(_report(rows, latents, len(texts), decoded, len(work.texts)))
    if not ((rows["status"] == "ok") & (rows["split"] == "train")).any():
        raise ReelmillError("no clip of the training split could be decoded. Replace the files listed above.")
    return rows, identity


def encode_missing(project: Project, identity: ModelIdentity, rows: pd.DataFrame) -> None:
    """Encode what the store lacks of these rows of the latents table."""
    keys = CacheKeys(project.params, project.model.spec, identity)
    usable = rows[rows["status"] == "ok"].drop_duplicates(_WINDOW)
    project.store.refresh()  # Another process may be the one that found an item damaged.
    lacking = _unencoded(usable, keys, project.store, project.params.runtime.retry_failed)
    _encode(project, identity, keys, lacking, keys.of_captions(["", *rows["captions"].explode()]))


def pending_work(project: Project, identity: ModelIdentity, samples: pd.DataFrame) -> Pending:
    store = project.store
    keys = CacheKeys(project.params, project.model.spec, identity)
    rows, texts = _with_keys(completed(samples, SAMPLES), keys, project.params.data)
    lacking = _unencoded(rows.drop_duplicates(_WINDOW), keys, store, project.params.runtime.retry_failed)
    present, _ = store.latents.lookup(rows["latent_key"].tolist())
    rows = _with_status(rows, present | rows["latent_key"].isin(lacking["latent_key"]).to_numpy(), keys, store)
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
    attempts = []

    def encode_the_rest() -> None:
        store.refresh()
        work = ExtractionWork(texts=missing_texts(texts, store))
        for source, group in _unencoded(lacking, keys, store, project.params.runtime.retry_failed).groupby("source"):
            work.clips += _jobs(group, Probes(store, project.source_place(source)))
        attempts.append(work)
        if work.clips or work.texts:
            from pipeline_lib.extraction.encode import encode_all  # Only now, since it needs torch.

            encode_all(project.params, project.model, store, identity, work)
            store.refresh()

    with reserved(store, wanted, "Another run is encoding the same items; waiting for it."):
        despite_lost_nodes(encode_the_rest)
    return attempts[0]


def _jobs(rows: pd.DataFrame, probes: Probes) -> Iterator[ClipJob]:
    """For rows of one source, as `_unencoded` gives them."""
    inputs = [ExtraInputs.parse(text) for text in rows["extra_inputs"]]
    hashes = {extra.path: extra.sha256 for each in inputs for extra in each.every}
    input_files = dict(zip(hashes, probes.scanned(hashes, hashes.values()), strict=True))
    for row, file, own in zip(rows.itertuples(), probes.scanned(rows["path"], rows["sha256"]), inputs, strict=True):
        own_files = {extra.path: input_files[extra.path] for extra in own.every}
        yield ClipJob(row.latent_key, file, Window.of(row), row.conditions, row.has_latent, own, own_files)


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


def _with_status(rows: pd.DataFrame, is_ok: np.ndarray, keys: CacheKeys, store: Store) -> pd.DataFrame:
    """A window fails with its latent or with any extra input. Without sound, it is still used."""
    stored = {key: store.latents.read(key).decode() for key in rows["latent_key"][~is_ok]}
    reasons = [stored.get(key, "") for key in rows["latent_key"].tolist()]
    audio = [""] * len(rows)
    if keys.inputs:
        items = [(at, each) for at, window in enumerate(_windows(rows)) if is_ok[at] for each in keys.inputs.of(window)]
        _, failed = store.latents.lookup([each.key for _, each in items])
        for (at, condition), has_failed in zip(items, failed, strict=True):
            reason = store.latents.read(condition.key).decode() if has_failed else ""
            if condition.kind is ConditionKind.AUDIO:
                audio[at] = reason or HAS_AUDIO
            else:
                reasons[at] = reasons[at] or reason
    status = np.where([not each for each in reasons], "ok", "failed")
    return rows.assign(status=status, reason=reasons, audio=audio)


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


def _check_inputs(samples: pd.DataFrame, params: Params) -> None:
    """The stages of release 1 look for no extra inputs, and a key that has no effect must not pass unnoticed."""
    train = params.train
    texts = samples["extra_inputs"]
    if train.control.file and (texts == "").any():
        raise ReelmillError(f"train.control.file is set, but this project's stages look for none. {UPGRADE_STAGES}")
    if not (train.loss_mask.enabled or train.control.references):
        return
    roles = counted(texts.unique())
    for key, role, is_lacking in (
        ("loss_mask.enabled", Role.LOSS_MASK, train.loss_mask.enabled and not {Role.LOSS_MASK, Role.MASK} & set(roles)),
        ("control.references", Role.REFERENCE, train.control.references and Role.REFERENCE not in roles),
    ):
        if is_lacking:
            raise ReelmillError(
                f"train.{key} is set, but no clip has a {role.noun}. Name their folder in data.folders.{role}, or "
                f"their column in data.columns.{role}; see docs/control.md."
            )


def _windows(rows: pd.DataFrame) -> Iterator[EncodedWindow]:
    return map(EncodedWindow.of, rows[list(EncodedWindow._fields)].itertuples())


def _condition_keys(rows: pd.DataFrame, keys: CacheKeys) -> Iterator[str]:
    if keys.conditions or keys.inputs:
        yield from (each.key for window in _windows(rows) for each in keys.beside(window))


def _unencoded(rows: pd.DataFrame, keys: CacheKeys, store: Store, retry_failed: bool) -> pd.DataFrame:
    """The rows that lack something, each with `has_latent` and the `conditions` that it is to encode.

    What several rows share falls to the first of them.
    """
    latents = store.latents
    present, failed = latents.lookup(rows["latent_key"].tolist())
    decodable = ~failed
    decodable[failed] = [retry_failed or is_passing(latents.read(key).decode()) for key in rows["latent_key"][failed]]
    has_latent = present | rows["latent_key"].duplicated().to_numpy()
    lacking: dict[int, tuple[CachedCondition, ...]] = {}
    if keys.conditions or keys.inputs:
        wanted: dict[str, tuple[int, CachedCondition]] = {}
        for at, window in zip(np.flatnonzero(decodable).tolist(), _windows(rows[decodable]), strict=True):
            for condition in keys.beside(window):
                wanted.setdefault(condition.key, (at, condition))
        held, has_failed = latents.lookup(list(wanted))
        for (at, condition), is_settled in zip(wanted.values(), held | (has_failed & (not retry_failed)), strict=True):
            if not is_settled:
                lacking[at] = (*lacking.get(at, ()), condition)
    chosen = decodable & ~has_latent
    chosen[list(lacking)] = True
    conditions = [lacking.get(at, ()) for at in np.flatnonzero(chosen).tolist()]
    return rows[chosen].assign(has_latent=has_latent[chosen], conditions=conditions)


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
    subjects = Counter(_subject(condition) for clip in decoded for condition in clip.conditions)
    report += "".join(f" {subject}: encoded {number:,}." for subject, number in subjects.items() if subject)
    if counts := audio_counts(rows):
        with_audio = counts.pop(HAS_AUDIO, 0)
        report += f"\nWindows with sound: {with_audio:,}."
        if counts:
            causes = "; ".join(f"{cause}: {number:,}" for cause, number in counts.items())
            report += f" Without, which train no sound weights: {sum(counts.values()):,} ({causes})."
    if len(failed := rows[["source", "path", "reason"]][rows["status"] != "ok"]):
        files = failed.drop_duplicates(["source", "path"])
        report += f"\n{pluralize(len(failed), 'window')} failed to decode (runtime.retry_failed tries again):"
        report += listing(files["path"].tolist(), files["reason"].tolist(), "data/latents.parquet")
    return report


def _subject(condition: CachedCondition) -> str:
    """What the report counts it among. Sound has a line of its own."""
    if condition.kind is ConditionKind.AUDIO:
        return ""
    if condition.control or condition.extra:
        return "Controls, masks and reference images"
    return "Conditioning images and degraded copies"
