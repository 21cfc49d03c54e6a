"""Two experts that take turns on the GPU."""

import pytest
import torch

from pipeline_lib.training.experts import Experts
from tests.support.training import LORA, assert_same_run, on

BOTH = {"model.expert": "both", "train.steps": 6, "runtime.evaluate_every": 3, "runtime.sample_every": 3}
ONE_GPU = {"runtime.processes": 1}


@pytest.mark.parametrize(
    "settings",
    [
        LORA | {"runtime.swap_blocks": 2, "train.fp8": True},
        {"train.optimizer.name": "muon"},
        on("fsdp2", 1),
        on("zero2", 1),
    ],
    ids=["lora, swapped", "full", "fsdp2", "zero2"],
)
def test_only_one_is_on_the_card_and_that_changes_nothing(benches, settings, tolerance, monkeypatch):
    bench, settings = benches("wan2.2-high", ONE_GPU), BOTH | settings
    use, idle_bytes = Experts.use, []

    def watched(experts, name):
        expert = use(experts, name)
        [idle] = (each for each in experts._experts.values() if each is not expert)
        tensors = [*idle.model.parameters(), *(each.values for each in idle.parallel.ema.shards.values())]
        idle_bytes.extend(getattr(each, "_local_tensor", each).untyped_storage().nbytes() for each in tensors)
        return expert

    monkeypatch.setattr(Experts, "use", watched)
    in_turns = bench.train(settings)
    assert idle_bytes and not any(idle_bytes)

    start = Experts.__init__
    monkeypatch.setattr(Experts, "__init__", lambda experts, device: start(experts, torch.device("cpu")))
    side_by_side = bench.train(settings)
    assert any(idle_bytes)
    assert_same_run(in_turns, side_by_side, tolerance)
