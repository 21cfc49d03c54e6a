"""Find what the store lacks, have it encoded, and index the result. A full store needs no torch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress

import pandas as pd

from pipeline_lib.conditioning.cached import CachedCondition, ConditionKind
from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.config.schema import Params
from pipeline_lib.console import listing, pluralize, say
from pipeline_lib.dataset.extra_inputs import ExtraInputs, Role, counted
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.jobs import ClipJob, ExtractionWork, missing_texts
from pipeline_lib.extraction.lookup import KeyedSamples, lacks_an_item, unencoded, with_status
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.project import UPGRADE_STAGES, Project
from pipeline_lib.store import Store
from pipeline_lib.store.keys import distinct_keys, key_array
from pipeline_lib.store.merging import merge_small_packs
from pipeline_lib.store.reservations import reserved
from pipeline_lib.tables import (
    HAS_AUDIO,
    SAMPLES,
    LazyTable,
    Rows,
    SameRows,
    audio_counts,
    completed,
    lazy,
    like,
    list_rows,
)
from pipeline_lib.utils.ray_cluster import despite_lost_nodes
from pipeline_lib.window import ON_SHOW, Window

# Of rows that are encoded in one launch. Their jobs and captions are in memory together.
_BATCHES_AT_ONCE = 4


@dataclass(frozen=True)
class Pending:
    """What `extract` would do."""

    rows: LazyTable  # the latents table, if all that is yet to be decoded does
    latents: int
    conditions: int
    texts: int


@dataclass
class _Encoded:
    latents: int = 0
    texts: int = 0
    conditions: Counter[str] = field(default_factory=Counter)  # by what the report counts them among

    def add(self, work: ExtractionWork, store: Store) -> None:
        present, _ = store.latents.lookup([clip.key for clip in work.clips])
        decoded = list(compress(work.clips, present))
        self.latents += sum(not clip.has_latent for clip in decoded)
        self.texts += len(work.texts)
        self.conditions.update(_subject(condition) for clip in decoded for condition in clip.conditions)


@dataclass(frozen=True)
class Extracted:
    rows: LazyTable  # the latents table
    identity: ModelIdentity  # of the model that it belongs to
    unchanged_report: str  # what `extract` says when it finds all of it encoded


def extract(project: Project, samples: SameRows) -> tuple[SameRows, ModelIdentity]:
    """The latents table, and the identity of the model that it belongs to."""
    extracted = extract_samples(project, lazy(samples))
    return like(samples, extracted.rows), extracted.identity


def extract_samples(project: Project, samples: LazyTable) -> Extracted:
    store = project.store
    samples = completed(samples, SAMPLES)
    _check_plan(samples, project.model.spec)
    _check_inputs(samples, project.params)
    project.model.download()
    store.create()
    identity = identify(project.model, store)
    keys = CacheKeys(project.params, project.model.spec, identity)
    keyed = KeyedSamples.of(samples, keys, project.params.data)
    store.references.claim(project.root, keyed.every_key(keys))
    merge_small_packs(store)  # Those of a run that was stopped. The index is then built from few.
    encoded = _encode_lacking(project, identity, keys, keyed.rows)
    merge_small_packs(store)

    rows = with_status(keyed.rows, keys, store)
    latents = int(store.latents.lookup(keyed.latents)[0].sum())
    remarks = _remarks(rows)
    say(_counts(latents, len(keyed.texts), encoded) + remarks)
    if not (rows.has("status", "ok") & rows.has("split", "train")).any():
        raise ReelmillError("no clip of the training split could be decoded. Replace the files listed above.")
    return Extracted(rows, identity, _counts(latents, len(keyed.texts), _Encoded()) + remarks)


def encode_missing(project: Project, identity: ModelIdentity, rows: LazyTable) -> None:
    """Encode what the store lacks of these rows of the latents table."""
    keys = CacheKeys(project.params, project.model.spec, identity)
    _encode_lacking(project, identity, keys, rows.filter(rows.has("status", "ok")))


def pending_work(project: Project, identity: ModelIdentity, samples: Rows) -> Pending:
    store = project.store
    keys = CacheKeys(project.params, project.model.spec, identity)
    keyed = KeyedSamples.of(completed(lazy(samples), SAMPLES), keys, project.params.data)
    latents = []
    conditions = []
    for batch in keyed.rows.batches(EncodedWindow._fields):
        lacking = unencoded(batch, keys, store, project.params.runtime.retry_failed)
        latents.append(key_array(lacking["latent_key"][~lacking["has_latent"]].tolist()))
        conditions.append(key_array(each.key for own in lacking["conditions"] for each in own))
    expected = distinct_keys(latents)
    texts = int((~store.text.lookup(keyed.texts)[0]).sum())
    return Pending(with_status(keyed.rows, keys, store, expected), len(expected), len(distinct_keys(conditions)), texts)


def _encode_lacking(project: Project, identity: ModelIdentity, keys: CacheKeys, rows: LazyTable) -> _Encoded:
    store = project.store
    retry = project.params.runtime.retry_failed
    store.refresh()  # Another process may have encoded an item, or found one damaged.
    encoded = _Encoded()
    for part in rows.filter(lacks_an_item(rows, keys, store, retry)).parts(_BATCHES_AT_ONCE):
        batch = part.read()
        lacking = unencoded(batch, keys, store, retry)
        texts = keys.of_captions(["", *batch["captions"].explode()])
        _announce_corrections(lacking[~lacking["has_latent"]], keys, store)
        if len(lacking) or missing_texts(texts, store):
            encoded.add(_encode(project, identity, keys, lacking, texts), store)
    return encoded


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
        for source, group in unencoded(lacking, keys, store, project.params.runtime.retry_failed).groupby("source"):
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
    """For rows of one source, as `unencoded` gives them."""
    inputs = [ExtraInputs.parse(text) for text in rows["extra_inputs"]]
    hashes = {extra.path: extra.sha256 for each in inputs for extra in each.every}
    input_files = dict(zip(hashes, probes.scanned(hashes, hashes.values()), strict=True))
    for row, file, own in zip(rows.itertuples(), probes.scanned(rows["path"], rows["sha256"]), inputs, strict=True):
        own_files = {extra.path: input_files[extra.path] for extra in own.every}
        yield ClipJob(row.latent_key, file, Window.of(row), row.conditions, row.has_latent, own, own_files)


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


def _check_plan(samples: LazyTable, spec: ModelSpec) -> None:
    """A project keeps its own stages/plan.py, which may not pass on all of a model's limits."""
    other_size = spec.fixed_size and any(size != spec.fixed_size for size in samples.counts("height", "width").index)
    if other_size or (spec.image and samples.has("frames", 1).any()):
        raise ReelmillError(
            "data/samples.parquet has images or sizes that this model does not take. "
            "Replace stages/ and dvc.yaml with those that `reelmill init` writes."
        )


def _check_inputs(samples: LazyTable, params: Params) -> None:
    """The stages of release 1 look for no extra inputs, and a key that has no effect must not pass unnoticed."""
    train = params.train
    if train.control.file and samples.has("extra_inputs", "").any():
        raise ReelmillError(f"train.control.file is set, but this project's stages look for none. {UPGRADE_STAGES}")
    if not (train.loss_mask.enabled or train.control.references):
        return
    roles = counted(text for batch in samples.batches(["extra_inputs"]) for text in batch["extra_inputs"].unique())
    for key, role, is_lacking in (
        ("loss_mask.enabled", Role.LOSS_MASK, train.loss_mask.enabled and not {Role.LOSS_MASK, Role.MASK} & set(roles)),
        ("control.references", Role.REFERENCE, train.control.references and Role.REFERENCE not in roles),
    ):
        if is_lacking:
            raise ReelmillError(
                f"train.{key} is set, but no clip has a {role.noun}. Name their folder in data.folders.{role}, or "
                f"their column in data.columns.{role}; see docs/control.md."
            )


def _counts(latents: int, texts: int, encoded: _Encoded) -> str:
    report = (
        f"Latents: encoded {encoded.latents:,}, reused {latents - encoded.latents:,}. "
        f"Texts: encoded {encoded.texts:,}, reused {texts - encoded.texts:,}."
    )
    return report + "".join(f" {kind}: encoded {number:,}." for kind, number in encoded.conditions.items() if kind)


def _remarks(rows: LazyTable) -> str:
    """On sound, and on the windows that failed."""
    report = ""
    if counts := audio_counts(rows):
        with_audio = counts.pop(HAS_AUDIO, 0)
        report += f"\nWindows with sound: {with_audio:,}."
        if counts:
            causes = "; ".join(f"{cause}: {number:,}" for cause, number in counts.items())
            report += f" Without, which train no sound weights: {sum(counts.values()):,} ({causes})."
    if len(failed := rows.filter(~rows.has("status", "ok"))):
        report += f"\n{pluralize(len(failed), 'window')} failed to decode (runtime.retry_failed tries again):"
        report += list_rows(failed.distinct("source", "path"), "data/latents.parquet")
    return report


def _subject(condition: CachedCondition) -> str:
    """What the report counts it among. Sound has a line of its own."""
    if condition.kind is ConditionKind.AUDIO:
        return ""
    if condition.control or condition.extra:
        return "Controls, masks and reference images"
    return "Conditioning images and degraded copies"
