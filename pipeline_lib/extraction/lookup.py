"""The keys of a table's rows, and what the store has under them. It needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.conditioning.cached import CachedCondition, ConditionKind
from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.conditioning.captions import training_captions
from pipeline_lib.config.schema import Data
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.store import Store
from pipeline_lib.store.keys import distinct_keys, key_array, places_in
from pipeline_lib.tables import CAPTION_LISTS, HAS_AUDIO, LATENTS, SAMPLES, LazyTable, Spill
from pipeline_lib.utils.process_pool import is_passing

WINDOW = ["latent_key", "extra_inputs"]  # Copies of a file share their latents, and may have other inputs.
_KEYED = pa.schema([*SAMPLES, LATENTS.field("latent_key"), LATENTS.field("text_keys")])
_STATUS = pa.schema(dict.fromkeys(("status", "reason", "audio"), pa.large_string()))


@dataclass(frozen=True)
class KeyedSamples:
    """The samples with their captions as they are trained and their keys, and the distinct keys of each kind."""

    rows: LazyTable
    latents: np.ndarray
    texts: np.ndarray

    @classmethod
    def of(cls, samples: LazyTable, keys: CacheKeys, data: Data) -> "KeyedSamples":
        rows = Spill(_KEYED)
        latents = []
        texts = [key_array([keys.of_caption("")])]  # The empty caption is what caption dropout gives.
        for batch in samples.batches(SAMPLES.names):
            if data.trigger or data.caption_per_line:
                written = zip(batch["captions"], batch["source"].tolist(), strict=True)
                batch["captions"] = [training_captions(each, data, source) for each, source in written]
            captions = pa.array(batch["captions"], CAPTION_LISTS)
            captions = captions.combine_chunks() if isinstance(captions, pa.ChunkedArray) else captions
            encoded = captions.flatten().dictionary_encode()
            text_keys = [keys.of_caption(caption) for caption in encoded.dictionary.to_pylist()]
            offsets = np.concatenate([[0], captions.value_lengths().to_numpy().cumsum()]).astype(np.int32)
            lists = pa.ListArray.from_arrays(offsets, pa.array(text_keys, pa.string()).take(encoded.indices))
            latent_keys = keys.of_latents(batch)
            rows.add(batch.assign(latent_key=latent_keys, text_keys=pd.arrays.ArrowExtensionArray(lists)))
            latents.append(key_array(dict.fromkeys(latent_keys)))
            texts.append(key_array(text_keys))
        return cls(rows.finish(), distinct_keys(latents), distinct_keys(texts))

    def every_key(self, keys: CacheKeys) -> np.ndarray:
        """With those of what is cached beside the latents."""
        parts = [self.latents, self.texts]
        if keys.conditions or keys.inputs:
            for batch in self.rows.batches(EncodedWindow._fields):
                parts.append(key_array(each.key for window in _windows(batch) for each in keys.beside(window)))
        return np.concatenate(parts)


def lacks_an_item(rows: LazyTable, keys: CacheKeys, store: Store, retry_failed: bool) -> np.ndarray:
    """Whether there is something to encode for each row. Of those in a batch that share it, only the first counts."""

    def of_batch(batch: pd.DataFrame) -> np.ndarray:
        lacks = np.array(batch.index.isin(unencoded(batch, keys, store, retry_failed).index))
        lists = pa.array(batch["text_keys"], LATENTS.field("text_keys").type)
        has_text, _ = store.text.lookup(pc.list_flatten(lists).to_pylist())
        lacks[np.repeat(np.arange(len(batch)), pc.list_value_length(lists))[~has_text]] = True
        return lacks

    return rows.compute(of_batch, [*EncodedWindow._fields, "text_keys"])


def unencoded(rows: pd.DataFrame, keys: CacheKeys, store: Store, retry_failed: bool) -> pd.DataFrame:
    """The rows that lack something, each with `has_latent` and the `conditions` that it is to encode.

    What several rows share falls to the first of them.
    """
    rows = rows[~rows.duplicated(WINDOW)]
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


def with_status(rows: LazyTable, keys: CacheKeys, store: Store, expected: np.ndarray | None = None) -> LazyTable:
    """The latents table. The latents with the sorted keys `expected` count as encoded."""
    batches = (_status(batch, keys, store, expected) for batch in rows.batches(EncodedWindow._fields))
    found = pa.concat_tables(batches)
    return rows.assign(**{name: found[name] for name in _STATUS.names})


def _status(rows: pd.DataFrame, keys: CacheKeys, store: Store, expected: np.ndarray | None) -> pa.Table:
    """A window fails with its latent or with any extra input. Without sound, it is still used."""
    latent_keys = key_array(rows["latent_key"].tolist())
    is_ok, _ = store.latents.lookup(latent_keys)
    if expected is not None:
        is_ok |= places_in(expected, latent_keys)[1]
    reasons = [""] * len(rows)
    for at in np.flatnonzero(~is_ok).tolist():
        reasons[at] = store.latents.read(latent_keys[at].decode()).decode()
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
    return pa.table([["failed" if each else "ok" for each in reasons], reasons, audio], _STATUS)


def _windows(rows: pd.DataFrame) -> Iterator[EncodedWindow]:
    return map(EncodedWindow.of, rows[list(EncodedWindow._fields)].itertuples())
