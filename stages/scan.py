"""Find, hash and probe the footage."""

from pathlib import Path

from pipeline_lib.dataset.changes import announce_changes
from pipeline_lib.fileio import write_json
from pipeline_lib.footage import scan_project
from pipeline_lib.tables import FILES, write_table
from stages.common import DATA, OUTPUTS, PARAMS, stage

if __name__ == "__main__":
    with stage("scan") as project:
        project.check_sources(PARAMS)
        scan = scan_project(project)
        write_table(DATA / "files.parquet", scan.table, FILES)
        write_json(OUTPUTS / "scan.json", scan.summary())
        announce_changes(Path.cwd(), scan.table)
