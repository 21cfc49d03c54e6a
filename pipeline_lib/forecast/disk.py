"""What a run would download, and whether the disks have room for that and for the store."""

import shutil
from typing import Any

from pipeline_lib.console import warn
from pipeline_lib.errors import KeyProblem
from pipeline_lib.models.loading.hub import cache_folder
from pipeline_lib.project import CAPTIONER, Project


def disk_figures(project: Project, needs_captioner: bool, store_bytes: float) -> dict[str, Any]:
    """The size of each download, None where the hub does not say; and each disk's need and free space."""
    sizes = {"model.name": project.model.bytes_to_download}
    for key, model in project.side_models.items():
        if key != CAPTIONER or needs_captioner:
            sizes[key] = model.download_bytes
    downloads: dict[str, int | None] = {}
    for key, size in sizes.items():
        try:
            downloads[key] = size()
        except KeyProblem as error:
            warn(f"the size of a download is not known. {error}.")
            downloads[key] = None

    needs = {"the store (runtime.store)": (project.store.folder, store_bytes)}
    if total := sum(filter(None, downloads.values())):
        needs["the hub's cache (HF_HOME)"] = cache_folder(), total
    disks: dict[int, dict[str, Any]] = {}
    for name, (folder, needed) in needs.items():
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        empty = {"holds": [], "needed_bytes": 0, "free_bytes": shutil.disk_usage(existing).free}
        disk = disks.setdefault(existing.stat().st_dev, empty)
        disk["holds"].append(name)
        disk["needed_bytes"] += round(needed)
    return {"download_bytes": downloads, "disks": list(disks.values())}
