"""Cut the files into clips, crop, score and filter them, split off a validation set, and apply edits.csv."""

from pipeline_lib.footage import curate_project, measurer_of
from pipeline_lib.metrics import write_stage_metrics
from pipeline_lib.tables import CLIPS, FILES, open_table, write_table
from stages.common import DATA, METRICS, stage

if __name__ == "__main__":
    with stage("curate") as project:
        files = open_table(DATA / "files.parquet", FILES)
        clips = curate_project(project, files, measurer_of(project, project.params.runtime.retry_failed))
        write_table(DATA / "clips.parquet", clips, CLIPS)
        kept = int(clips["kept"].sum())
        rejected = int((~files.has("status", "ok")).sum())
        write_stage_metrics(METRICS, "curate", clips=kept, dropped=rejected + len(clips) - kept)
