"""Find, hash and probe the footage."""

from pathlib import Path

from pipeline_lib.config.schema import DEMO
from pipeline_lib.dataset.changes import announce_changes
from pipeline_lib.dataset.demo import ensure_demo
from pipeline_lib.dataset.scan import scan_sources
from pipeline_lib.fileio import write_json
from pipeline_lib.tables import FILES, write_table
from stages.common import DATA, OUTPUTS, PARAMS, stage

if __name__ == "__main__":
    with stage("scan") as project:
        project.check_sources(PARAMS)
        store, sources = project.store, project.sources
        if DEMO in sources:
            ensure_demo(sources[DEMO], store.lock_file(DEMO))
        own_folders = [store.folder, project.root / OUTPUTS, project.source_folder(DEMO)]
        data, retry = project.params.data, project.params.runtime.retry_failed
        scan = scan_sources(sources, store, data, project.workers, own_folders, retry)
        write_table(DATA / "files.parquet", scan.files, FILES)
        write_json(OUTPUTS / "scan.json", scan.summary())
        announce_changes(Path.cwd(), scan.files)
