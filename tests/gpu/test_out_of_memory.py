"""A step that runs out of GPU memory is taken again with less room, and gives the same result."""

import re
from itertools import count

import pytest
import torch

from pipeline_lib.errors import ReelmillError
from pipeline_lib.training.trainer import Trainer
from tests.support.training import LORA, assert_same_run, on

ONE_GPU = on("single", 1) | {"train.precision": "fp32"}


@pytest.fixture
def fail_in(monkeypatch):
    """Let the GPU run out of memory halfway through some backward passes, which are counted from 1."""

    def arrange(passes):
        numbers, accumulate = count(1), Trainer.accumulate_gradients

        def fail(gradient):
            if next(numbers) in passes:
                torch.empty(2**50, dtype=torch.uint8, device="cuda")

        def accumulate_and_fail(trainer, data):
            # By then the last block has its gradients, and the first has none.
            weights = list(trainer.model.trainable().values())
            with weights[len(weights) // 2].register_hook(fail):
                return accumulate(trainer, data)

        monkeypatch.setattr(Trainer, "accumulate_gradients", accumulate_and_fail)

    return arrange


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
def test_the_step_is_taken_again_and_the_run_says_so(bench, method, fail_in, tolerance, capsys):
    expected = bench.train(ONE_GPU | method)
    fail_in({5})  # the second pass of the second step
    assert_same_run(expected, bench.train(ONE_GPU | method), tolerance)
    [said] = [line for line in capsys.readouterr().out.splitlines() if "ran out" in line]
    assert re.search(r"Step 2 ran out of GPU memory in the bucket .* gradient checkpointing .* step again", said)


def test_blocks_are_swapped_in_mid_run_when_nothing_else_is_left(bench, fail_in, tolerance, capsys):
    settings = ONE_GPU | LORA | {"runtime.offload_activations": True}
    expected = bench.train(settings)
    fail_in({5})
    assert_same_run(expected, bench.train(settings), tolerance)
    assert re.search(r"Step 2 ran out .* 2 of 2 blocks swapped", capsys.readouterr().out)


def test_when_nothing_helps_it_stops_and_names_the_bucket_and_the_keys(bench, fail_in):
    fail_in(range(5, 1000))
    with pytest.raises(ReelmillError, match=r"the GPU ran out of memory in the bucket .*buckets\.table"):
        bench.train(ONE_GPU | LORA)
