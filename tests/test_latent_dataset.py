"""A project's cache as a torch `Dataset`."""

import pytest
import torch
from diffusers import WanPipeline
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pipeline_lib.errors import ReelmillError
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.sampling import BucketBatchSampler
from pipeline_lib.tables import LATENTS, write_table
from pipeline_lib.training import LatentDataset
from tests.support.stock import Stock


@pytest.fixture(scope="module")
def own(bench, tmp_path_factory):
    own = bench.copy(tmp_path_factory.mktemp("dataset") / "project")
    write_table(own.root / "data/latents.parquet", own.latents, LATENTS)
    own.identity.write(own.root / "data/model.json")
    return own


@torch.no_grad()
def test_an_item_is_the_stock_vaes_sample_normalised_with_the_stock_embedding(own):
    project = own.project({})
    stock, dataset = Stock(project, False, WanPipeline.from_pretrained(own.model)), LatentDataset(own.root)
    rows = own.latents[own.latents.split == "train"].sort_values(["sample_id", "choice"]).drop_duplicates("sample_id")
    assert len(dataset) == len(rows) > 5
    config = stock.pipeline.vae.config
    mean, std = (torch.tensor(each).view(-1, 1, 1, 1) for each in (config.latents_mean, config.latents_std))
    for item, row in zip(dataset, rows.itertuples(), strict=True):
        posterior = stock.posterior(own.frames(row))
        noise = torch.from_numpy(Draws(0, 0, row.sample_id).normal(Purpose.POSTERIOR, posterior.mean.shape[1:]))
        assert_close(item["latents"], (posterior.mean[0] + posterior.std[0] * noise - mean) / std, atol=2e-4, rtol=0)
        text = stock.pipeline.encode_prompt(item["caption"], max_sequence_length=512)[0][0]
        assert_close(item["text"]["prompt_embeds"], text, atol=1e-5, rtol=0)
        assert item["text_lengths"]["prompt_embeds"] == text.any(1).sum()
        assert (item["path"], item["caption"]) == (row.path, row.captions[0])


def test_it_feeds_a_dataloader_whose_workers_follow_the_epoch(own):
    own.project({})
    dataset, held_out = LatentDataset(own.root), LatentDataset(str(own.root), split="validation")
    assert len(held_out) and not {item["path"] for item in held_out} & {item["path"] for item in dataset}
    sampler = BucketBatchSampler(dataset.buckets, dataset.batch_sizes)
    loader, seen = DataLoader(dataset, batch_sampler=sampler, num_workers=1, persistent_workers=True), []
    for epoch in (0, 1):
        dataset.set_epoch(epoch)
        seen.append(
            {int(at): each for batch in loader for at, each in zip(batch["index"], batch["latents"], strict=True)}
        )
        assert_close(seen[-1], {index: dataset[index]["latents"] for index in range(len(dataset))}, atol=0, rtol=0)
    assert not torch.equal(seen[0][0], seen[1][0])


def test_a_cache_that_is_absent_or_of_other_params_is_refused(own, bench):
    with pytest.raises(ValueError, match="split is 'test'"):
        LatentDataset(own.root, "test")
    bench.project({})
    with pytest.raises(ReelmillError, match="no cached latents yet"):
        LatentDataset(bench.root)
    for settings in ({"model.text_length": 12}, {"model.name": "scratch"}, {"runtime.store": "elsewhere"}):
        own.project(settings)
        with pytest.raises(ReelmillError, match=r"are not those of its .* `dvc repro extract`"):
            LatentDataset(own.root)
