"""Count the samples, tokens and FLOPs that training will see in each bucket."""

from pipeline_lib.config.phases import phases_of
from pipeline_lib.console import say
from pipeline_lib.fileio import write_json
from pipeline_lib.forecast.machine import Machine
from pipeline_lib.sampling.display import statistics_table, write_charts
from pipeline_lib.sampling.statistics import bucket_statistics
from pipeline_lib.tables import LATENTS, open_table, usable_rows
from stages.common import DATA, OUTPUTS, stage

if __name__ == "__main__":
    with stage("buckets") as project:
        params, spec = project.params, project.model.spec
        rows = usable_rows(open_table(DATA / "latents.parquet", LATENTS), "train")
        per_step = params.train.batches_per_step
        statistics = bucket_statistics(rows, spec.tokens, spec.flops, per_step, params.seed, phases_of(params))
        write_json(OUTPUTS / "buckets.json", statistics)
        write_charts(statistics, OUTPUTS / "plots", for_several_gpus=params.train.batches_per_step > 1)
        say(statistics_table(statistics, for_several_gpus=Machine.without_torch().has_several_devices(params)))
