"""Show a few source clips beside the VAE's reconstructions of them."""

from pipeline_lib.fileio import read_json
from pipeline_lib.metrics import write_stage_metrics
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.preview import preview
from pipeline_lib.tables import LATENTS, open_table
from stages.common import DATA, METRICS, MODEL_JSON, OUTPUTS, stage

if __name__ == "__main__":
    with stage("preview") as project:
        latents = open_table(DATA / "latents.parquet", LATENTS)
        preview(project, latents, ModelIdentity.read(MODEL_JSON), OUTPUTS / "preview")
        write_stage_metrics(METRICS, "preview", psnr=read_json(OUTPUTS / "preview/preview.json")["psnr"])
