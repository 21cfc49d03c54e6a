"""A tiny Wan pipeline through the whole graph."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline_lib.media import probe
from pipeline_lib.media.read import read_all
from pipeline_lib.preview import psnr_db
from pipeline_lib.store.pack import read_index
from tests.support.browser import opened
from tests.support.footage import add_clip, add_mixed_footage, damage_middle, noise_frames, write_video
from tests.support.projects import SMALL, Workspace, wait_for

HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(2)> & ../../x'


def sample(pipeline):
    size = {"num_frames": 5, "height": 32, "width": 32}
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=2, generator=generator, output_type="latent", **size).frames


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_wan):
    settings = {"model.name": tiny_wan, "train.method": "lora", "train.lora.rank": 4, "train.lora.alpha": 6}
    settings |= {"runtime.activation_checkpointing": True, "runtime.max_batch": 1}
    settings |= {"runtime.processes": 2, "evaluate.prompts": [HOSTILE, "a cat"], "evaluate.samples_per_prompt": 3}
    settings |= {"evaluate.base_samples": 2, "runtime.sample_every": 2, "runtime.evaluate_every": 2}
    settings |= {
        "curate.enabled": True,
        "curate.split_scenes": False,
        "runtime.tensorboard": True,
        "runtime.wandb": True,
    }
    workspace = Workspace(tmp_path_factory.mktemp("wan") / "a project", SMALL | settings)
    add_mixed_footage(workspace.raw)
    add_clip(workspace.raw, "<b>tiny.mp4", 20, size=(16, 16))
    damage_middle(add_clip(workspace.raw, "damaged.mp4", 21, frames=7))
    (workspace.raw / "empty.mp4").touch()
    write_video(workspace.raw / "night.mp4", noise_frames(0, 5, 32, 32) // 16)
    for caption in workspace.raw.rglob("*.txt"):
        caption.write_text(f"{caption.read_text()} {HOSTILE}")
    (workspace.raw / "night.txt").write_text("nothing to see")
    workspace.output = workspace.dvc("repro")
    return workspace


def encoder_paths(workspace):
    return {read_index(pack)[1]["path"] for pack in workspace.root.glob("data/store/latents/*.pack")}


def test_it_ran_quietly_on_two_processes_with_the_tuned_encoder(trained):
    assert "plugin zero2 (auto: several" in trained.output
    assert "Warning" not in trained.output
    assert "kernels-community" not in trained.output  # which bitsandbytes would fetch from the hub
    assert encoder_paths(trained) == {"tuned"}


@pytest.mark.exhaustive
def test_with_real_kernels_it_trains_the_same(trained, tmp_path):
    workspace = trained.copy(tmp_path / "project")
    shutil.rmtree(workspace.root / "data/store")
    workspace.set({"runtime.tuned": True, "runtime.wandb": False})
    output = workspace.dvc("repro", "--force", "train")
    assert re.search(r"compiled blocks, gradient checkpointing .*, plugin zero2", output)
    assert "uncompiled" not in output
    assert "Warning" not in output
    assert encoder_paths(workspace) == {"tuned, compiled"}
    found, expected = (pd.read_csv(each.root / "outputs/train/log.csv")["loss"] for each in (workspace, trained))
    assert found.tolist() == pytest.approx(expected.tolist(), rel=1e-4)


def test_every_file_is_used_or_listed_and_users_text_stays_text(trained):
    metrics, page = trained.json("outputs/metrics.json"), (trained.root / "outputs/report.html").read_text()
    assert len(metrics) <= 8
    assert (metrics["clips"], metrics["dropped"], metrics["steps"]) == (11, 5, 6)
    assert all(
        text in page for text in ("&lt;b&gt;tiny.mp4", "buckets.table", "damaged.mp4", "empty.mp4", "&lt;script")
    )
    assert not any(text in page for text in ("<script", "<b>", "http://", "https://"))


def test_the_report_works_in_a_browser_with_no_other_file(trained, tmp_path):
    with opened(Path(shutil.copy(trained.root / "outputs/report.html", tmp_path))) as (page, surprises):
        assert page.locator("h1 ~ .verdict strong").inner_text().startswith("Validation loss fell")
        assert "It was best at" in page.locator(".verdict").inner_text()
        sections = ["samples", "course", "loss", "footage", "buckets", "reconstructions", "hardest", "speed"]
        assert [each.get_attribute("id") for each in page.locator("h2").all()] == sections
        assert page.locator(".pair").count() == 2
        assert page.locator("figcaption", has_text="step 4").count() == 2
        assert page.locator("figure:has(img)", has_text="night.mp4").count() == 1
        assert page.locator("figure:has(img)", has_text=HOSTILE).count() >= 5
        assert page.locator("script, [onerror]").count() == 0
        assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
        for video in page.locator("video").all():
            video.scroll_into_view_if_needed()
            wait_for(lambda video=video: video.evaluate("each => each.played.length > 0"), seconds=20)
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert surprises == []


def test_tensorboard_has_the_losses_and_the_samples(trained):
    [folder] = trained.root.glob("data/store/runs/*/tensorboard")
    events = EventAccumulator(str(folder), {"images": 0}).Reload()
    for tag, table in {"train/loss": "train/log.csv", "held_out/loss": "progress/held_out.csv"}.items():
        expected, found = pd.read_csv(trained.root / "outputs" / table), events.Scalars(tag)
        assert [each.step for each in found] == expected["step"].tolist() != []
        assert [each.value for each in found] == pytest.approx(expected["loss"].tolist(), rel=1e-4)
    assert len(events.Scalars("speed/mfu")) == 6
    shown = [each for tag in events.Tags()["images"] for each in events.Images(tag)]
    assert sorted(each.step for each in shown) == [2, 2, 4, 4, 6, 6]
    assert {each.encoded_image_string[:3] for each in shown} == {b"GIF"}


def test_weights_and_biases_has_them_offline(trained):
    [folder] = trained.root.glob("data/store/runs/*/wandb/offline-run-*")
    record = next(folder.glob("*.wandb")).read_bytes()
    for loss in pd.read_csv(trained.root / "outputs/train/log.csv")["loss"]:
        assert f"{loss:.8g}".encode() in record
    assert b"held_out/loss" in record
    assert len(list(folder.rglob("*.mp4"))) == 6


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


@pytest.mark.exhaustive
def test_full_training_with_nothing_held_out_exports_a_transformer(trained, tiny_wan, tmp_path):
    workspace = trained.copy(tmp_path / "project")
    workspace.set({"train.method": "full", "curate.holdout": 0, "evaluate.prompts": "auto"})
    workspace.set({"runtime.processes": 1, "runtime.wandb": False, "runtime.sample_every": None})
    workspace.dvc("repro")
    metrics = workspace.json("outputs/metrics.json")
    assert (metrics["base_loss"], metrics["val_loss"]) == (None, None)
    assert not json.loads(workspace.dvc("plots", "show", "--json", "-o", "dvc_plots")).get("errors")
    transformer = WanTransformer3DModel.from_pretrained(workspace.root / "outputs/model/transformer")
    base, tuned = WanPipeline.from_pretrained(tiny_wan), WanPipeline.from_pretrained(tiny_wan, transformer=transformer)
    assert (sample(tuned) - sample(base)).abs().max() > 1e-3
