"""Encode again what turns out to be damaged or gone when a later stage reads it."""

from collections.abc import Callable
from typing import TypeVar

import pandas as pd

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import encode_missing
from pipeline_lib.extraction.jobs import caption_keys
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.store.pack_store import CacheMiss

Result = TypeVar("Result")

_MOST_REPAIRS = 10


def with_repairs(
    project: Project, latents: pd.DataFrame, identity: ModelIdentity, work: Callable[[], Result]
) -> Result:
    """`work` is started again after each repair, so it must be able to go on from where it was."""
    for _ in range(_MOST_REPAIRS):
        try:
            return work()
        except CacheMiss as error:
            say(f"{error.what}; encoding it again.")
        rows = latents[latents["status"] == "ok"].drop_duplicates("latent_key")
        texts = caption_keys({"", *latents["captions"].explode()}, project, identity)
        encode_missing(project, identity, rows, texts)
        present, _ = project.store.latents.lookup(rows["latent_key"].tolist())
        if not present.all():
            raise ReelmillError(f"{rows['path'][~present].iloc[0]} can no longer be decoded. Run `dvc repro` again.")
    raise ReelmillError(
        f"items in {project.store.folder} were lost {_MOST_REPAIRS} times in one stage. Check its disk, and run again."
    )
