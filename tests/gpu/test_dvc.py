"""The whole graph under real DVC, on every GPU that there is, with ranks started as they are for a user."""

import pytest

from pipeline_lib.store.pack import read_index
from tests.support.footage import add_mixed_footage
from tests.support.projects import SMALL, Workspace, stages_run
from tests.support.training import LORA


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.two_gpus
def test_dvc_repro_runs_from_footage_to_the_report(tiny_wan, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")  # torch remarks on the simulated GPU's process group.
    settings = {"model.name": tiny_wan, "runtime.processes": 2, "runtime.sample_every": 3, "runtime.evaluate_every": 3}
    workspace = Workspace(tmp_path / "project", SMALL | LORA | settings)
    add_mixed_footage(workspace.raw)
    output = workspace.dvc("repro")
    assert len(stages_run(output)) == 12
    assert output.lower().count("on 2 of ") == 3  # extraction, training and evaluation
    assert "Warning" not in output
    assert {read_index(pack)[1]["path"] for pack in workspace.root.glob("data/store/latents/*.pack")} == {"tuned"}
    assert workspace.json("outputs/metrics.json")["steps"] == 6
