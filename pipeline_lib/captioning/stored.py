"""Which clips need a caption, their keys, and the captions that the store has for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.captioning.request import Answer, failure_key, frames_shown, prompt_for, window_of
from pipeline_lib.dataset.reasons import NO_CAPTION, ReasonCode
from pipeline_lib.project import CAPTIONER, Project
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.tables import (
    CLIPS,
    STAND_IN_CAPTION,
    CaptionFrom,
    SameRows,
    Spill,
    has_captions,
    lazy,
    like,
)
from pipeline_lib.utils.hashing import digest
from pipeline_lib.utils.process_pool import is_passing

CAPTION_CACHE_VERSION = 1  # Raise it when a change to the code gives other captions for the same input.


@dataclass(frozen=True)
class PendingCaptions:
    """What `caption` would ask of the model."""

    clips: int = 0
    frames: int = 0


class StoredCaptions:
    """For a project whose caption.model is set."""

    def __init__(self, project: Project) -> None:
        self._settings = project.params.caption
        self._spec = project.model.spec
        self._packs = project.store.captions
        local = project.side_models.get(CAPTIONER)
        self._model = local.identity(project.store) if local else digest("served", self._settings.model)

    def keys(self, clips: pd.DataFrame) -> pd.Series:
        """The key of each clip that needs a caption, by its index."""
        is_shared = (clips["caption_from"] == CaptionFrom.SHARED) & self._settings.replace_shared
        wanted = clips[clips["kept"] & (~has_captions(clips) | is_shared)]
        rows = wanted.drop(columns="captions").itertuples()
        return pd.Series([self._key(clip) for clip in rows], wanted.index, dtype=object)

    def answers(self, keys: pd.Series, retry_failed: bool = False) -> dict[str, Answer]:
        """Those that are stored, by key. With `retry_failed`, no failure counts, nor ever one that is the machine's."""
        distinct = list(dict.fromkeys(keys))
        failure_keys = [failure_key(key, self._settings) for key in distinct]
        present, _ = self._packs.lookup(distinct)
        _, failed = self._packs.lookup(failure_keys)
        found = {}
        for key, of_failure, is_present, has_failed in zip(distinct, failure_keys, present, failed, strict=True):
            try:
                if is_present:
                    found[key] = Answer(self._packs.read(key).decode())
                elif (
                    has_failed and not retry_failed and not is_passing(reason := self._packs.read(of_failure).decode())
                ):
                    found[key] = Answer(reason, failed=True)
            except CacheMiss:  # It is damaged, and so is asked for again.
                continue
        return found

    def _key(self, clip: Any) -> str:
        window = window_of(clip, self._settings)
        span = round(float(clip.start), 6), round(float(clip.end), 6)
        shown = window.frames, window.height, window.width
        prompt = prompt_for(self._settings, self._spec, clip.is_image)
        return digest("caption", CAPTION_CACHE_VERSION, clip.sha256, clip.corrections, span, shown, self._model, prompt)


def with_answers(clips: pd.DataFrame, answers: dict[Any, Answer]) -> pd.DataFrame:
    """The clips table with the answers, which are by index. A clip that is left without a caption is dropped."""
    clips = clips.copy(deep=False)
    if written := {index: each.text for index, each in answers.items() if not each.failed}:
        kind = CLIPS.field("captions").type
        places = pd.Series(np.arange(len(written)), list(written)).reindex(clips.index)
        is_written = places.notna().to_numpy()
        new = pa.array([[text] for text in written.values()], kind).take(pa.array(places, pa.int64(), from_pandas=True))
        clips["captions"] = pd.arrays.ArrowExtensionArray(
            pc.if_else(is_written, new, pa.array(clips["captions"], kind))
        )
        clips["caption_from"] = clips["caption_from"].mask(is_written, CaptionFrom.MODEL)
    lacking = clips["kept"] & ~has_captions(clips)
    if lacking.any():
        reasons = [
            ReasonCode.NOT_CAPTIONED.reason(f": {answers[index].text}") if index in answers else NO_CAPTION
            for index in clips.index[lacking]
        ]
        clips["reason"] = clips["reason"].mask(lacking, pd.Series(reasons, clips.index[lacking]))
        clips["kept"] = clips["kept"] & ~lacking
    return clips


def with_expected_captions(project: Project, clips: SameRows) -> tuple[SameRows, PendingCaptions]:
    """The table that `caption` would write. A caption that is not stored yet has a stand-in of the usual length."""
    captioned = Spill(CLIPS)
    pending = PendingCaptions()
    for batch in lazy(clips).batches():
        rows, more = _with_expected_captions(project, batch)
        captioned.add(rows)
        pending = PendingCaptions(pending.clips + more.clips, pending.frames + more.frames)
    return like(clips, captioned.finish()), pending


def _with_expected_captions(project: Project, clips: pd.DataFrame) -> tuple[pd.DataFrame, PendingCaptions]:
    settings = project.params.caption
    if not settings.model:
        return with_answers(clips, {}), PendingCaptions()
    stored = StoredCaptions(project)
    keys = stored.keys(clips)
    answers = stored.answers(keys, project.params.runtime.retry_failed)
    missing = keys[~keys.isin(list(answers))].drop_duplicates()
    filler = " word" * project.model.spec.caption_words
    answers |= {key: Answer(f"{STAND_IN_CAPTION} {key[:12]}{filler}") for key in missing}
    frames = sum(frames_shown(clip, settings) for clip in clips.loc[missing.index].itertuples())
    captioned = with_answers(clips, {index: answers[key] for index, key in keys.items()})
    return captioned, PendingCaptions(len(missing), frames)
