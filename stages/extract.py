"""Cache the VAE latents and text embeddings that the store lacks."""

from pipeline_lib.extraction.tables import extract_tables
from stages.common import DATA, MODEL_JSON, STAMPS, stage

if __name__ == "__main__":
    with stage("extract") as project:
        extract_tables(project, DATA / "samples.parquet", STAMPS / "extract.json", DATA / "latents.parquet", MODEL_JSON)
