"""Export a model that diffusers loads, and check that it does."""

from pipeline_lib.export import export
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.tables import LATENTS, open_table
from stages.common import DATA, MODEL_JSON, OUTPUTS, WEIGHTS, stage

if __name__ == "__main__":
    with stage("export") as project:
        latents = open_table(DATA / "latents.parquet", LATENTS)
        export(project, ModelIdentity.read(MODEL_JSON), WEIGHTS, OUTPUTS / "model", latents)
