"""A project's cached latents and text embeddings as a torch `Dataset`, for other people's training scripts."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.nn import functional
from torch.utils.data import Dataset

from pipeline_lib.conditioning.captions import draw_caption
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws
from pipeline_lib.tables import LATENTS, read_table
from pipeline_lib.training.data import sample_latents

_SPLITS = {"train": "train", "validation": "holdout", "holdout": "holdout"}
_FIX = "Run `dvc repro extract` there."


class LatentDataset(Dataset[dict[str, Any]]):
    """One item for each sample of the project's `train` or `validation` split, in its largest bucket.

    An item has `latents` (sampled and normalised, [C, T, H, W]), `caption`, `text` (each of the text encoder's
    tensors by name, padded with zeros), `text_lengths` (by the same names), `path` and `index`. Items of one bucket
    go through torch's default `collate_fn`; `buckets` and `batch_sizes` are for a `BucketBatchSampler`.

    The posterior's sample and the choice among a clip's captions follow from the seed, the epoch and the sample alone.
    """

    def __init__(self, project_folder: str | os.PathLike[str], split: str = "train", seed: int | None = None) -> None:
        """`seed` defaults to that of the project's params."""
        if split not in _SPLITS:
            raise ValueError(f'split is {split!r}, and must be "train" or "validation"')
        if seed is not None and seed < 0:
            raise ValueError(f"seed is {seed}, and must be 0 or more")
        root = Path(project_folder).expanduser().absolute()
        project = Project.load(root / "params.yaml", root)
        table, model_file = root / "data/latents.parquet", root / "data/model.json"
        if not (table.is_file() and model_file.is_file()):
            raise ReelmillError(f"{root} has no cached latents yet. {_FIX}")
        identity = ModelIdentity.read(model_file)
        if identity.family != project.model.spec.family:
            raise ReelmillError(f"the latents of {root} are not those of its model.name. {_FIX}")
        keys = CacheKeys(project.params, project.model.spec, identity)
        self._cache = CacheReader(project.store, keys)
        self._seed = project.params.seed if seed is None else seed
        # Shared memory, so that a `DataLoader`'s persistent workers see `set_epoch`.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

        rows = read_table(table, LATENTS)
        rows = rows[(rows["status"] == "ok") & (rows["split"] == _SPLITS[split])]
        rows = rows.sort_values(["sample_id", "choice"]).drop_duplicates("sample_id")
        if len(rows) and not _is_up_to_date(rows[:1], self._cache):
            raise ReelmillError(f"the latents of {root} are not those of its params.yaml and its store. {_FIX}")
        self._rows = rows[["sample_id", "latent_key", "captions", "text_keys", "path"]]

        self.buckets: list[tuple[int, int, int]] = list(
            zip(rows["frames"].tolist(), rows["height"].tolist(), rows["width"].tolist(), strict=True)
        )
        """Each item's frames, height and width, in pixels."""
        self.batch_sizes: dict[tuple[int, int, int], int] = dict(
            zip(self.buckets, rows["batch_size"].tolist(), strict=True)
        )
        """Each bucket's, from `buckets.table`."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose random numbers the items get. It is 0 at first."""
        if epoch < 0:
            raise ValueError(f"epoch is {epoch}, and must be 0 or more")
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        row = self._rows.iloc[index]
        spec = self._cache.spec
        draws = Draws(self._seed, int(self._epoch), int(row["sample_id"]))
        latents = sample_latents(self._cache.moments(row["latent_key"])[None], [draws], spec)[0]
        caption = draw_caption(draws, len(row["captions"]), dropout=0) or 0
        embeddings = self._cache.text(row["text_keys"][caption])
        text = {
            name: functional.pad(embeddings[name].float(), (0, 0, 0, length - len(embeddings[name])))
            for name, (length, _) in spec.text_shapes().items()
        }
        return {
            "latents": latents,
            "caption": row["captions"][caption],
            "text": text,
            "text_lengths": {name: len(embeddings[name]) for name in text},
            "path": row["path"],
            "index": index,
        }


def _is_up_to_date(first_row: pd.DataFrame, cache: CacheReader) -> bool:
    """Under another text length or VAE than those that they were cached with, items would be wrong without an error."""
    [row] = first_row.itertuples()
    is_cached, _ = cache.store.latents.lookup([row.latent_key])
    has_keys = cache.keys.of_latents(first_row) == [row.latent_key]
    return bool(is_cached.all()) and has_keys and cache.keys.of_caption(row.captions[0]) == row.text_keys[0]
