"""Muon against torch's, and shared among ranks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.config import ParamsError
from pipeline_lib.config.schema import OptimizerConfig
from pipeline_lib.parallel.launcher import launch
from pipeline_lib.training.optimizers import muon
from pipeline_lib.training.optimizers.base import make_optimizer
from tests.support.training import LORA, assert_same_run, on

GO_ON, SKIP = torch.tensor(False), torch.tensor(True)
SETTINGS = OptimizerConfig(name="muon", lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
MUON = {"train.optimizer.name": "muon", "train.optimizer.weight_decay": 0.1, "runtime.checkpoint_every": 3}
MATRICES = {"a.weight": (24, 40), "b.weight": (40, 24), "c.weight": (24, 40), "conv.weight": (8, 3, 2, 2)}
SHAPES = MATRICES | {"tiny.weight": (1, 2), "a.bias": (24,), "table.weight": (5, 7)}
ORTHOGONALISED = [*MATRICES, "tiny.weight"]


def random_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def test_it_does_what_torchs_muon_and_adamw_do_and_a_skipped_step_leaves_no_trace():
    start, ours = random_tensors(0), random_tensors(0)
    theirs = {name: each.flatten(1) if name in MATRICES else each for name, each in random_tensors(0).items()}
    masters = {name: FlatShard.whole(each) for name, each in ours.items()}
    optimizer = make_optimizer(SETTINGS, masters, False, ORTHOGONALISED)
    rest = [{"params": theirs["a.bias"], "weight_decay": 0}, {"params": theirs["table.weight"], "weight_decay": 0.1}]
    references = [
        torch.optim.Muon([theirs[name] for name in ORTHOGONALISED], 0.01, 0.1, 0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.8, 0.9)),
    ]
    for step in range(1, 11):
        optimizer.update([each.flatten() for each in random_tensors(step).values()], GO_ON)
        optimizer.update([torch.full_like(each.values, torch.nan) for each in masters.values()], SKIP)
        optimizer.take_back()
        for name, gradient in random_tensors(step).items():
            theirs[name].grad = gradient.view_as(theirs[name])
        for each in references:
            each.step()
    for name, each in ours.items():  # torch's iterates in bf16.
        expected = theirs[name].view_as(each)
        assert (each - expected).norm() < 0.02 * (expected - start[name]).norm(), name


@given(st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 9000)), max_size=40), st.integers(1, 9))
def test_each_matrix_has_one_owner_and_the_ranks_have_like_work(shapes, ranks):
    matrices = {str(number): FlatShard(torch.empty(0), 0, shape) for number, shape in enumerate(shapes)}
    buckets = list(muon.deal(matrices, ranks))
    assert sorted(name for bucket in buckets for owned in bucket for name in owned) == sorted(matrices)
    for bucket in buckets:
        largest = max(each.whole_size for owned in bucket for each in owned.values())
        loads = [sum(each.whole_size for each in owned.values()) for owned in bucket]
        assert max(loads) - min(loads) <= largest
        assert max(loads) <= max(largest, muon.MUON_VALUES_AT_ONCE)


def three_steps(rank=0, ranks=1, is_sharded=False):
    """The shards that this rank holds after them, and how many matrices it orthogonalised in each."""

    def shard_of(tensor):
        size = -(-tensor.numel() // ranks) if is_sharded else tensor.numel()
        start = min(tensor.numel(), rank * size * is_sharded)
        return FlatShard(tensor.flatten()[start : start + size].clone(), start, tuple(tensor.shape), size)

    masters = {name: shard_of(each) for name, each in random_tensors(0).items()}
    counts = []
    orthogonalise = muon.orthogonalise
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "MUON_VALUES_AT_ONCE", 1000)  # two buckets, and a rank that owns nothing in the second
        patch.setattr(muon, "orthogonalise", lambda batch: counts.append(len(batch)) or orthogonalise(batch))
        optimizer = make_optimizer(SETTINGS, masters, is_sharded, ORTHOGONALISED)
        for step in (1, 2, 3):
            optimizer.update([shard_of(each).values for each in random_tensors(step).values()], GO_ON)
    return {name: (each.start, each.values.tolist()) for name, each in masters.items()}, sum(counts) / 3


def replicated_and_sharded(worker, _):
    with worker.process_group():
        return [three_steps(worker.rank, worker.world_size, is_sharded) for is_sharded in (False, True)]


def test_three_ranks_share_the_work_and_get_one_process_s_weights():
    expected, _ = three_steps()
    for results in zip(*launch(replicated_and_sharded, [None] * 3, [torch.device("cpu")] * 3), strict=True):
        assert [count for _, count in results] == [2, 2, 1]
        for shards, _ in results:
            for name, (start, values) in shards.items():
                assert values == pytest.approx(expected[name][1][start : start + len(values)], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "layouts"),
    [({}, [("zero2", 2), ("ddp", 2), ("fsdp2-seq", 2, 2)]), (LORA, [("fsdp2", 2), ("zero1", 2), ("zero2-seq", 2, 2)])],
    ids=["full", "lora"],
)
def test_a_run_that_changes_its_plugin_at_each_resume_ends_as_on_one_process(bench, method, layouts):
    settings = MUON | method
    alone = bench.train(settings | {"train.steps": 8})
    kinds = {key.rpartition("/")[2] for key in bench.meta()["shapes"] if key.startswith("optimizer/")}
    assert kinds == ({"momentum"} if method else {"momentum", "exp_avg", "exp_avg_sq"})
    bench.lose_last_checkpoint()
    assert_same_run(alone, bench.train(settings | {"train.steps": 8}, fresh=False))

    bench.forget()
    for number, layout in enumerate([*layouts, ("single", 1)], 1):
        mixed = bench.train(settings | on(*layout) | {"train.steps": 2 * number}, fresh=False)
    assert_same_run(alone, mixed, 1e-4)


def test_adamw_s_state_is_not_taken_for_muon_s(bench):
    bench.train({"train.steps": 1})
    start = {"train.init_from": str(bench.checkpoints()[-1]), "train.init_optimizer": True}
    with pytest.raises(ParamsError, match="muon cannot take over the state of adamw"):
        bench.project(MUON | start)
