"""Measure the held-out loss before and after training, and sample."""

from pipeline_lib.evaluation.evaluate import evaluate
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.tables import LATENTS, read_table
from stages.common import DATA, MODEL_JSON, OUTPUTS, WEIGHTS, stage

if __name__ == "__main__":
    with stage("evaluate") as project:
        latents = read_table(DATA / "latents.parquet", LATENTS)
        evaluate(project, latents, ModelIdentity.read(MODEL_JSON), WEIGHTS, OUTPUTS / "eval")
