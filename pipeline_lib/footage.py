"""Scan, curate and plan a project's footage, as the stages of those names do."""

import pandas as pd

from pipeline_lib.captioning.stored import PendingCaptions, with_expected_captions
from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import DEMO
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.demo import ensure_demo
from pipeline_lib.dataset.edits_file import EditsFile
from pipeline_lib.dataset.extra_inputs import WantedInputs
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.scan import Scan, scan_sources
from pipeline_lib.project import Project
from pipeline_lib.sampling.plan import Plan, plan_samples
from pipeline_lib.tables import CLIPS, LazyTable, Rows, SameRows


def plan_footage(project: Project) -> tuple[Plan, PendingCaptions]:
    """Scan, curate and plan, and write no table or caption. The stages find the probes and measures in the store."""
    clips, pending = with_expected_captions(project, _curated(project))
    return plan_project(project, clips), pending


def curate_footage(project: Project) -> pd.DataFrame:
    """Scan and curate."""
    return _curated(project).read(CLIPS.names)


def _curated(project: Project) -> LazyTable:
    files = scan_project(project).table
    return curate_project(project, files, measurer_of(project, retry=project.params.runtime.retry_failed))


def scan_project(project: Project, needs_captions: bool = True) -> Scan:
    """The files of every source. The demo's are written first, if it is one."""
    params = project.params
    store = project.store
    sources = project.sources
    if DEMO in sources:
        ensure_demo(sources[DEMO], store.lock_file(DEMO))
    own_folders = [store.folder, project.root / "outputs", project.source_folder(DEMO)]
    captioned_later = bool(params.caption.model) or not needs_captions or edits_of(project)
    retry = params.runtime.retry_failed
    wanted = WantedInputs.of(params)
    return scan_sources(sources, store, params.data, project.file_workers, own_folders, retry, captioned_later, wanted)


def edits_of(project: Project) -> EditsFile:
    if not project.has_caption_stage:
        return EditsFile()
    return EditsFile.read(project.edits_path, project.params.data.encoding)


def measurer_of(project: Project, retry: bool) -> Measurer:
    """With `retry`, it reads again the files that failed to decode."""
    return Measurer(project.sources, project.store, project.file_workers, retry).under(project.params.curate)


def curate_project(project: Project, files: SameRows, measurer: Measurer | None) -> SameRows:
    """The clips table, after edits.csv. Without a measurer, each file is one clip."""
    data = project.params.data
    return curate_files(files, project.params.curate, data.seed, measurer, edits_of(project), data.regularization)


def plan_project(project: Project, clips: Rows) -> Plan:
    """The samples that the clips give, in the buckets that the model takes."""
    return plan_samples(clips, project.params.buckets, project.model.spec.grid, phases_of(project.params))
