"""The benchmarks run, at their smallest. Their figures are not judged here."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline_lib.bench import made_up, reading, schedule, stages
from pipeline_lib.bench.cases import PUBLISHED, Size, case_for
from pipeline_lib.bench.memory import bench_frugal_step, bench_tiles
from pipeline_lib.bench.review import bench_review
from pipeline_lib.bench.scale import bench_scale
from pipeline_lib.bench.timing import Setting
from pipeline_lib.cli.init import make_project
from pipeline_lib.cli.main import main
from pipeline_lib.config.schema import Data
from pipeline_lib.fileio import read_json
from pipeline_lib.footage import scan_project
from pipeline_lib.models.precision import CPU
from pipeline_lib.tables import LATENTS, write_table
from tests.support.footage import pan, write_video
from tests.support.projects import load_project
from tests.support.training import on


def test_scanning_and_decoding_agree_with_their_baselines(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_HEIGHT", 486)
    monkeypatch.setattr(reading, "_WIDTH", 864)
    rows = [reading.bench_scan(tmp_path, files_each=1, seconds=4), reading.bench_decode(tmp_path, repeats=1, frames=5)]
    assert all(row.seconds > 0 and row.baseline_seconds > 0 for row in rows)


@pytest.mark.exhaustive
def test_each_stage_is_measured_in_a_process_of_its_own(tmp_path):
    costs = list(bench_scale(tmp_path, make_project, rows=[1200], seconds=[]))
    stages = {path.stem for path in Path("stages").glob("*.py")} - {"__init__", "common", "prepare"}
    assert {cost.work.partition(",")[0] for cost in costs} == stages | {"a rank", "store prune"}
    assert all(20 < cost.peak_mib < 2048 and cost.seconds > 0 for cost in costs)


def test_made_up_rows_are_distinct_and_scanning_them_reads_no_file(tmp_path, capsys):
    project = load_project(tmp_path, {"data.source": "demo"})
    project = replace(project, params=project.params.model_copy(update={"data": Data(source=made_up.MANIFEST)}))
    (tmp_path / "data/raw").mkdir(parents=True, exist_ok=True)
    made_up.write_dataset(project, 1200)
    files = scan_project(project).files
    assert "1,200 usable, 0 rejected (0 read" in capsys.readouterr().out
    captions = files["captions"].explode()
    assert files["sha256"].nunique() == captions.nunique() == 1200 and captions.str.len().eq(500).all()


def test_the_review_page_is_timed_at_two_sizes(tmp_path):
    rows = list(bench_review(tmp_path, repeats=1, clips=30, few=3))
    assert len(rows) == 6 and all(row.seconds > 0 and row.baseline_seconds > 0 for row in rows)
    assert len((tmp_path / "many/edits.csv").read_text().splitlines()) == 31


@pytest.mark.exhaustive
def test_each_recipe_is_trained_on_each_task(tmp_path, capsys):
    for seed in range(2):
        write_video(tmp_path / f"clips/{seed}.mp4", pan(seed, frames=20))
    options = ["--footage", tmp_path / "clips", "--vary", "model.scratch.init=pytorch", "--json", tmp_path / "a.json"]
    main(["bench", "--part", "learn", "--small", "--repeats", "1", *map(str, options)])
    rows = read_json(tmp_path / "a.json")["learning"]
    assert [row["task"] for row in rows] == ["demo"] * 4 + ["footage"] * 4 + ["lora"] * 3
    assert rows[3]["settings"] == rows[2]["settings"] | {"model.scratch.init": "pytorch"} != rows[2]["settings"]
    release, adamw, *_ = rows
    assert release["steps"] == [6] and adamw["steps_ratio"] == 6 / adamw["steps"][0] > 1
    assert "the sweep of muon found 0.002: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--task", "footage"], "Add --footage DIR"),
        (["--footage", "nowhere"], "there is no folder nowhere"),
        (["--vary", "train.batches_per_step=4"], "--vary cannot change train.batches_per_step"),
        (["--vary", "train.optimizer.lr=1", "train.optimizer.lr.x=1"], "--vary cannot change train.optimizer.lr.x"),
        (["--vary", "train.timesteps.shift=0"], "--vary train.timesteps.shift: Input should be greater than 0"),
        (["--task", "lora", "--vary", "train.optimizer.lr=1"], "Add --task demo or footage"),
    ],
)
def test_bad_options_for_learning_are_refused_at_once(options, words):
    with pytest.raises(SystemExit, match=words):
        main(["bench", "--part", "learn", *options])


ONCE = Setting(CPU, torch.float32, 1)
BARE = """
import sys
sys.modules.update(dict.fromkeys("av cv2 dvc colossalai matplotlib pandas pyarrow pydantic ruamel".split()))
from pipeline_lib.cli.main import main
main()
"""


def test_the_model_parts_need_none_of_the_data_libraries(tmp_path):
    options = ["--part", "vae-image", "--part", "step-cogvideox", "--small", "--json", tmp_path / "bench.json"]
    done = subprocess.run([sys.executable, "-c", BARE, "bench", *options], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    timings = read_json(tmp_path / "bench.json")["timings"]
    paths = ["stock", "tuned", "stock", "eager", "eager, 4 keep all"]
    assert [each["path"] for each in timings] == paths
    assert all(each["error"] < 1e-4 and each["peak_gib"] > 0 and each["limit_share"] > 0 for each in timings)
    assert done.stdout.count("1.00×") >= 2


@pytest.mark.parametrize(
    ("part", "millions"),
    [
        ("vae", 127),
        ("vae-cogvideox", 216),
        ("vae-image", 84),
        ("step", 1419),
        ("step-cogvideox", 1694),
        ("memory", 14288),
    ],
)
def test_the_cases_for_a_gpu_have_the_published_sizes(part, millions):
    model = PUBLISHED[part].model(torch.device("meta"), torch.bfloat16)
    assert round(sum(each.numel() for each in model.parameters()) / 1e6) == millions


@pytest.mark.parametrize("part", [part for part in PUBLISHED if part != "memory"])
def test_the_cases_for_a_cpu_have_the_real_widths(part):
    assert case_for(part, Size.REDUCED).config | {"num_layers": 0} == PUBLISHED[part].config | {"num_layers": 0}


def test_the_lossy_ways_show_their_error_and_the_others_add_none():
    case = case_for("memory", Size.TINY)
    wider = replace(case, config=case.config | {"attention_head_dim": 128, "ffn_dim": 1024})
    whole, fp8, swapped = bench_frugal_step(wider, ONCE, compiled=False)
    assert 0 == whole.error < fp8.error == swapped.error < 0.2
    assert whole.peak_gib > fp8.peak_gib > swapped.peak_gib
    frames, tiles = bench_tiles(
        replace(case_for("vae", Size.TINY), config={"base_dim": 4}, shapes=((1, 32, 96),)), ONCE
    )
    assert 0 == frames.error < tiles.error
    assert frames.peak_gib > tiles.peak_gib


def test_extraction_and_the_loop_are_timed_beside_the_model_alone(tmp_path):
    rows = stages.bench_extract(tmp_path, ONCE), stages.bench_loop(tmp_path, ONCE)
    assert [row.work for row in rows] == ["extract, 3 clips of 5×32×32", "training loop, 2 steps of 5×32×32"]


def test_the_loop_over_rows_makes_an_epoch_like_ours():
    epochs = schedule.made_up_stream(clips=3000).epochs
    theirs, ours = np.concatenate(schedule._row_by_row(epochs, 0)), epochs.batches(0).rows
    assert sorted(epochs.ids[theirs]) == sorted(epochs.ids[ours])
    assert np.abs(np.bincount(epochs.buckets[theirs]) - np.bincount(epochs.buckets[ours])).sum() < 0.2 * len(ours)


def test_the_loader_is_timed_on_each_rank_of_a_project(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="dvc repro extract"):
        main(["bench", "--part", "loader"])
    bench = bench.copy(tmp_path / "project")
    bench.project(on("ddp", 2))
    write_table(bench.root / "data/latents.parquet", bench.latents, LATENTS)
    bench.identity.write(bench.root / "data/model.json")
    monkeypatch.chdir(bench.root)
    main(["bench", "--part", "loader", "--json", "bench.json"])
    rows = read_json(bench.root / "bench.json")["loader"]
    assert ([row["rank"] for row in rows], sum(row["batches"] for row in rows)) == ([0, 1], 600)
