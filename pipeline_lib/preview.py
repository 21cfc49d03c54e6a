"""Source clips beside the VAE's reconstructions of them: the best that a trained model could generate.

A clip's sound is reconstructed too, and its extra inputs are shown beside it.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.conditioning.control import FILE, NONE
from pipeline_lib.conditioning.masks import IDENTITY
from pipeline_lib.console import pluralize, say
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.decode import read_input
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.extraction.repair import with_repairs
from pipeline_lib.fileio import safe_name, write_json
from pipeline_lib.media.audio import read_window_audio
from pipeline_lib.media.read import read_window
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.identity import ModelIdentity, check_identity
from pipeline_lib.models.latents import sample_posterior
from pipeline_lib.models.precision import encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import claim_devices
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws
from pipeline_lib.tables import HAS_AUDIO, LazyTable, Rows, lazy
from pipeline_lib.window import Window

_PERFECT_DB = 99.0  # JSON has no infinity.


def preview(project: Project, latents: Rows, identity: ModelIdentity, folder: Path) -> None:
    latents = lazy(latents)
    rows = _varied(latents.filter(latents.has("status", "ok")), project.params.preview.count)
    reconstruct = partial(_reconstruct, project, rows, identity, folder)
    entries = with_repairs(project, latents, identity, reconstruct) if len(rows) else []
    mean = float(np.mean([entry["psnr"] for entry in entries])) if entries else None
    write_json(folder / "preview.json", {"psnr": mean, "clips": entries})
    if entries:
        say(f"{pluralize(len(entries), 'clip')} beside their reconstructions in {folder}: PSNR {mean:.1f} dB")


def psnr_db(first: np.ndarray, second: np.ndarray) -> float:
    error = np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in zip(first, second, strict=True)])
    return min(_PERFECT_DB, 10 * math.log10(255**2 / error)) if error else _PERFECT_DB


def _varied(table: LazyTable, most: int) -> pd.DataFrame:
    """Different files, from as many different shapes as there are, the longest first. Those with sound go first."""
    order = np.lexsort((table["sample_id"], table["choice"], ~table.has("audio", HAS_AUDIO)))
    order = order[~pd.Index(table.hashes("sha256")[order]).duplicated()]
    turns = pd.Series(order).groupby(table.hashes("frames", "height", "width")[order]).cumcount().to_numpy()
    order = order[turns < most]
    rows = table.take(order).read().assign(turn=turns[turns < most])
    return rows.sort_values(["turn", "frames", "sample_id"], ascending=[True, False, True])[:most]


def _reconstruct(project: Project, rows: pd.DataFrame, identity: ModelIdentity, folder: Path) -> list[dict[str, Any]]:
    check_identity(project.model, project.store, identity)
    spec = project.model.spec
    fps = project.params.buckets.fps
    cache = CacheReader(project.store, CacheKeys(project.params, spec, identity))
    entries = []
    with claim_devices(1, most=1) as [device]:
        family = open_family(project.model)
        vae = family.vae(device, encoding_dtype(project.params.extract.precision, device))
        audio_vae = family.audio_vae(device) if spec.audio else None
        for number, row in enumerate(rows.itertuples()):
            path = project.source_folder(row.source) / row.path
            source = read_window(path, Window.of(row))
            decoded = vae.decode(sample_posterior(cache.moments(row.latent_key)[None]))[0].cpu().numpy()
            name = f"{number:02}-{safe_name(Path(row.path).stem)}"
            entry = {"path": row.path, "unit": row.unit, "start": row.start, "length": row.step * row.frames}
            entry |= {"shape": f"{row.height}×{row.width}×{row.frames}", "psnr": round(psnr_db(source, decoded), 2)}

            audio = None
            if audio_vae and (moments := cache.audio_moments(EncodedWindow.of(row))) is not None:
                audio = audio_vae.decode(sample_posterior(moments[None])[0])
                heard = read_window_audio(path, Window.of(row), fps, audio.rate, round(row.frames / fps * audio.rate))
                entry["source_mp4"] = f"{name}-source.mp4"
                write_mp4(folder / entry["source_mp4"], source, fps, audio=None if isinstance(heard, str) else heard)
            write_mp4(folder / f"{name}.mp4", np.concatenate([source, decoded], axis=2), fps, audio=audio)
            if inputs := _inputs_of(project, cache, row, source):
                entry |= {"inputs": list(inputs), "inputs_mp4": f"{name}-inputs.mp4"}
                write_mp4(folder / entry["inputs_mp4"], np.concatenate([source, *inputs.values()], axis=2), fps)
            entries.append(entry | {"mp4": f"{name}.mp4"})
    return entries


def _inputs_of(project: Project, cache: CacheReader, row: Any, frames: np.ndarray) -> dict[str, np.ndarray]:
    """A window's extra inputs and derived controls as it is trained with them, by what to call each."""
    folder = project.source_folder(row.source)
    window = EncodedWindow.of(row)
    shown = {}
    for extra in window.inputs.every:
        pixels = read_input(extra, folder / extra.path, folder / row.path, Window.of(row))
        shown[f"{extra.role.noun} {extra.path}"] = np.broadcast_to(pixels, frames.shape)
    for kind in cache.keys.inputs.kinds:
        if kind not in (NONE, FILE):
            control = cache.keys.inputs.control(window, kind, IDENTITY, Draws(0, 0, 0))
            shown[kind] = control.pixels(frames)[0].astype(np.uint8)
    return shown
