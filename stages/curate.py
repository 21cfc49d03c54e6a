"""Cut the files into clips, crop, score and filter them, and split off a validation set."""

from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.metrics import write_stage_metrics
from pipeline_lib.tables import CLIPS, FILES, read_table, write_table
from stages.common import DATA, METRICS, stage

if __name__ == "__main__":
    with stage("curate") as project:
        params, files = project.params, read_table(DATA / "files.parquet", FILES)
        measurer = Measurer(project.sources, project.store, project.workers, params.runtime.retry_failed)
        clips = curate_files(files, params.curate, params.data.seed, measurer)
        write_table(DATA / "clips.parquet", clips, CLIPS)
        kept = int(clips["kept"].sum())
        rejected = int((files["status"] != "ok").sum())
        write_stage_metrics(METRICS, "curate", clips=kept, dropped=rejected + len(clips) - kept)
