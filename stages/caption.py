"""Caption the clips that need it, with caption.model."""

from pipeline_lib.captioning.caption import caption_clips
from pipeline_lib.tables import CLIPS, open_table, write_table
from stages.common import DATA, stage

if __name__ == "__main__":
    with stage("caption") as project:
        clips = caption_clips(project, open_table(DATA / "clips.parquet", CLIPS))
        write_table(DATA / "captioned.parquet", clips, CLIPS)
