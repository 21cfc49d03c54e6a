"""Make clips of the files, and hold some out."""

from pipeline_lib.dataset.curate import curate
from pipeline_lib.tables import CLIPS, FILES, read_table, write_table
from stages.common import DATA, stage

if __name__ == "__main__":
    with stage("curate") as project:
        files = read_table(DATA / "files.parquet", FILES)
        clips = curate(files, project.params.curate.holdout, project.params.data.seed)
        write_table(DATA / "clips.parquet", clips, CLIPS)
