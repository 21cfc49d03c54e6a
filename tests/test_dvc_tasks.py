"""Sound, control and two experts through the whole graph."""

import pytest
import torch
from diffusers import AutoencoderKLWan

from pipeline_lib.media.audio import read_whole_audio
from pipeline_lib.media.read import read_all
from tests.support.browser import opened
from tests.support.footage import Track, add_clip, add_extra_inputs, noise_frames, write_video
from tests.support.projects import SMALL, STAGES, Workspace
from tests.support.training import LORA
from tests.support.variants import vace

SHARED = SMALL | LORA | {"buckets.table": [{"resolution": 64, "frames": 9, "batch_size": 2}], "curate.holdout": 0.3}
SHARED |= {"runtime.sample_every": 3, "runtime.evaluate_every": 3, "evaluate.base_samples": 1}
SHARED |= {"train.masks.image_head": 0.3, "train.loss_mask.enabled": True, "train.control.file": 0.5}


def workspace_of(root, settings):
    workspace = Workspace(root, SHARED | settings)
    for seed in range(8):
        add_clip(workspace.raw, f"{seed}.mp4", seed, frames=9, size=(64, 64), sound=seed > 0)
    write_video(workspace.raw / "1.mp4", noise_frames(1, 9, 64, 64), track=Track([(0, torch.zeros(54000).numpy())]))
    add_extra_inputs(workspace.raw, SHARED | settings)
    add_clip(workspace.raw, "lonely.mp4", 9, frames=9, size=(64, 64))
    return workspace


def test_ltx_2_with_sound_an_image_and_a_control(tmp_path, zoo):
    workspace = workspace_of(tmp_path / "project", zoo.settings("ltx-2.3"))
    said = workspace.dvc("repro")
    assert "LTX-2 Community License Agreement" in said
    assert "Windows with sound: 6. Without, which train no sound weights: 2 (" in said
    assert "lonely.mp4: it has no control video or mask" in said
    assert "Warning" not in said.replace("Warning: the weights", "")
    assert workspace.json("outputs/metrics.json")["val_audio"] > 0

    outputs = workspace.root / "outputs"
    for pattern in ("preview/*[0-9].mp4", "preview/*-source.mp4", "eval/samples/*.mp4", "progress/**/*.mp4"):
        assert {read_whole_audio(each, 8000).samples.std() > 1e-4 for each in outputs.glob(pattern)} == {True}, pattern
    with opened((outputs / "report.html").as_uri()) as (page, surprises):
        text = page.inner_text("body")
        assert page.locator("video[controls]").count() > 4
    assert all(each in text for each in ("They have sound", "control video control/", "no sound weights (silent)"))
    assert surprises == []

    forecast = workspace.run("reelmill", "forecast")
    assert "64×64×9" in forecast
    assert "Stage 'train' didn't change" in workspace.dvc("repro")


def test_vace_with_files_holes_and_reference_images(tmp_path, zoo):
    settings = zoo.settings("vace") | {"train.control.holes": 0.3, "train.control.references": 1}
    workspace = workspace_of(tmp_path / "project", settings)
    said = workspace.run_stages(*STAGES)
    assert "8 with a control video, 4 with a mask, 4 with a reference image, 4 with a loss mask" in said
    assert "With each clip's own control (file)" in said
    page = (workspace.root / "outputs/report.html").read_text()
    assert all(
        each in page for each in ("the control is holes", "with another clip's", "Controls, masks and reference")
    )
    assert "64×64×9" in workspace.run("reelmill", "forecast")


def test_both_experts_of_wan_2_2(tmp_path, zoo):
    settings = {"model.name": zoo.folder("wan2.2-high"), "model.expert": "both", "train.control.file": 0}
    workspace = workspace_of(tmp_path / "project", settings)
    workspace.run_stages(*STAGES)
    metrics = workspace.json("outputs/metrics.json")
    assert metrics["val_loss"] == pytest.approx((metrics["val_high_noise"] + metrics["val_low_noise"]) / 2, rel=1e-3)
    assert len(list(workspace.root.glob("outputs/model/*_noise/comfyui/lora.safetensors"))) == 2
    assert "Switching between the two experts" not in workspace.run("reelmill", "forecast")  # A CPU holds both.


def informative_vae(clips):
    """With random weights, but a narrow posterior and its latents' true statistics, as a trained one has."""
    torch.manual_seed(0)
    vae = AutoencoderKLWan(base_dim=8, dim_mult=[1, 2, 2, 2], num_res_blocks=1).requires_grad_(False)
    vae.quant_conv.bias[16:] = -30
    videos = torch.stack([torch.from_numpy(read_all(each)[:9, :64, :64]) for each in clips])
    latents = vae.encode(videos.permute(0, 4, 1, 2, 3) / 127.5 - 1).latent_dist.mean.transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=latents.mean(1).tolist(), latents_std=latents.std(1).tolist())
    return vae


@pytest.mark.exhaustive
def test_a_small_vace_model_learns_to_follow_its_own_clips_edges(tmp_path):
    """What it prints is the figure in docs/control.md."""
    model = vace(tmp_path, num_attention_heads=4, attention_head_dim=24, ffn_dim=192, num_layers=2, vace_layers=[0])
    settings = {"model.name": model, "model.text_length": 32, "train.control.edges": 1, "train.steps": 400}
    settings |= {"train.schedule.name": "linear"}
    settings |= {"train.optimizer.name": "muon", "train.optimizer.lr": 0.01, "train.ema.enabled": False}
    settings |= {"buckets.table": [{"resolution": 64, "frames": 9, "batch_size": 8}], "buckets.aspect_ratios": "1:1"}
    settings |= {"evaluate.samples_per_prompt": 0, "curate.enabled": False, "train.schedule.warmup_steps": 15}
    workspace = Workspace(tmp_path / "project", settings)
    workspace.run_stages(*STAGES[:2])
    informative_vae(sorted(workspace.root.glob("data/demo/**/*.mp4"))[::12]).save_pretrained(model / "vae")
    workspace.run_stages(*(each for each in STAGES[:-2] if each != "preview"))
    control = workspace.json("outputs/eval/summary.json")["control"]
    print(control)
    assert control["own_is_lower"] >= 0.9 * control["samples"] > 10
    assert control["own_loss"] < 0.95 * control["other_loss"]
    assert control["own_loss"] == pytest.approx(workspace.json("outputs/eval/summary.json")["val_loss"])
