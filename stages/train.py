"""Train, or resume from the run's last checkpoint."""

import pandas as pd

from pipeline_lib.metrics import training_loss, write_stage_metrics
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.stamps import code_hash
from pipeline_lib.tables import LATENTS, open_table
from pipeline_lib.training.run import train
from stages.common import DATA, METRICS, MODEL_JSON, OUTPUTS, SCRIPTS, stage

if __name__ == "__main__":
    with stage("train") as project:
        latents = open_table(DATA / "latents.parquet", LATENTS)
        train(
            project,
            latents,
            ModelIdentity.read(MODEL_JSON),
            OUTPUTS / "train",
            code_hash(SCRIPTS / "train.py"),
            progress=OUTPUTS / "progress",
        )
        write_stage_metrics(METRICS, "train", loss=training_loss(pd.read_csv(OUTPUTS / "train/log.csv")))
