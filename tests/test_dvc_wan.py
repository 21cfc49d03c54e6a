"""A tiny Wan pipeline through the whole graph."""

import json

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel

from pipeline_lib.media import probe
from pipeline_lib.media.read import read_all
from pipeline_lib.preview import psnr_db
from pipeline_lib.store.pack import read_index
from tests.support.footage import add_clip, add_mixed_footage, damage_middle
from tests.support.projects import SMALL, Workspace

HOSTILE = "<script>alert(1)</script> & ../../x"


def sample(pipeline):
    size = {"num_frames": 5, "height": 32, "width": 32}
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=2, generator=generator, output_type="latent", **size).frames


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_wan):
    settings = {"model.name": tiny_wan, "train.method": "lora", "train.lora.rank": 4, "train.lora.alpha": 6}
    settings |= {"runtime.tuned": True, "runtime.activation_checkpointing": True, "runtime.max_batch": 1}
    settings |= {"runtime.processes": 2, "evaluate.prompts": [HOSTILE, "a cat"], "evaluate.samples_per_prompt": 3}
    workspace = Workspace(tmp_path_factory.mktemp("wan") / "a project", SMALL | settings)
    add_mixed_footage(workspace.raw)
    add_clip(workspace.raw, "<b>tiny.mp4", 20, size=(16, 16))
    damage_middle(add_clip(workspace.raw, "damaged.mp4", 21, frames=7))
    (workspace.raw / "empty.mp4").touch()
    workspace.output = workspace.dvc("repro")
    return workspace


def test_it_ran_on_the_tuned_path_on_two_processes(trained):
    assert "compiled blocks, activation checkpointing, plugin zero2 (auto: several processes)" in trained.output
    assert "uncompiled" not in trained.output
    assert "Warning" not in trained.output
    assert "kernels-community" not in trained.output  # which bitsandbytes would fetch from the hub
    assert {read_index(pack)[1]["path"] for pack in trained.root.glob("data/store/latents/*.pack")} == {
        "tuned, compiled"
    }


def test_every_file_is_used_or_listed_and_users_text_stays_text(trained):
    metrics, page = trained.json("outputs/metrics.json"), (trained.root / "outputs/report.html").read_text()
    assert len(metrics) <= 8
    assert (metrics["clips"], metrics["dropped"], metrics["steps"]) == (11, 3, 6)
    assert all(
        text in page for text in ("&lt;b&gt;tiny.mp4", "buckets.table", "damaged.mp4", "empty.mp4", "&lt;script")
    )
    assert not any(text in page for text in ("<script", "<b>", "http://", "https://"))


def test_each_prompt_has_its_samples_as_mp4_and_gif(trained):
    folder, samples = trained.root / "outputs/eval", trained.json("outputs/eval/summary.json")["samples"]
    assert [entry["prompt"] for entry in samples] == [HOSTILE] * 3 + ["a cat"] * 3
    assert {probe(folder / entry[kind]).frames for entry in samples for kind in ("mp4", "gif")} == {5}
    assert len({path.read_bytes() for path in folder.glob("samples/*")}) == 12


def test_a_preview_shows_the_two_halves_whose_psnr_it_gives(trained):
    clips = trained.json("outputs/preview/preview.json")["clips"]
    assert len({clip["shape"] for clip in clips}) == 2
    for clip in clips:
        frames = read_all(trained.root / "outputs/preview" / clip["mp4"])
        half = frames.shape[2] // 2
        assert psnr_db(frames[:, :, :half], frames[:, :, half:]) == pytest.approx(clip["psnr"], abs=2)


def test_the_stock_pipeline_loads_the_lora(trained, tiny_wan):
    pipeline = WanPipeline.from_pretrained(tiny_wan)
    base = sample(pipeline)
    pipeline.load_lora_weights(trained.root / "outputs/model", weight_name="pytorch_lora_weights.safetensors")
    assert (sample(pipeline) - base).abs().max() > 1e-4


def test_full_training_with_nothing_held_out_exports_a_transformer(trained, tiny_wan, tmp_path):
    workspace = trained.copy(tmp_path / "project")
    workspace.set({"train.method": "full", "curate.holdout": 0, "evaluate.prompts": "auto"})
    workspace.set({"runtime.processes": 1, "runtime.tuned": "auto"})
    workspace.dvc("repro")
    metrics = workspace.json("outputs/metrics.json")
    assert (metrics["base_loss"], metrics["val_loss"]) == (None, None)
    assert not json.loads(workspace.dvc("plots", "show", "--json", "-o", "dvc_plots")).get("errors")
    transformer = WanTransformer3DModel.from_pretrained(workspace.root / "outputs/model/transformer")
    base, tuned = WanPipeline.from_pretrained(tiny_wan), WanPipeline.from_pretrained(tiny_wan, transformer=transformer)
    assert (sample(tuned) - sample(base)).abs().max() > 1e-3
