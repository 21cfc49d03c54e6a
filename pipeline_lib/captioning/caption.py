"""The stage `caption`: have the captions written that the store lacks, and put all into the clips table."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pipeline_lib.captioning.request import Answer, CaptionJob, prompt_for, window_of
from pipeline_lib.captioning.stored import StoredCaptions, with_answers
from pipeline_lib.console import pluralize, say
from pipeline_lib.dataset.curate import list_clips
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.project import CAPTIONER, Project
from pipeline_lib.store.keys import distinct_keys, key_array
from pipeline_lib.store.reservations import reserved
from pipeline_lib.tables import CLIPS, CaptionFrom, LazyTable, SameRows, has_captions, lazy, like, spilled
from pipeline_lib.utils.ray_cluster import despite_lost_nodes

_BATCHES_AT_ONCE = 2  # of clips whose captions are asked for together
_TABLE = "data/captioned.parquet"
_UNREAD = Answer("its frames could not be read this time", failed=True)


@dataclass
class _Tally:
    asked: int = 0
    keys: list[np.ndarray] = field(default_factory=list)  # of all clips that need a caption


def caption_clips(project: Project, clips: SameRows) -> SameRows:
    """The clips table, in which each clip that is kept has a caption."""
    table = lazy(clips)
    has_model = bool(project.params.caption.model)
    failures: dict[int, str] = {}
    tally = _Tally()

    def with_captions() -> Iterator[pd.DataFrame]:
        for batch in table.batches(cuts=table.cuts(_BATCHES_AT_ONCE)):
            answers = _answers(project, batch, tally) if has_model else {}
            failures.update((index, each.text) for index, each in answers.items() if each.failed)
            yield with_answers(batch, answers)

    captioned = table
    if has_model or (table["kept"] & ~has_captions(table)).any():
        captioned = spilled(with_captions(), CLIPS)
    if has_model:
        say(f"Captions: asked for {tally.asked:,}, reused {max(0, len(distinct_keys(tally.keys)) - tally.asked):,}")
    _announce(project, table, captioned, failures)
    return like(clips, captioned)


def _answers(project: Project, clips: pd.DataFrame, tally: _Tally) -> dict[int, Answer]:
    """For each clip that needs one, by its index."""
    settings = project.params.caption
    store = project.store
    retry = project.params.runtime.retry_failed
    store.create()
    stored = StoredCaptions(project)
    keys = stored.keys(clips)
    if len(keys) and not settings.url:
        project.side_models[CAPTIONER].find()  # A hub model's commit is part of the keys, and may be known only now.
        stored = StoredCaptions(project)
        keys = stored.keys(clips)
    found = stored.answers(keys, retry)
    missing = keys[~keys.isin(list(found))].drop_duplicates()
    asked: list[int] = []  # in each attempt

    def ask_for_the_rest() -> dict[str, Answer]:
        store.captions.refresh()
        rest = missing[~missing.isin(list(stored.answers(missing, retry)))]
        asked.append(len(rest))
        return _ask(project, _jobs(project, clips.loc[rest.index].assign(key=rest)))

    if len(missing):
        with reserved(store, missing.tolist(), "Another run is captioning the same clips; waiting for it."):
            failures = despite_lost_nodes(ask_for_the_rest)
            store.captions.refresh()
            found |= stored.answers(missing) | failures
    tally.asked += sum(asked[:1])
    tally.keys.append(key_array(keys))
    return {index: found.get(key, _UNREAD) for index, key in keys.items()}


def _jobs(project: Project, clips: pd.DataFrame) -> list[CaptionJob]:
    settings = project.params.caption
    prompts = {is_image: prompt_for(settings, project.model.spec, is_image) for is_image in (False, True)}
    jobs = []
    for source, group in clips.groupby("source"):
        files = Probes(project.store, project.source_place(source)).scanned(group["path"], group["sha256"])
        for clip, file in zip(group.itertuples(), files, strict=True):
            jobs.append(CaptionJob(clip.key, file, window_of(clip, settings), prompts[clip.is_image]))
    return jobs


def _ask(project: Project, jobs: list[CaptionJob]) -> dict[str, Answer]:
    """Stores the answers. Returns the failures that are not to be stored, by key."""
    params = project.params
    if not jobs:
        return {}
    if params.caption.url:
        from pipeline_lib.captioning.server import caption_on_server  # Only now, since its client is slow to import.

        return caption_on_server(params.caption, project.store, jobs, project.file_workers)
    repository = project.side_models[CAPTIONER].download()

    from pipeline_lib.captioning.local import caption_on_devices  # Only now, since it needs torch.

    caption_on_devices(params, repository, project.store, jobs)
    return {}


def _announce(project: Project, before: LazyTable, after: LazyTable, failures: dict[int, str]) -> None:
    if written := int(after.has("caption_from", CaptionFrom.MODEL).sum()):
        model = project.params.caption.model
        say(f"{pluralize(written, 'clip')} captioned by {model}. Read and correct them with `reelmill review`.")
    is_kept = after["kept"].to_numpy()
    dropped = after.filter(before["kept"] & ~is_kept).assign(duplicate_of="")
    message = f"Dropped for want of a caption: {len(dropped):,}{list_clips(dropped, _TABLE)}"
    if failures:
        message += "\nTo ask again, set runtime.retry_failed: true and run `dvc repro -f caption`."
    if not is_kept.any():
        raise ReelmillError(f"no clip is left. {message}")
    if len(dropped):
        say(message)
    if spared := {index: reason for index, reason in failures.items() if is_kept[index]}:
        clips = after.take(np.array(list(spared))).assign(reason=list(spared.values()), duplicate_of="")
        say(f"These keep their file's caption: {len(spared):,}{list_clips(clips, '')}")
    if shared := int((is_kept & after.has("caption_from", CaptionFrom.SHARED)).sum()) - len(spared):
        keys = "caption.replace_shared" if project.params.caption.model else "caption.model with caption.replace_shared"
        say(f"Scenes that share their file's caption: {shared:,}. {keys} gives each its own.")
