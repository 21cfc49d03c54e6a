"""Encode what a later stage finds missing: items that turn out to be damaged or gone, and the prompts of its videos."""

from collections.abc import Callable, Collection
from typing import TypeVar

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.encode import encode_all
from pipeline_lib.extraction.extract import encode_missing
from pipeline_lib.extraction.jobs import ExtractionWork, missing_texts
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.tables import LazyTable
from pipeline_lib.utils.ray_cluster import despite_lost_nodes

Result = TypeVar("Result")

_MOST_REPAIRS = 10


def with_repairs(project: Project, latents: LazyTable, identity: ModelIdentity, work: Callable[[], Result]) -> Result:
    """`work` is started again after each repair or lost node, so it must be able to go on from where it was."""
    for _ in range(_MOST_REPAIRS):
        try:
            return despite_lost_nodes(work)
        except CacheMiss as error:
            say(f"{error.what}; encoding it again.")
        encode_missing(project, identity, latents)
        rows = latents.filter(latents.has("status", "ok"))
        present = rows.compute(lambda batch: project.store.latents.lookup(batch["latent_key"])[0], ["latent_key"])
        if not present.all():
            path = rows.filter(~present).head(1)["path"].iloc[0]
            raise ReelmillError(f"{path} can no longer be decoded. Run `dvc repro` again.")
    raise ReelmillError(
        f"items in {project.store.folder} were lost {_MOST_REPAIRS} times in one stage. Check its disk, and run again."
    )


def cache_prompts(project: Project, identity: ModelIdentity, prompts: Collection[str]) -> None:
    """Embed the prompts of validation videos that the store lacks, and keep all of them from being pruned."""
    store = project.store
    keys = CacheKeys(project.params, project.model.spec, identity).of_captions(prompts)
    store.references.add(project.root, keys.values())
    store.text.refresh()
    if missing := missing_texts(keys, store):
        encode_all(project.params, project.model, store, identity, ExtractionWork(texts=missing))
        store.text.refresh()
