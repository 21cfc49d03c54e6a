"""Measure the validation loss before and after training, generate videos, and score them."""

from pipeline_lib.evaluation.evaluate import evaluate
from pipeline_lib.fileio import read_json
from pipeline_lib.metrics import write_stage_metrics
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.tables import LATENTS, open_table
from stages.common import DATA, METRICS, MODEL_JSON, OUTPUTS, WEIGHTS, stage

if __name__ == "__main__":
    with stage("evaluate") as project:
        latents = open_table(DATA / "latents.parquet", LATENTS)
        evaluate(
            project, latents, ModelIdentity.read(MODEL_JSON), WEIGHTS, OUTPUTS / "eval", progress=OUTPUTS / "progress"
        )
        summary = read_json(OUTPUTS / "eval/summary.json")
        write_stage_metrics(METRICS, "evaluate", loss=summary["val_loss"], set=summary["val_set"])
