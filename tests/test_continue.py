"""`reelmill continue`, and choosing a step to export."""

import json
from contextlib import chdir

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from pipeline_lib.checkpoint.folders import Checkpoint, sampled_weights_bytes
from pipeline_lib.cli.main import main
from pipeline_lib.config import Params, load_params
from pipeline_lib.report.verdict import judge
from pipeline_lib.training.trainer import Trainer
from tests.support.footage import add_clip
from tests.support.projects import SMALL, Workspace, git
from tests.support.training import LORA

STAGES = ("prepare", "scan", "curate", "caption", "plan", "extract", "buckets", "train")
REST = ("preview", "evaluate", "export", "report")
SETTINGS = LORA | {
    "buckets.table": [{"resolution": 32, "frames": 5}],
    "train.batches_per_step": 1,
    "train.steps": 8,
    "runtime.sample_every": 2,
    "runtime.sample_count": 1,
    "runtime.evaluate_every": 4,
    "runtime.keep_checkpoints": 1,
    "runtime.workers": 1,
    "evaluate.prompts": "auto",
    "evaluate.samples_per_prompt": 1,
    "evaluate.steps": 2,
    "preview.count": 1,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_wan):
    workspace = Workspace(tmp_path_factory.mktemp("continue") / "project", SMALL | SETTINGS | {"model.name": tiny_wan})
    for seed in range(6):
        add_clip(workspace.raw, f"{seed}.mp4", seed)
    (workspace.root / "edits.csv").write_text("path,split\n0.mp4,validation\n")
    workspace.set({"curate.holdout": 0})
    workspace.run_stages(*STAGES)
    return workspace


@pytest.fixture
def workspace(trained, tmp_path):
    workspace = trained.copy(tmp_path / "project")
    with chdir(workspace.root):
        yield workspace


def log_of(workspace):
    return pd.read_csv(workspace.root / "outputs/train/log.csv")


def exported(workspace, *arguments):
    folder = workspace.root.parent / f"export {' '.join(arguments)}"
    main(["export", *arguments, "-o", str(folder)])
    return load_file(folder / "pytorch_lora_weights.safetensors")


def are_equal(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def test_new_footage_carries_the_steps_curves_and_videos_on(workspace, capsys):
    [first_run] = (workspace.root / "data/store/runs").glob("[!.]*")
    before, losses = log_of(workspace), pd.read_csv("outputs/progress/held_out.csv")
    add_clip(workspace.raw, "new.mp4", 10)
    (workspace.raw / "1.txt").write_text("another caption")
    (workspace.root / "edits.csv").write_text("path,split,keep,crop_left\n0.mp4,validation,,\n2.mp4,,no,\n")
    main(["status"])
    said = capsys.readouterr().out.partition("would restart")[2]
    for line in (
        "new.mp4: new",
        "1.mp4: recaptioned",
        "2.mp4: no longer trained on",
        f"reelmill continue {first_run.name[:8]}",
    ):
        assert line in said

    comments = (workspace.root / "params.yaml").read_text().count("#")
    main(["continue", "--no-run", "--steps", "4"])
    main(["continue", "--no-run"])  # A second time changes nothing.
    main(["status"])
    assert "would continue from step 8 of 12" in capsys.readouterr().out
    assert (workspace.root / "params.yaml").read_text().count("#") == comments
    workspace.run_stages(*STAGES, *REST)
    log = log_of(workspace)
    assert log["step"].tolist() == list(range(1, 13)) and log[:8].equals(before)
    assert (log["lr"][8:] == 1e-3).all() and log["epoch"][8] == before["epoch"].max() + 1
    now = pd.read_csv("outputs/progress/held_out.csv")
    assert now["step"].tolist() == [2, 4, 6, 8, 10, 12] and now[:4].equals(losses)
    [second_run] = set((workspace.root / "data/store/runs").glob("[!.]*")) - {first_run}
    assert Checkpoint.read(second_run / "step-000000012").meta["optimizer"]["updates"] == 12

    videos = workspace.json("outputs/progress/progress.json")["samples"]
    assert [each["step"] for each in videos] == now["step"].tolist() and len({each["prompt"] for each in videos}) == 1
    report = (workspace.root / "outputs/report.html").read_text()
    for row in now.itertuples():
        assert f"validation loss {row.loss:.4f}" in report and f"reelmill export --step {row.step}<" in report
    assert "1 file: 0.mp4. That is too few to judge by" in report and "Waiting for the slowest" not in report
    assert are_equal(exported(workspace, "--step", "2"), exported(workspace, first_run.name[:8], "--step", "2"))
    best = str(now["step"][now["loss"].idxmin()])
    assert are_equal(exported(workspace, "--step", "best"), exported(workspace, "--step", best, "--weights", "ema"))

    add_clip(workspace.raw, "newer.mp4", 11)
    main(["status"])
    said = capsys.readouterr().out
    assert "would restart at step 8 of 12" in said and f"reelmill continue {second_run.name[:8]}" in said
    main(["continue", "--no-run"])
    assert load_params("params.yaml").train.init_from == f"{second_run.name}/step-000000012"

    workspace.set(
        {"train.init_from": None, "train.init_step": False, "train.init_ema": False, "train.init_optimizer": False}
    )
    main(["status"])
    assert f"reelmill continue {second_run.name[:8]}" in capsys.readouterr().out
    main(["store", "prune", "--delete", "--runs"])
    assert first_run.exists() and "another run continues it" in capsys.readouterr().out


def test_a_new_validation_set_is_measured_where_the_run_takes_over(workspace):
    add_clip(workspace.raw, "new.mp4", 10)
    (workspace.root / "edits.csv").write_text("path,split\n0.mp4,validation\nnew.mp4,validation\n")
    workspace.set({"train.optimizer.name": "prodigy", "train.optimizer.lr": 1})
    main(["continue", "--no-run"])
    train = load_params("params.yaml").train
    assert load_params("params.yaml").evaluate.height == 32
    assert (train.steps, train.init_optimizer, train.init_ema) == (10, False, True)
    assert exported(workspace, "--step", "best")  # of the run that it has yet to go on from
    workspace.run_stages(*STAGES)
    assert pd.read_csv("outputs/progress/held_out.csv")["step"].tolist() == [8, 10]
    [earlier] = workspace.json("outputs/progress/progress.json")["earlier_losses"]
    assert list(earlier) == ["2", "4", "6", "8"]

    (workspace.root / "edits.csv").write_text("path,split\n1.mp4,validation\n")
    workspace.set({"data.trigger": "ohwx"})
    main(["continue", "--no-run"])
    said = workspace.run_stages(*STAGES)
    assert "will look too good: 1.mp4" in said and "none of evaluate.prompts has data.trigger" in said
    workspace.set({"train.lora.rank": 8})
    with pytest.raises(SystemExit, match=r"remove the train\.init_ keys"):
        main(["continue"])


def test_a_step_whose_checkpoint_is_gone_exports_what_a_run_to_that_step_gives(workspace, capsys):
    assert 2 not in workspace.saved_steps()
    sampled = exported(workspace, "--step", "2")
    for arguments, message in {
        ("--step", "2", "--weights", "raw"): "only the ema weights are kept",
        ("--step", "3"): "Those that it kept: 2, 4, 6, 8",
    }.items():
        with pytest.raises(SystemExit, match=message):
            exported(workspace, *arguments)
    workspace.set({"train.steps": 2, "train.run_tag": "again"})
    workspace.run_stages(*STAGES)
    assert are_equal(sampled, exported(workspace))
    assert any(each.any() for name, each in sampled.items() if "lora_B" in name)


def test_sampled_weights_that_would_fill_a_disk_are_kept_only_on_request():
    def kept(setting, weights):
        return sampled_weights_bytes(Params(runtime={"keep_sampled_weights": setting}), weights)

    assert [kept("auto", 1e8), kept("auto", 14e9), kept(True, 14e9), kept(False, 1e8)] == [12e8, 0, 168e9, 0]


def test_params_that_the_run_cannot_go_on_with_are_left_as_they_are(workspace):
    workspace.set({"train.lora.rank": 8})
    before = (workspace.root / "params.yaml").read_bytes(), git(workspace.root, "status", "--porcelain")
    with pytest.raises(SystemExit, match=r"(?s)params\.yaml is unchanged.*train\.lora\.rank.*Nearest valid: 4"):
        main(["continue"])
    assert ((workspace.root / "params.yaml").read_bytes(), git(workspace.root, "status", "--porcelain")) == before
    with pytest.raises(SystemExit, match="nothing is no run with a checkpoint"):
        main(["continue", "nothing"])


def test_another_projects_run_of_a_later_format_does_not_stop_it(workspace):
    [own] = (workspace.root / "data/store/runs").glob("[!.]*")
    (later := own.with_name("0" * len(own.name)) / "step-000000003").mkdir(parents=True)
    (later / "checkpoint.json").write_text(json.dumps({"format_version": 99}))
    (later / "log.csv").write_text("step,loss\n1,0.5\n")
    main(["continue", "--no-run"])
    assert load_params("params.yaml").train.init_from == f"{own.name}/step-000000008"


def test_a_run_whose_checkpoint_is_damaged_is_still_known_as_the_last(workspace):
    main(["continue", "--no-run"])
    workspace.run_stages(*STAGES)
    [last] = (workspace.root / "data/store/runs").glob("*/step-000000010")
    (last / "checkpoint.json").write_text("{")
    before = (workspace.root / "params.yaml").read_bytes()
    with pytest.raises(SystemExit, match=last.parent.name):
        main(["continue", "--no-run", "--steps", "4"])
    assert (workspace.root / "params.yaml").read_bytes() == before


def test_a_short_finished_run_whose_checkpoint_is_damaged_is_no_false_start(workspace, capsys):
    add_clip(workspace.raw, "new.mp4", 10)
    workspace.set({"train.steps": 2})
    workspace.run_stages(*STAGES)
    [last] = (workspace.root / "data/store/runs").glob("*/step-000000002")
    (last / "checkpoint.json").write_text("{")
    with pytest.raises(SystemExit, match=last.parent.name):
        main(["continue", "--no-run"])
    assert "Passing over" not in capsys.readouterr().out


def test_a_false_start_is_passed_over(workspace, monkeypatch, capsys):
    [first_run] = (workspace.root / "data/store/runs").glob("[!.]*")
    add_clip(workspace.raw, "new.mp4", 10)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        train = Trainer.train
        patch.setattr(
            Trainer, "train", lambda self, saver, stop: setattr(stop, "asked", True) or train(self, saver, stop)
        )
        workspace.run_stages(*STAGES)
    assert log_of(workspace)["step"].tolist() == [1]
    main(["continue", "--no-run"])
    assert "Passing over" in capsys.readouterr().out
    assert load_params("params.yaml").train.init_from == f"{first_run.name}/step-000000008"


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_command_trains_through_dvc_and_the_run_resumes_exactly(workspace):
    add_clip(workspace.raw, "new.mp4", 10)
    output = workspace.run("reelmill", "continue", "--steps", "4")
    assert "Continuing from step 8 of 12" in output and "Starting afresh" not in output
    assert json.loads((workspace.root / "outputs/metrics.json").read_text())["steps"] == 12
    whole = workspace.trained_files()
    [last] = workspace.root.glob("data/store/runs/*/step-000000012")
    last.rename(workspace.root.parent / "lost")
    workspace.run_stages("train")
    assert workspace.trained_files() == whole


def test_the_verdict_is_not_good_on_too_few_files():
    verdicts = [judge(1.0, 0.5, {1: 0.6, 2: 0.5}, files=[f"{n}.mp4" for n in range(files)]) for files in (2, 3, 10)]
    assert [each.is_good for each in verdicts] == [False, True, True]
    assert verdicts[2].details[-1].endswith("7.mp4 and 2 more.")
