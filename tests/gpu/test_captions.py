"""A vision-language model on every GPU."""

import pytest

from pipeline_lib.captioning.caption import caption_clips
from pipeline_lib.footage import curate_footage
from tests.support.captioners import save_tiny_qwen
from tests.support.footage import add_scenes
from tests.support.projects import load_project


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_each_gpu_captions_its_share(processes, tmp_path):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0)
    settings = {"curate.enabled": True, "runtime.processes": processes, "runtime.workers": 1}
    project = load_project(tmp_path, settings | {"caption.model": save_tiny_qwen(tmp_path / "qwen")})
    clips = caption_clips(project, curate_footage(project))
    assert clips["captions"].explode().str.startswith("w").tolist() == [True] * 3
    assert len(list(project.store.captions.folder.glob("*.pack"))) >= processes
