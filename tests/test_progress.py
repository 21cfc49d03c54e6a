"""What a run shows of itself: samples on the way, the base model's samples, the hardest clips, and the verdict."""

import shutil

import pandas as pd
import pytest
from torch.testing import assert_close

from pipeline_lib.extraction.extract import extract
from pipeline_lib.fileio import read_json
from pipeline_lib.media.read import read_all
from pipeline_lib.report import pictures
from pipeline_lib.report.verdict import judge
from pipeline_lib.training import run, trackers
from pipeline_lib.training.run import train
from tests.support.footage import noise_frames, write_video
from tests.support.projects import load_project, planned_samples, wait_for
from tests.support.stock import Stock
from tests.support.training import LORA, assert_same_run, on

WATCHED = LORA | {"runtime.sample_every": 3, "runtime.evaluate_every": 3, "train.optimizer.lr": 0.02}


def with_progress(bench, settings, fresh=True):
    if fresh:
        bench.forget()
    train(
        bench.project(settings), bench.latents, bench.identity, folder := bench.folder(), progress=folder / "progress"
    )
    return folder, read_json(folder / "progress/progress.json")


@pytest.mark.parametrize("runtime", [{}, on("fsdp2", 3), on("zero2-seq", 2, 2)], ids=["alone", "fsdp2", "seq"])
def test_samples_on_the_way_change_no_weight_and_the_last_are_those_of_evaluate(bench, runtime):
    unwatched = bench.train(WATCHED | {"runtime.sample_every": None})
    folder, progress = with_progress(bench, WATCHED | runtime)
    assert_same_run(unwatched, folder, 1e-3 * bool(runtime))
    assert [each["step"] for each in progress["samples"]] == [3, 3, 6, 6]
    evaluated = sorted(bench.evaluate(WATCHED, folder).glob("samples/*.mp4"))
    early, late = (
        [read_all(folder / "progress" / each["mp4"]).astype(int) for each in progress["samples"][at : at + 2]]
        for at in (0, 2)
    )
    for before, last, final in zip(early, late, map(read_all, evaluated), strict=True):
        assert abs(last - final).mean() < 1 < abs(before - final).mean()


def test_samples_are_decoded_while_the_run_goes_on(bench, monkeypatch):
    def launch(job):
        original(job)
        wait_for(lambda: len(list(job.run_folder.glob("samples/*.json"))) == 4)

    original = run._launch
    monkeypatch.setattr(run, "_launch", launch)
    monkeypatch.setattr(trackers, "_SECONDS", 0.5)
    monkeypatch.setattr("pipeline_lib.training.validation_videos.ValidationVideos.decode_the_rest", lambda self: None)
    assert len(with_progress(bench, WATCHED)[1]["samples"]) == 4


def test_progress_is_the_same_after_a_kill_that_left_half_a_line(bench):
    settings = LORA | {"runtime.checkpoint_every": 2, "runtime.evaluate_every": 2}
    unbroken, expected = with_progress(bench, settings)
    bench.lose_last_checkpoint()
    for log in bench.root.glob("data/store/runs/*/logs/*.csv"):
        log.write_bytes(log.read_bytes()[:-12])
    resumed, found = with_progress(bench, settings, fresh=False)
    assert found["hardest"] == expected["hardest"] != []
    for name in ("losses.csv", "held_out.csv"):
        assert (resumed / "progress" / name).read_text() == (unbroken / "progress" / name).read_text()


def test_the_clip_with_the_wrong_caption_has_the_highest_loss(tmp_path):
    (raw := tmp_path / "data/raw").mkdir(parents=True)
    for seed in range(12):
        write_video(raw / f"{seed}.mp4", noise_frames(seed, 5, 32, 32) // 64 + [30, 200][seed % 2])
        (raw / f"{seed}.txt").write_text(["dark", "light"][(seed + (seed == 7)) % 2])
    table = [{"resolution": 32, "frames": 5, "batch_size": 12}]
    settings = {"train.steps": 200, "train.batches_per_step": 1, "train.optimizer.lr": 1e-2, "curate.holdout": 0}
    project = load_project(tmp_path, settings | {"buckets.table": table})
    train(project, *extract(project, planned_samples(project)), tmp_path / "out", progress=tmp_path / "progress")
    first, second, *_ = read_json(tmp_path / "progress/progress.json")["hardest"]
    assert (first["path"], first["caption"], first["seen"]) == ("7.mp4", "dark", 100)
    assert first["ratio"] > 1.5 * second["ratio"]


def test_a_logger_that_fails_is_told_of_once_and_stops_nothing(bench, monkeypatch, capsys):
    def fail(*arguments):
        raise ConnectionError("no route")

    monkeypatch.setattr(trackers.TensorBoard, "numbers", fail)
    assert len(pd.read_csv(bench.train({"runtime.tensorboard": True}) / "log.csv")) == 6
    assert capsys.readouterr().out.count("goes on without runtime.tensorboard, which failed: no route") == 1


@pytest.mark.parametrize("name", ["wan2.2-high", "cog-2b"])
def test_a_base_sample_is_the_stock_pipelines_from_the_same_noise(benches, name):
    bench, settings = benches(name), LORA | {"evaluate.base_samples": 1, "train.optimizer.lr": 0.02}
    (request, base), (_, trained) = bench.samples(settings, bench.train(settings)).items()
    assert_close(base, Stock(bench.project(settings), False).sample(request, None), atol=2e-4, rtol=0)
    assert (base - trained).abs().max() > 5e-3


@pytest.mark.parametrize(
    ("base", "on_the_way", "is_good", "words"),
    [
        (1.0, {10: 0.6, 20: 0.5}, True, "fell by 50%, from 1.0000 to 0.5000. It was best at step 20, the last."),
        (1.0, {10: 0.5, 20: 0.505}, True, "It was best at step 10 (0.5000). It has levelled off"),
        (1.0, {10: 0.5, 20: 0.6}, False, "risen by 20% since, so it is overfitting. `reelmill export --step 10`"),
        (0.1, {10: 0.098, 20: 0.0999}, False, "risen by 1.9% since, so it is overfitting"),
        (1.0, {10: 1.1, 20: 1.3}, False, "no better than the base model"),
        (1.0, {20: 0.997}, True, "fell by 0.3%, from 1.0000 to 0.9970. It was measured only at the end"),
        (None, {20: None}, False, "The validation split is empty"),
    ],
)
def test_the_verdict(base, on_the_way, is_good, words):
    verdict = judge(base, on_the_way[20], on_the_way)
    assert verdict.is_good == is_good
    assert words in " ".join([verdict.headline, *verdict.details])


def test_losses_that_were_measured_otherwise_are_not_held_against_the_base():
    assert judge(1.0, 0.9, {10: 2.1, 20: 2.0}, compares=False).is_good
    assert not judge(1.0, 0.9, {10: 2.1, 20: 2.0}).is_good


def test_a_resume_draws_the_samples_that_a_stop_cut_short_and_a_damaged_one_costs_only_itself(bench, capsys):
    with_progress(bench, WATCHED)
    bench.lose_last_checkpoint()
    [folder] = bench.root.glob("data/store/runs/*/samples")
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "000000001-x.safetensors").write_text("damaged")
    assert [each["step"] for each in with_progress(bench, WATCHED, fresh=False)[1]["samples"]] == [3, 3, 6, 6]
    assert "000000001-x.safetensors is left out" in capsys.readouterr().out


def test_a_large_video_is_shrunk_for_the_page(tmp_path):
    path = write_video(tmp_path / "large.mp4", noise_frames(0, 9, 720, 1048))
    assert len(pictures.video(path)) < path.stat().st_size / 2
