"""The stage `caption`: have the captions written that the store lacks, and put all into the clips table."""

import pandas as pd

from pipeline_lib.captioning.request import Answer, CaptionJob, prompt_for, window_of
from pipeline_lib.captioning.stored import StoredCaptions, with_answers
from pipeline_lib.console import listing, pluralize, say
from pipeline_lib.dataset.curate import described
from pipeline_lib.dataset.probe_cache import Probes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.project import CAPTIONER, Project
from pipeline_lib.store.reservations import reserved
from pipeline_lib.tables import CaptionFrom
from pipeline_lib.utils.ray_cluster import despite_lost_nodes

_TABLE = "data/captioned.parquet"
_UNREAD = Answer("its frames could not be read this time", failed=True)


def caption_clips(project: Project, clips: pd.DataFrame) -> pd.DataFrame:
    """The clips table, in which each clip that is kept has a caption."""
    settings = project.params.caption
    answers: dict[int, Answer] = {}
    if settings.model:
        answers = _answers(project, clips)
    captioned = with_answers(clips, answers)
    _announce(project, clips, captioned, answers)
    return captioned


def _answers(project: Project, clips: pd.DataFrame) -> dict[int, Answer]:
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
    if len(missing):
        with reserved(store, missing.tolist(), "Another run is captioning the same clips; waiting for it."):
            store.captions.refresh()
            found |= stored.answers(missing, retry)
            missing = missing[~missing.isin(list(found))]
            found |= _ask_until_answered(project, stored, clips, missing)
            store.captions.refresh()
            found = stored.answers(missing) | found
    say(f"Captions: asked for {len(missing):,}, reused {keys.nunique() - len(missing):,}")
    return {index: found.get(key, _UNREAD) for index, key in keys.items()}


def _ask_until_answered(
    project: Project, stored: StoredCaptions, clips: pd.DataFrame, keys: pd.Series
) -> dict[str, Answer]:
    def ask_for_the_rest() -> dict[str, Answer]:
        project.store.captions.refresh()
        rest = keys[~keys.isin(list(stored.answers(keys, project.params.runtime.retry_failed)))]
        return _ask(project, _jobs(project, clips.loc[rest.index].assign(key=rest)))

    return despite_lost_nodes(ask_for_the_rest)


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


def _announce(project: Project, before: pd.DataFrame, after: pd.DataFrame, answers: dict[int, Answer]) -> None:
    written = after[after["caption_from"] == CaptionFrom.MODEL]
    if len(written):
        model = project.params.caption.model
        say(f"{pluralize(len(written), 'clip')} captioned by {model}. Read and correct them with `reelmill review`.")
    failures = {index: each.text for index, each in answers.items() if each.failed}
    dropped = after[before["kept"] & ~after["kept"]].assign(duplicate_of="")
    message = f"Dropped for want of a caption: {len(dropped):,}{listing(*described(dropped), _TABLE)}"
    if failures:
        message += "\nTo ask again, set runtime.retry_failed: true and run `dvc repro -f caption`."
    if not after["kept"].any():
        raise ReelmillError(f"no clip is left. {message}")
    if len(dropped):
        say(message)
    if len(spared := after.loc[list(failures)].query("kept")):
        names, _ = described(spared)
        reasons = [failures[index] for index in spared.index]
        say(f"These keep their file's caption: {len(spared):,}{listing(names, reasons, '')}")
    if shared := int((after["kept"] & (after["caption_from"] == CaptionFrom.SHARED)).sum()) - len(spared):
        keys = "caption.replace_shared" if project.params.caption.model else "caption.model with caption.replace_shared"
        say(f"Scenes that share their file's caption: {shared:,}. {keys} gives each its own.")
