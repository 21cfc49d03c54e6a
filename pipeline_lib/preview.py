"""Source clips beside the VAE's reconstructions of them: the best that a trained model could generate."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.console import pluralize, say
from pipeline_lib.extraction.repair import with_repairs
from pipeline_lib.fileio import safe_name, write_json
from pipeline_lib.media.read import read_window
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.identity import ModelIdentity, check_identity
from pipeline_lib.models.latents import sample_posterior
from pipeline_lib.models.precision import encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import claim_devices
from pipeline_lib.project import Project
from pipeline_lib.store.tensors import read_tensor
from pipeline_lib.window import Window

_PERFECT_DB = 99.0  # JSON has no infinity.


def preview(project: Project, latents: pd.DataFrame, identity: ModelIdentity, folder: Path) -> None:
    rows = _varied(latents[latents["status"] == "ok"], project.params.preview.count)
    reconstruct = partial(_reconstruct, project, rows, identity, folder)
    entries = with_repairs(project, latents, identity, reconstruct) if len(rows) else []
    mean = float(np.mean([entry["psnr"] for entry in entries])) if entries else None
    write_json(folder / "preview.json", {"psnr": mean, "clips": entries})
    if entries:
        say(f"{pluralize(len(entries), 'clip')} beside their reconstructions in {folder}: PSNR {mean:.1f} dB")


def psnr_db(first: np.ndarray, second: np.ndarray) -> float:
    error = np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in zip(first, second, strict=True)])
    return min(_PERFECT_DB, 10 * math.log10(255**2 / error)) if error else _PERFECT_DB


def _varied(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """Different files, from as many different shapes as there are, the longest first."""
    rows = rows.sort_values(["choice", "sample_id"]).drop_duplicates("sha256")
    rows = rows.assign(turn=rows.groupby(["frames", "height", "width"]).cumcount())
    return rows.sort_values(["turn", "frames", "sample_id"], ascending=[True, False, True])[:most]


def _reconstruct(project: Project, rows: pd.DataFrame, identity: ModelIdentity, folder: Path) -> list[dict[str, Any]]:
    check_identity(project.model, project.store, identity)
    entries = []
    with claim_devices(1, most=1) as [device]:
        vae = open_family(project.model).vae(device, encoding_dtype(project.params.extract.precision, device))
        for number, row in enumerate(rows.itertuples()):
            source = read_window(project.source_folder(row.source) / row.path, Window.of(row))
            moments = read_tensor(project.store.latents, row.latent_key)
            decoded = vae.decode(sample_posterior(moments[None]))[0].cpu().numpy()
            name = f"{number:02}-{safe_name(Path(row.path).stem)}.mp4"
            write_mp4(folder / name, np.concatenate([source, decoded], axis=2), project.params.buckets.fps)
            shape = f"{row.height}×{row.width}×{row.frames}"
            clip = {"path": row.path, "unit": row.unit, "start": row.start, "length": row.step * row.frames}
            entries.append(clip | {"shape": shape, "psnr": round(psnr_db(source, decoded), 2), "mp4": name})
    return entries
