"""Scan a project's footage, as the stage does and as the commands that foretell it must."""

from pipeline_lib.config.schema import DEMO
from pipeline_lib.dataset.demo import ensure_demo
from pipeline_lib.dataset.scan import Scan, scan_sources
from pipeline_lib.project import Project


def scan_project(project: Project) -> Scan:
    params, store, sources = project.params, project.store, project.sources
    if DEMO in sources:
        ensure_demo(sources[DEMO], store.lock_file(DEMO))
    own_folders = [store.folder, project.root / "outputs", project.source_folder(DEMO)]
    return scan_sources(sources, store, params.data, project.workers, own_folders, params.runtime.retry_failed)
