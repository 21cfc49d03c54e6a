"""Ranks that Ray places on the GPUs of one node."""

import pytest

from pipeline_lib.config.schema import Runtime
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.store import Store
from tests.support.failing import report_device
from tests.support.ray_nodes import ray_cluster


@pytest.mark.slow
@pytest.mark.two_gpus
def test_each_rank_has_a_gpu_of_its_own_and_sees_its_neighbours(tmp_path):
    with ray_cluster(gpus=2), claim_workers(Runtime(nodes="ray"), Store(tmp_path), most=8) as launcher:
        assert launcher.description == "2 of 2 GPUs on 1 Ray node"
        assert launcher.run(report_device, [None] * 2) == [("cuda:0", "0,1", 2), ("cuda:1", "0,1", 2)]
