"""The scores of generated videos: that each moves as it should, and how they reach the user."""

import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from pipeline_lib.errors import ReelmillError
from pipeline_lib.evaluation import scores
from pipeline_lib.evaluation.features import FrameEncoder
from pipeline_lib.evaluation.scores import VideoFeatures
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.media.read import read_all
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.loading.hub import Repository
from pipeline_lib.models.precision import CPU
from pipeline_lib.report.verdict import Verdict, with_scores
from tests.support.encoders import save_tiny_encoder
from tests.support.footage import pan, write_video
from tests.support.hub import local_hub
from tests.support.projects import SMALL, Workspace

STAGES = ("prepare", "scan", "curate", "caption", "plan", "extract", "preview", "buckets", "train")
LAST_STAGES = ("prepare", "evaluate", "report")
CONFIGS = ["config.json", "preprocessor_config.json"]
SHUFFLED = [2, 0, 4, 1, 3]
DOWNLOAD = """
from huggingface_hub import snapshot_download
print(snapshot_download("facebook/dinov2-small", allow_patterns=["*.json", "model.safetensors"]))
"""


def filmed(seed, frames=5, size=128, speed=3):
    """A pan across a scene of discs, boxes and letters."""
    rng = np.random.default_rng(seed)
    scene = np.full((size, size + speed * frames, 3), rng.integers(256, size=3), np.uint8)
    for _ in range(6):
        x, y, side, *colour = map(int, rng.integers([size, size, size // 3, 256, 256, 256]))
        if rng.random() < 0.5:
            cv2.circle(scene, (x, y), 4 + side, colour, -1, cv2.LINE_AA)
        else:
            cv2.rectangle(scene, (x, y), (x + side, y + 2 * side), colour, -1)
        cv2.putText(scene, chr(65 + side % 26), (y, x), 0, size / 128, colour[::-1], 2, cv2.LINE_AA)
    return np.stack([scene[:, speed * number :][:, :size] for number in range(frames)])


def blurred(video):
    return np.stack([cv2.GaussianBlur(frame, (0, 0), 4) for frame in video])


def test_motion_is_the_pans_speed_and_flicker_is_what_motion_does_not_explain():
    video = filmed(0)
    motion, flicker = scores.motion_and_flicker(video)
    assert motion == pytest.approx(3 / 128, rel=0.15)
    assert scores.motion_and_flicker(video.repeat(3, 1).repeat(3, 2)) == pytest.approx((motion, flicker), rel=0.2)
    assert scores.motion_and_flicker(video[[0] * 5]) == pytest.approx((0, 0), abs=1e-4)
    assert scores.motion_and_flicker(blurred(video))[1] < flicker
    assert np.greater(scores.motion_and_flicker(video[SHUFFLED]), (2 * motion, 1.5 * flicker)).all()
    flashing = (video * np.array([1, 0.9, 1, 0.9, 1])[:, None, None, None]).astype(np.uint8)
    assert scores.motion_and_flicker(flashing)[0] == pytest.approx(motion, rel=0.25)
    assert scores.motion_and_flicker(flashing)[1] > 4 * flicker


@pytest.mark.parametrize(("offset", "windows"), [(0, 1), (0, 3), (0.6, 3)])
def test_the_distance_is_unbiased_on_small_sets_and_its_error_bar_is_its_spread(offset, windows):
    rng = np.random.default_rng(0)

    def draw(name, files, offset=0):
        """The windows of one file are alike."""
        points = rng.normal(offset, size=(files, 1, 6)) + 0.1 * rng.normal(size=(files, windows, 6))
        videos = [VideoFeatures(each[None], 0, 0) for each in points.reshape(-1, 6)]
        return videos, [f"{name}{number // windows}" for number in range(len(videos))]

    found = [scores.distance(*draw("ours", 4, offset), *draw("real", 5)) for _ in range(400)]
    values = np.array([each.value for each in found])
    truth = scores.distance(*draw("ours", 400, offset), *draw("real", 400)).value if offset else 0
    assert values.mean() == pytest.approx(truth, abs=0.025 if offset else 0.012)
    assert (truth > 0.1) == bool(offset)
    assert 0.8 < np.sqrt(np.mean([each.error**2 for each in found])) / values.std() < 1.8
    assert scores.distance(*draw("ours", 2), *draw("real", 5)).error is None
    assert scores.distance(*draw("ours", 1), *draw("real", 5)) is None


@pytest.mark.slow
def test_by_dinov2_each_score_moves_as_it_should_when_clips_are_blurred_frozen_shuffled_or_copied(
    tmp_path, monkeypatch
):
    """It downloads 88 MB, which is kept in the hub's usual cache."""
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.delenv("XDG_CACHE_HOME")
    download = [sys.executable, "-c", DOWNLOAD]  # This process's client has read HF_HUB_OFFLINE already.
    folder = subprocess.run(download, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    encoder = FrameEncoder(Repository(Path(folder), "evaluate.encoder"), CPU)

    def compressed(video):
        """As `evaluate` writes and reads a generated one."""
        write_mp4(tmp_path / "copy.mp4", video, 8)
        return read_all(tmp_path / "copy.mp4")

    changes = {
        "copied": compressed,
        "blurred": blurred,
        "frozen": lambda video: video[[0] * 5],
        "shuffled": lambda video: video[SHUFFLED],
    }
    clips, files = [filmed(seed) for seed in range(3)], list("abc")
    real = [encoder.features_of(each) for each in clips]
    sets = {name: [encoder.features_of(change(each)) for each in clips] for name, change in changes.items()}
    likeness = {name: scores.likeness(each, real) for name, each in sets.items()}
    distance = {name: scores.distance(each, files, real, files).value for name, each in sets.items()}
    assert likeness["copied"] > 0.95 and likeness["blurred"] < 0.9
    assert likeness["frozen"] < likeness["shuffled"] == pytest.approx(1)  # It is of appearance alone.
    assert 3 * abs(distance.pop("copied")) < min(distance.values())
    for name in ("copied", "frozen", "shuffled"):
        found = [scores.nearest(each, real) for each in sets[name]]
        assert [(number, similarity >= 0.9) for number, similarity in found] == [(0, True), (1, True), (2, True)]
    assert scores.nearest(encoder.features_of(pan(0, frames=2)), real)[1] < 0.7


@pytest.mark.parametrize("kind", ["vit", "clip"])
def test_other_encoders_give_the_same_features_at_each_loading(kind, tmp_path):
    repository = Repository(save_tiny_encoder(tmp_path, kind), "evaluate.encoder")
    first = FrameEncoder(repository, CPU).features_of(filmed(0, frames=11))
    torch.manual_seed(1)
    assert np.array_equal(first.frames, FrameEncoder(repository, CPU).features_of(filmed(0, frames=11)).frames)
    assert first.frames.shape == (8, 32)


def test_a_text_model_is_no_encoder_and_prepare_says_so(tiny_wan, tmp_path):
    with pytest.raises(SystemExit, match=r"evaluate\.encoder: .* is no image model"):
        Workspace(tmp_path, {"evaluate.encoder": tiny_wan / "text_encoder"}).run_stages("prepare")
    with pytest.raises(ReelmillError, match=r"\(evaluate.encoder\) cannot be loaded as an image encoder"):
        FrameEncoder(Repository(tiny_wan / "text_encoder", "evaluate.encoder"), CPU)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    settings = {
        "evaluate.encoder": str(save_tiny_encoder(folder / "encoder")),
        "evaluate.prompts": ["<b>a</b>", "b", "c"],
        "evaluate.samples_per_prompt": 1,
        "evaluate.base_samples": 3,
        "evaluate.copy_threshold": 0.995,
        "curate.holdout": 0.4,
        "runtime.sample_every": 4,
        "runtime.workers": 1,
        "preview.count": 0,
    }
    workspace = Workspace(folder / "project", SMALL | settings)
    for seed in range(10):
        write_video(workspace.raw / f"{seed}.mp4", filmed(seed, size=32, speed=1))
        (workspace.raw / f"{seed}.txt").write_text(f"scene {seed}")
    return workspace, workspace.run_stages(*STAGES, "export", *LAST_STAGES)


def test_the_scores_reach_the_metrics_and_the_report_and_are_cached(scored, tmp_path):
    workspace, said = scored[0].copy(tmp_path / "project"), scored[1]
    quality = workspace.json("outputs/eval/summary.json")["quality"]
    assert (quality["validation_clips"], quality["searched_clips"]) == (6, 4)
    assert workspace.json("outputs/metrics.json")["likeness"] == pytest.approx(quality["trained"]["likeness"])
    assert quality["base"]["likeness"] != quality["trained"]["likeness"]
    assert quality["trained"]["distance"]["value"] > 2 * quality["trained"]["distance"]["error"] > 0
    assert quality["trained"]["flicker"] > 2 * quality["real"]["flicker"]
    assert quality["real"]["motion"] == pytest.approx(8 / 32, rel=0.3)
    assert [(each["step"], each["videos"]) for each in quality["by_step"]] == [(4, 2), (6, 2)]
    page = (workspace.root / "outputs/report.html").read_text()
    assert "Likeness was highest at step" in page and "&lt;b&gt;a" in page and "<b>a" not in page
    assert "18 videos encoded" in said and "near copies" not in said

    shutil.rmtree(workspace.raw)
    assert "0 videos encoded" in workspace.run_stages(*LAST_STAGES)
    assert workspace.json("outputs/eval/summary.json")["quality"]["trained"] == quality["trained"]
    workspace.set({"evaluate.encoder": str(save_tiny_encoder(tmp_path / "other", seed=1))})
    said = workspace.run_stages(*LAST_STAGES)
    assert "6 videos encoded" in said and "leave out 10 clips whose files are gone" in said
    assert workspace.json("outputs/metrics.json")["likeness"] is None


def test_steps_compare_only_under_the_same_settings_and_the_base_only_on_the_same_videos(scored, tmp_path):
    workspace = scored[0].copy(tmp_path / "project")
    workspace.set({"evaluate.guidance": 4, "evaluate.base_samples": 1, "evaluate.nearest_clips": 0})
    said = workspace.run_stages(*LAST_STAGES)
    quality = workspace.json("outputs/eval/summary.json")["quality"]
    assert ([each["step"] for each in quality["by_step"]], quality["nearest"]) == ([4], [])
    assert [quality[name]["videos"] for name in ("base", "paired", "trained")] == [1, 1, 3]
    assert f"before, {quality['paired']['likeness']:.3f} after training" in said


def test_without_a_validation_split_there_is_no_likeness_and_copies_are_still_looked_for(scored, tmp_path):
    workspace = scored[0].copy(tmp_path / "project")
    workspace.set({"curate.holdout": 0, "runtime.sample_every": None, "evaluate.nearest_clips": 2})
    assert "no likeness or distance" in workspace.run_stages(*STAGES, *LAST_STAGES)
    assert len(workspace.json("outputs/eval/summary.json")["quality"]["nearest"]) == 3
    assert "<td>training clips<td>2" in (workspace.root / "outputs/report.html").read_text()


def test_a_copy_is_shown_beside_its_training_clip_and_warned_of(scored, tmp_path, monkeypatch):
    workspace = scored[0].copy(tmp_path / "project")
    copied = workspace.table("latents").query("split == 'train'")["path"].iloc[-1]
    write = VideoGenerator.write

    def with_a_copy(self, generated, vae, folder, sounds):
        write(self, generated, vae, folder, sounds)
        shutil.copyfile(workspace.raw / copied, folder / "samples/01-b-0.mp4")

    monkeypatch.setattr(VideoGenerator, "write", with_a_copy)
    assert (
        f"1 of 3 generated videos. Export an earlier step, or add footage.\n  samples/01-b-0.mp4: 1.000 like {copied}"
        in (workspace.run_stages(*LAST_STAGES))
    )
    first, *others = workspace.json("outputs/eval/summary.json")["quality"]["nearest"]
    assert first["clip"]["path"] == copied and (workspace.root / "outputs/eval" / first["clip"]["mp4"]).is_file()
    assert [each["is_copy"] for each in (first, *others)] == [True, False, False]
    page = (workspace.root / "outputs/report.html").read_text()
    assert "Near copies of training clips: 1 of the 3" in page and "`reelmill export --step 4` exports it" in page


def test_a_wrong_hub_id_stops_prepare_and_a_hub_out_of_reach_costs_only_the_scores(scored, tmp_path, monkeypatch):
    workspace = scored[0].copy(tmp_path / "project")
    workspace.set({"evaluate.encoder": "org/encoder"})
    assert "get no scores" in workspace.run_stages(*LAST_STAGES)
    assert "likeness" not in workspace.json("outputs/metrics.json")
    offline = workspace.json("data/stamps/evaluate.json")

    with local_hub({"org/encoder": scored[0].root.parent / "encoder"}, tmp_path / "cache", monkeypatch) as fetched:
        workspace.run_stages("prepare")
        assert workspace.json("data/stamps/evaluate.json") != offline and sorted(fetched) == CONFIGS
        workspace.set({"evaluate.encoder": "org/encodre"})
        with pytest.raises(SystemExit, match=r"evaluate\.encoder: org/encodre is neither a folder here nor a model"):
            workspace.run_stages("prepare")


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([(0.2, 0), (0.5, 0), (0.4, 0)], "highest at step 20 (0.500, on 2 videos a step). `reelmill export --step 20`"),
        ([(0.6, 0), (0.5, 0), (0.4, 0)], "step 10 (0.600, on 2 videos a step). Its weights were not kept"),
        ([(0.2, 0), (0.5, 0), (0.9, 1)], "Of the steps without a near copy, likeness was highest at step 20"),
        ([(0.2, 0), (0.505, 0), (0.5, 0)], "Step 30 is about as good."),
        ([(0.8, 1), (0.9, 2)], "Every step with videos has a near copy"),
    ],
)
def test_the_step_to_take(steps, words):
    by_step = [
        {"step": 10 * number, "videos": 2, "likeness": likeness, "copies": copies}
        for number, (likeness, copies) in enumerate(steps, 1)
    ]
    verdict = with_scores(Verdict(True, "", []), {"nearest": [], "by_step": by_step}, exportable=[20, 30])
    assert words in " ".join(verdict.details)
