"""Encode the latents and embeddings that the store lacks."""

from pipeline_lib.extraction.extract import extract
from pipeline_lib.tables import LATENTS, SAMPLES, read_table, write_table
from stages.common import DATA, MODEL_JSON, stage

if __name__ == "__main__":
    with stage("extract") as project:
        latents, identity = extract(project, read_table(DATA / "samples.parquet", SAMPLES))
        write_table(DATA / "latents.parquet", latents, LATENTS)
        identity.write(MODEL_JSON)
