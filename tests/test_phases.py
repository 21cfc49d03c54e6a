"""`train.phases` and `data.weights`."""

from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.config import Params
from pipeline_lib.config.load import ParamsError
from pipeline_lib.config.phases import phases_of
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import extract
from pipeline_lib.sampling.epochs import Epochs
from pipeline_lib.sampling.steps import Position, StepStream
from pipeline_lib.training.run import train
from tests.support.footage import add_clip
from tests.support.projects import SMALL, STAGES, Workspace, load_project, planned_samples
from tests.support.training import Bench, assert_same_run, log_of, on

TABLE = [
    {"resolution": 64, "frames": 9, "batch_size": 1},
    {"resolution": 32, "frames": 5, "batch_size": 2},
    {"resolution": 32, "frames": 1, "batch_size": 3},
]
PHASES = [
    {"name": "images", "steps": 2, "bucket_weights": [0, 0, 1], "lr": 0.004},
    {"name": "low", "steps": 3, "bucket_weights": [0, 1, 1], "source_weights": [1, 0.5]},
    {"name": "high", "bucket_weights": [1, 0, 0], "source_weights": [0, 1], "masks": {"image_tail": 1}, "lr": 0.0005},
]
SETTINGS = {"data.source": ["data/web", "data/film"], "buckets.table": TABLE, "train.phases": PHASES}
SETTINGS |= {"train.steps": 8, "train.schedule.warmup_steps": 0, "curate.holdout": 0.15, "model.name": "scratch"}


def add_footage(root):
    for seed in range(6):
        add_clip(root / "data/web", f"{seed}.mp4", seed)
        add_clip(root / "data/film", f"{seed}.mp4", 10 + seed, frames=9, size=(64, 64))
    add_clip(root / "data/web", "still.png", 20)


@pytest.fixture(scope="module")
def phased(tmp_path_factory):
    add_footage(root := tmp_path_factory.mktemp("phases") / "project")
    project = load_project(root, SETTINGS)
    return Bench(root, "scratch", *extract(project, planned_samples(project)), SETTINGS)


def test_each_phase_has_its_own_steps_buckets_sources_masks_and_rate(phased, capsys):
    steps = list(phased.steps({}, 8))
    shapes = [{batch.shape[1:] for batch in step.batches} for step in steps]
    assert set.union(*shapes[:2]) == {(1, 32, 32)}
    assert (5, 32, 32) in set.union(*shapes[2:5]) <= {(5, 32, 32), (1, 32, 32)}
    assert set.union(*shapes[5:]) == {(9, 64, 64)}
    stills = {path for step in steps[2:5] for batch in step.batches if batch.shape.frames == 1 for path in batch.paths}
    assert stills <= {"still.png"}
    masks = [{batch.conditioning.frame_mask is not None for batch in step.batches} for step in steps]
    assert masks == [{False}] * 5 + [{True}] * 3
    draws = [each for step in steps for batch in step.batches for each in batch.draws]
    assert len(set(draws)) == len(draws)

    assert log_of(phased.train({})).lr.tolist() == [0.004] * 2 + [0.001] * 3 + [0.0005] * 3
    assert "Step 6 begins phase high" in capsys.readouterr().out


def test_only_the_buckets_that_some_phase_can_draw_are_encoded(phased):
    frames = phased.latents.groupby(["source", "path"]).frames.apply(sorted)
    assert [frames["data/film", "0.mp4"], frames["data/web", "0.mp4"]] == [[1, 5, 9], [1, 5]]
    only_high = planned_samples(phased.project({"train.phases": PHASES[2:]}))
    assert (set(only_high.source), set(only_high.frames)) == ({"data/film"}, {9})


def test_it_resumes_exactly_within_a_phase_and_across_them(phased, capsys):
    unbroken = phased.train({})
    for steps in range(1, 9):
        resumed = phased.train({"train.steps": steps}, fresh=steps == 1)
    assert capsys.readouterr().out.count("Resuming from step") == 7
    assert_same_run(unbroken, resumed)


@pytest.mark.slow
def test_and_on_another_number_of_processes(phased):
    unbroken = phased.train({})
    phased.train({"train.steps": 4} | on("zero2", 2))
    assert_same_run(unbroken, phased.train(on("ddp", 3), fresh=False), 1e-4)


def test_a_phases_name_changes_no_run_and_its_weights_do(phased, capsys):
    phased.train({})
    phased.train({"train.phases": [each | {"name": None} for each in PHASES]}, fresh=False)
    assert "This run is already at step 8" in capsys.readouterr().out
    phased.train({"train.phases": [PHASES[0] | {"source_weights": [1, 0.25]}, *PHASES[1:]]}, fresh=False)
    assert "Starting afresh, because of train.phases" in capsys.readouterr().out
    phased.train({"train.phases": []})
    phased.train({"train.phases": [], "data.weights": [2.5, 2.5]}, fresh=False)
    assert "This run is already at step 8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.phases": [{}, {}]}, r"train.phases\[0\]: has no steps"),
        ({"train.phases": [{"steps": 2}, {"steps": 3}]}, "train.steps: the phases have 5 steps in all.*valid: 5"),
        ({"train.phases": [{"bucket_weights": [1, 0]}]}, "bucket_weights: has 2 numbers for 3 rows"),
        ({"train.phases": [{"source_weights": [0, 0]}]}, "should have a weight above 0"),
        ({"train.phases": [{"masks": {"i2v": 0.7, "other": 0.7}}]}, "masks: the masks other than identity add up"),
        ({"train.phases": [{"step": 3}]}, "Nearest valid: train.phases.steps"),
        ({"data.weights": [1, 2, 3]}, "data.weights: has 3 numbers for 2 in data.source"),
    ],
)
def test_what_cannot_work_is_refused(phased, settings, message):
    with pytest.raises(ParamsError, match=message):
        phased.project(settings)


def test_a_phase_without_samples_is_refused_before_any_step(phased):
    project = phased.project({"train.phases": [*PHASES[:2], PHASES[2] | {"source_weights": [1, 0]}]})
    with pytest.raises(ReelmillError, match="phase high has nothing to train on"):
        train(project, phased.latents, phased.identity, folder := phased.folder())
    assert not (folder / "log.csv").exists()


@given(st.lists(st.sampled_from([0, 0.1, 0.25, 0.7, 1, 2.5]), min_size=1, max_size=12).filter(any), st.integers(0, 99))
def test_a_sample_is_drawn_as_often_as_its_weight_says_to_within_one(weights, seed):
    epochs = Epochs([0] * len(weights), 4, seed=seed).mixed(None, np.array(weights).take)
    drawn = [epochs.batches(epoch).rows.tolist() for epoch in range(40)]
    assert all(len(set(rows)) == len(rows) > 0 for rows in drawn)
    counts = np.bincount(np.concatenate(drawn), minlength=len(weights))
    assert abs(counts - 40 * np.array(weights) / max(weights)).max() <= 1


def test_a_sample_lands_in_the_buckets_that_it_fits_in_proportion_to_their_weights():
    buckets, ids = [0, 1, 2, 1, 2, 2] * 2000, np.repeat(np.arange(6000), [3, 2, 1] * 2000)
    rows = Epochs(buckets, 8, ids).mixed(np.array([1.0, 3, 0])[buckets].take, None).batches(0).rows
    assert np.bincount(rows % 6, minlength=6) / 2000 == pytest.approx([0.25, 0.75, 0, 1, 0, 0], abs=0.03)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 5), st.data())
def test_the_steps_from_any_position_are_those_of_the_unbroken_run(lengths, per_step, data):
    written = [{"steps": steps, "source_weights": [1, 0.3 * number]} for number, steps in enumerate(lengths)]
    params = Params(data={"source": ["a", "b"]}, train={"phases": written, "steps": sum(lengths)})
    shape = {"frames": 1, "resolution": 8, "height": 8, "width": 8, "aspect": "", "batch_size": 2, "keep_prob": 1}
    stream = StepStream(pd.DataFrame({"sample_id": range(9), "source": list("aaaabbbbb"), **shape}), lambda *_: 1, 0)

    def run(start, done):
        steps = list(islice(stream.run(phases_of(params), per_step, start, done), sum(lengths) - done))
        return steps, [(phase.name, [(each.epoch, *each.rows) for each in step.batches]) for phase, step in steps]

    steps, unbroken = run(Position(), 0)
    assert list(Counter(name for name, _ in unbroken).values()) == lengths
    done = data.draw(st.integers(1, sum(lengths)))
    assert run(steps[done - 1][1].after, done)[1] == unbroken[done:]


def test_the_stages_and_the_report_show_the_phases(tmp_path):
    workspace = Workspace(tmp_path / "project", SMALL | SETTINGS | {"evaluate.samples_per_prompt": 1})
    add_footage(workspace.root)
    said = workspace.run_stages(*STAGES)
    assert all(each in said for each in ("Phase images", "Phase high", "By source: data/film"))
    page = (workspace.root / "outputs/report.html").read_text()
    assert all(each in page for each in ("<td>low<td>3 to 5", "<td>high<td>6 to 8", "image_tail: 1"))

    (plan := workspace.root / "stages/plan.py").write_text(plan.read_text().replace("phases_of", "older"))
    assert "this project's `plan` ignores" in workspace.run("python", "-m", "stages.prepare", fails=True)
