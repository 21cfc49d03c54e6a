"""List each window with every bucket that it can reach."""

from pipeline_lib.config.phases import phases_of
from pipeline_lib.fileio import write_json
from pipeline_lib.forecast.summary import announce_forecast
from pipeline_lib.metrics import write_stage_metrics
from pipeline_lib.sampling.display import announce_plan
from pipeline_lib.sampling.plan import plan_samples
from pipeline_lib.tables import CLIPS, SAMPLES, open_table, write_table
from stages.common import DATA, METRICS, OUTPUTS, stage

if __name__ == "__main__":
    with stage("plan") as project:
        clips = open_table(DATA / "captioned.parquet", CLIPS)
        plan = plan_samples(clips, project.params.buckets, project.model.spec.grid, phases_of(project.params))
        summary = plan.summary()
        write_json(OUTPUTS / "plan.json", summary)
        write_stage_metrics(METRICS, "plan", samples=summary["samples"])
        announce_plan(summary)
        write_table(DATA / "samples.parquet", plan.table, SAMPLES)
        del plan
        announce_forecast(project, open_table(DATA / "samples.parquet", SAMPLES))
