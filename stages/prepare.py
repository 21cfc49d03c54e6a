"""Check params.yaml, and stamp each stage with its params and code."""

from pipeline_lib.console import warn
from pipeline_lib.stamps import write_stamps
from stages.common import DATA, PARAMS, SCRIPTS, STAMPS, stage

if __name__ == "__main__":
    with stage("prepare") as project:
        project.check_sources(PARAMS, scanned=DATA / "files.parquet")
        for warning in project.warnings():
            warn(warning)
        write_stamps(project, STAMPS, SCRIPTS)
