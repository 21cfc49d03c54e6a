"""Scan, curate and plan a project's footage, with the same settings as the stages of those names."""

import pandas as pd

from pipeline_lib.config.schema import DEMO
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.demo import ensure_demo
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.scan import Scan, scan_sources
from pipeline_lib.project import Project
from pipeline_lib.sampling.plan import Plan, plan_samples


def plan_footage(project: Project) -> Plan:
    """Scan, curate and plan, and write no table. The stages then find the probes and measures in the store."""
    files = scan_project(project).files
    measurer = measurer_of(project, retry=project.params.runtime.retry_failed)
    clips = curate_project(project, files, measurer)
    return plan_project(project, clips)


def scan_project(project: Project) -> Scan:
    """The files of every source. The demo's are written first, if it is one."""
    params = project.params
    store = project.store
    sources = project.sources
    if DEMO in sources:
        ensure_demo(sources[DEMO], store.lock_file(DEMO))
    own_folders = [store.folder, project.root / "outputs", project.source_folder(DEMO)]
    return scan_sources(sources, store, params.data, project.workers, own_folders, params.runtime.retry_failed)


def measurer_of(project: Project, retry: bool) -> Measurer:
    """With `retry`, it reads again the files that failed to decode."""
    return Measurer(project.sources, project.store, project.workers, retry).under(project.params.curate)


def curate_project(project: Project, files: pd.DataFrame, measurer: Measurer | None) -> pd.DataFrame:
    """The clips table. Without a measurer, each file is one clip."""
    return curate_files(files, project.params.curate, project.params.data.seed, measurer)


def plan_project(project: Project, clips: pd.DataFrame) -> Plan:
    """The samples that the clips give, in the buckets that the model takes."""
    return plan_samples(clips, project.params.buckets, project.model.spec.grid)
