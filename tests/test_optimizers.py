"""Each optimizer against its own library, on shards, and through a checkpoint."""

import bitsandbytes
import prodigyopt
import pytest
import torch
from torch.testing import assert_close

from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.config.schema import OptimizerConfig
from pipeline_lib.training.optimizers.base import make_optimizer
from tests.support.training import assert_same_run, log_of, on, weights_of

GO_ON, SKIP = torch.tensor(False), torch.tensor(True)
SHARED = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
PRODIGY = {
    "beta3": 0.7,
    "decouple": False,
    "use_bias_correction": True,
    "safeguard_warmup": True,
    "d0": 1e-3,
    "d_coef": 30.0,
    "growth_rate": 1.5,
    "slice_p": 3,
}
# Wide enough for moments in 8 bits, which small tensors do not get.
WIDE_LORA = {"train.method": "lora", "train.lora.rank": 350, "train.lora.alpha": 350, "train.lora.targets": ["to_v"]}
SETTINGS = {
    "adam": {"train.optimizer.name": "adam", "train.optimizer.weight_decay": 0.1},
    "adamw8bit": {"train.optimizer.name": "adamw8bit", "train.optimizer.weight_decay": 0.1} | WIDE_LORA,
    "prodigy": {"train.optimizer.name": "prodigy", "train.optimizer.lr": 1, "train.optimizer.prodigy.d0": 1e-4},
    "muon": {"train.optimizer.name": "muon", "train.optimizer.weight_decay": 0.1},
}


@pytest.mark.parametrize(
    ("settings", "library"),
    [
        ({"name": "adam"}, torch.optim.Adam),
        ({"name": "adamw"}, torch.optim.AdamW),
        ({"name": "adamw8bit"}, bitsandbytes.optim.AdamW8bit),
        ({"name": "adam8bit", "weight_decay": 0}, bitsandbytes.optim.Adam8bit),
        ({"name": "prodigy", "lr": 1}, prodigyopt.Prodigy),
        ({"name": "prodigy", "lr": 1, "prodigy": PRODIGY}, prodigyopt.Prodigy),
        ({"name": "prodigy", "lr": 1, "betas": (0, 0.9), "prodigy": {"d0": 1e-3}}, prodigyopt.Prodigy),
    ],
)
def test_each_optimizer_does_what_its_library_does_and_a_skipped_step_leaves_no_trace(settings, library):
    settings = SHARED | settings
    start, goal = torch.randn(2, 64, 80, generator=torch.Generator().manual_seed(0))
    ours, theirs = start.clone(), torch.nn.Parameter(start.clone())
    optimizer = make_optimizer(OptimizerConfig(**settings), {"a.weight": FlatShard.whole(ours)}, among_ranks=False)
    reference = library([theirs], **{key: settings[key] for key in SHARED}, **settings.get("prodigy", {}))
    # From a large d0 the weights soon swing about the goal, and then rounding alone sets two runs apart.
    for _ in range(5 if "prodigy" in settings else 20):
        optimizer.update([(ours - goal).flatten()], GO_ON)
        # A step that is skipped, which the library never sees.
        optimizer.update([torch.full([ours.numel()], torch.nan)], SKIP)
        optimizer.take_back()
        theirs.grad = theirs.detach() - goal
        reference.step()
    assert (ours - start).abs().mean() > 1e-3
    assert_close(ours, theirs.detach())


def test_adam_in_8_bits_adds_its_decay_to_the_gradient_as_adam_does():
    def after(name):
        weights = torch.ones(64, 80)
        optimizer = make_optimizer(
            OptimizerConfig(name=name, **SHARED), {"a.weight": FlatShard.whole(weights)}, among_ranks=False
        )
        optimizer.update([torch.zeros(weights.numel())], GO_ON)
        return weights.mean().item()

    assert [after("adam8bit"), after("adamw8bit")] == pytest.approx([after("adam"), after("adamw")])
    assert after("adam") < after("adamw") < 1


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["zero2", "fsdp2"])
@pytest.mark.parametrize(("name", "tolerance"), [("adam", 1e-4), ("adamw8bit", 2e-3), ("prodigy", 1e-4)])
def test_an_optimizer_on_shards_follows_one_process_and_resumes_anywhere(bench, name, tolerance, plugin):
    settings, sharded = SETTINGS[name], SETTINGS[name] | on(plugin, 2) | {"runtime.checkpoint_every": 3}
    alone, unbroken = bench.train(settings), bench.train(sharded)
    assert any("/scales-" in key for key in bench.meta()["shapes"]) == name.endswith("8bit")
    if name == "prodigy":
        assert bench.meta()["optimizer"]["scalars"]["d"] > 2e-4
    assert_same_run(alone, unbroken, tolerance)
    bench.lose_last_checkpoint()
    assert_same_run(unbroken, bench.train(sharded, fresh=False))
    bench.lose_last_checkpoint()
    assert_same_run(alone, bench.train(settings, fresh=False), tolerance)


def test_prodigy_on_every_nth_weight_takes_ddp_and_resumes(bench):
    settings = SETTINGS["prodigy"] | {"train.optimizer.prodigy.slice_p": 3, "runtime.checkpoint_every": 3}
    unbroken = bench.train(settings | {"runtime.processes": 2})
    bench.lose_last_checkpoint()
    assert_same_run(unbroken, bench.train(settings, fresh=False), 1e-4)


def test_the_average_warms_up_so_that_a_short_run_moves_it(bench):
    start = weights_of(bench.train({"train.steps": 1, "train.optimizer.lr": 1e-30}))["raw"]
    result = bench.train({"train.steps": 20})
    moved = {
        kind: sum((each - start[name]).square().sum() for name, each in weights.items()).sqrt()
        for kind, weights in weights_of(result).items()
    }
    assert len(log_of(result)) == 20
    assert 0.8 < moved["ema"] / moved["raw"] < 0.98
