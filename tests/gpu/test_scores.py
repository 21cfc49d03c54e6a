"""The image encoder on a GPU."""

import pytest
import torch

from pipeline_lib.evaluation.features import FrameEncoder
from pipeline_lib.models.loading.hub import Repository
from tests.support.encoders import save_tiny_encoder
from tests.support.footage import pan


def test_a_gpu_gives_the_features_that_a_cpu_does(tmp_path):
    repository = Repository(save_tiny_encoder(tmp_path), "evaluate.encoder")
    on_cpu, on_gpu = (FrameEncoder(repository, torch.device(name)).features_of(pan(0)) for name in ("cpu", "cuda"))
    assert on_gpu.frames == pytest.approx(on_cpu.frames, abs=2e-3)
