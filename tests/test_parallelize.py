"""`parallelize` with models and optimizers that are not ours, on real processes, against plain torch."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel import Ulysses, parallelize
from pipeline_lib.parallel.launcher import launch

CPU = torch.device("cpu")
PLUGINS = ["ddp", "fsdp2", "zero1", "zero2"]
STEPS, MAX_NORM, DECAY = 4, 0.5, 0.2
OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.1, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True),
    "nadam": lambda groups: torch.optim.NAdam(groups, lr=0.01, eps=1e-4),  # whose state has two scalars
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=0.1, initial_accumulator_value=0.3),  # and this at once
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.01),  # and this, rows and columns
}


class Awkward(nn.Module):
    """Tied, frozen, unused, scalar and channels-last weights, one smaller than the group, and a buffer that counts."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
        self.blocks[1].weight = self.blocks[0].weight
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(5, 1)
        self.register_buffer("offset", torch.randn(5))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        x = self.conv(x).flatten(1) + self.offset
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(self.frozen(x)) * self.gain


def build(optimizer_name, seed=0):
    torch.manual_seed(seed)
    model = Awkward()
    own = [*model.head.parameters()]
    others = [each for each in model.parameters() if not any(each is one for one in own)]
    optimizer = OPTIMIZERS[optimizer_name]([{"params": others}, {"params": own, "lr": 0.03}])
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def loss_of(model, step, part):
    """It calls the model twice."""
    x = torch.randn(4, 3, 2, 2, generator=torch.Generator().manual_seed(10 * step + part))
    return (model(x) - model(-x) - x.sum((1, 2, 3))[:, None]).square().mean()


def with_plain_torch(optimizer_name):
    model, optimizer, schedule = build(optimizer_name)
    ema, log = copy.deepcopy(model), []
    for step in range(1, STEPS + 1):
        loss = sum(loss_of(model, step, part) for part in range(6)) / 6
        loss.backward()
        for each in model.unused.parameters():
            each.grad = torch.zeros_like(each)
        log.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 1 - min(DECAY, step / (step + 9)))
    model.updates += STEPS
    ema.updates += STEPS
    return {"raw": dict(model.state_dict()), "ema": dict(ema.state_dict()), "log": log}


def train(plugin, optimizer_name, until, load=None, save=None, always_sync=False):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    model, optimizer, schedule = build(optimizer_name, seed=rank)  # Only the first rank's weights count.
    parallel = parallelize(model, optimizer, plugin, max_grad_norm=MAX_NORM, ema_decay=DECAY)
    state = parallel.load(load) if load else {"log": [], "best": float("inf")}
    parts = range(parallel.dp_rank, 6, parallel.dp_size)
    for step in range(len(state["log"]) + 1, until + 1):
        for part in parts:
            parallel.backward(loss_of(model, step, part) / len(parts), sync=always_sync or part == parts[-1])
        result = parallel.step()
        schedule.step()
        model.updates += 1
        state["log"].append([result.loss, result.grad_norm])
    if save:
        parallel.save(save, state)
    return {"raw": parallel.state_dict(), "ema": parallel.state_dict(ema=True), "log": state["log"]}


def train_all(worker, runs):
    with worker.process_group():
        return [train(**run) for run in runs]


def on_ranks(ranks, runs):
    first, *others = launch(train_all, [runs] * ranks, [CPU] * ranks)
    for other in others:
        assert_close(other, first, atol=0, rtol=0)
    return first


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_process_is_plain_torch_and_resumes_exactly(name, tmp_path):
    expected = with_plain_torch(name)
    assert min(norm for _, norm in expected["log"]) > MAX_NORM
    assert_close(unbroken := train("single", name, STEPS), expected, atol=1e-5, rtol=0)
    for until in (0, 2):
        train("single", name, until, save=tmp_path / "last")
        assert_close(train("single", name, STEPS, load=tmp_path / "last"), unbroken, atol=0, rtol=0)


def test_every_plugin_is_plain_torch_and_loads_every_others_checkpoint_on_another_number_of_ranks(tmp_path):
    names = list(OPTIMIZERS)[:4]
    pairs = [(plugin, name) for plugin in PLUGINS for name in names] + [("ddp", "adafactor")]
    halves = [{"plugin": plugin, "optimizer_name": name, "until": 2} for plugin, name in pairs]
    on_ranks(2, [run | {"save": tmp_path / str(number)} for number, run in enumerate(halves)])

    # Each saver meets each loader, with one optimizer or another.
    loaders = [PLUGINS[(number // 4 + number) % 4] for number in range(16)] + ["ddp"]
    rests = [
        run | {"plugin": loader, "until": STEPS, "load": tmp_path / str(number)}
        for number, (run, loader) in enumerate(zip(halves, loaders, strict=True))
    ]
    assert len({(saver, loader) for (saver, _), loader in zip(pairs, loaders, strict=True)}) == 16
    rests += [{"plugin": plugin, "optimizer_name": "sgd", "until": STEPS, "always_sync": True} for plugin in PLUGINS]
    expected = {name: with_plain_torch(name) for name in OPTIMIZERS}
    assert_close(on_ranks(3, rests), [expected[run["optimizer_name"]] for run in rests], atol=1e-5, rtol=0)
    alone = train("single", "adamw", STEPS, load=tmp_path / "4")
    assert_close(alone, with_plain_torch("adamw"), atol=1e-5, rtol=0)


def attend_in_parts(worker, cases):
    with worker.process_group():
        ulysses = Ulysses(worker.world_size)
        for heads, tokens in cases:
            torch.manual_seed(0)
            inputs = torch.randn(3, 2, tokens, heads, 4, requires_grad=True)
            mask = torch.rand(2, 1, 1, tokens) < 0.7
            mask[..., 0] = True
            whole = functional.scaled_dot_product_attention(*inputs.transpose(2, 3), mask).transpose(1, 2)
            parts = (ulysses.split(each).transpose(1, 2) for each in inputs)
            shared = ulysses.gather(ulysses.attention(*parts, tokens, mask).transpose(1, 2), tokens)
            assert_close(shared, whole)
            expected, found = (torch.autograd.grad(each.square().sum(), inputs)[0] for each in (whole, shared))
            assert_close(worker.all_reduce_sum(found) / worker.world_size, expected)
        with pytest.raises(ValueError, match="must divide the number of processes"):
            Ulysses(2)
        with pytest.raises(ValueError, match="needs whole tensors"):
            parallelize(*build("adafactor")[:2], "zero1")
        with pytest.raises(ValueError, match="runs one process"):
            parallelize(*build("sgd")[:2], "single")
    return len(cases)


def test_ulysses_attention_is_torchs_for_any_heads_and_tokens_with_a_mask():
    cases = [(heads, tokens) for heads in (1, 4, 6) for tokens in (1, 5, 9)]
    assert launch(attend_in_parts, [cases] * 3, [CPU] * 3) == [9] * 3


def test_extra_comes_back_as_it_was_given(tmp_path):
    model, optimizer, _ = build("sgd")
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])  # Its state has numbers for keys.
    parallel = parallelize(model, optimizer, "single")
    parallel.save(tmp_path / "last", {"schedule": schedule.state_dict(), "rng": torch.get_rng_state()})
    extra = parallel.load(tmp_path / "last")
    assert extra["schedule"] == schedule.state_dict()
    assert torch.equal(extra["rng"], torch.get_rng_state())


def train_gan(plugin):
    """Its blocks have layers without weights, and the generator's loss also reaches the discriminator."""
    torch.manual_seed(0)
    generator = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0), 2, enable_nested_tensor=False)
    discriminator = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    first = parallelize(generator, torch.optim.SGD(generator.parameters(), 0.1), plugin, ema_decay=0.5)
    optimizer = torch.optim.SGD(discriminator.parameters(), 0.1)
    second = parallelize(discriminator, optimizer, plugin, blocks=list(discriminator))
    for _ in range(3):
        noise, real = torch.randn(2, 3, 2, 4)
        first.backward(-discriminator(generator(noise)).tanh().mean())
        first.step()
        with pytest.raises(ZeroDivisionError), first.ema_weights():
            raise ZeroDivisionError
        second.zero_grad()
        second.backward((discriminator(generator(noise).detach()) - discriminator(real)).tanh().mean())
        second.step()
    if "zero" in plugin:
        with pytest.raises(ValueError, match="before parallelize"):
            discriminator.load_state_dict(second.state_dict())
    return first.state_dict(), second.state_dict(), first.state_dict(ema=True)


def train_gans(worker, plugins):
    with worker.process_group():
        return [train_gan(plugin) for plugin in plugins]


def test_two_models_train_against_each_other_under_every_plugin_despite_errors_under_the_ema():
    expected = train_gan("single")
    assert not torch.equal(expected[0]["layers.0.linear1.weight"], expected[2]["layers.0.linear1.weight"])
    found, _ = launch(train_gans, [PLUGINS] * 2, [CPU] * 2)
    assert_close(dict(zip(PLUGINS, found, strict=True)), dict.fromkeys(PLUGINS, expected), atol=1e-5, rtol=0)


def test_an_error_under_the_ema_gives_the_weights_back_and_a_weight_stays_frozen():
    model, optimizer, _ = build("sgd")
    parallel = parallelize(model, optimizer, "single", ema_decay=0.5)
    parallel.backward(loss_of(model, 0, 0))
    parallel.step()
    before = parallel.state_dict()
    with pytest.raises(ZeroDivisionError), parallel.ema_weights():
        raise ZeroDivisionError
    assert_close(parallel.state_dict(), before, atol=0, rtol=0)

    model.frozen.requires_grad_(True)
    parallel.backward(loss_of(model, 0, 0))
    with pytest.raises(ValueError, match=r"frozen\.weight was frozen"):
        parallel.step()


def test_a_step_that_is_not_finite_changes_nothing():
    model, optimizer, _ = build("adamw")
    parallel, before = parallelize(model, optimizer, "single"), copy.deepcopy(model.state_dict())
    parallel.backward(loss_of(model, 0, 0) * torch.inf)
    assert not parallel.step().updated
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    parallel.backward(loss_of(model, 0, 0))
    assert parallel.step().updated


def test_mistakes_are_named_and_nothing_is_lost(tmp_path):
    model, optimizer, _ = build("adamw")
    for arguments, message in [
        ((model, optimizer, "zero3"), "no plugin 'zero3'"),
        ((model, optimizer, "ddp"), "init_process_group"),
        ((Awkward(), optimizer, "single"), "no parameter of the model"),
        ((Awkward().bfloat16(), None, "single"), "Keep trainable weights in fp32"),
        ((model, torch.optim.LBFGS(model.parameters()), "single"), "needs a closure"),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize(*arguments)

    parallel = parallelize(model, optimizer, "single")
    parallel.backward(loss_of(model, 0, 0), sync=False)
    with pytest.raises(ValueError, match="sync=True"):
        parallel.step()
    parallel.backward(loss_of(model, 0, 1))
    parallel.step()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ReelmillError, match="something other than a checkpoint"):
        parallel.save(tmp_path)
    with pytest.raises(ValueError, match="extra may hold only"):
        parallel.save(tmp_path / "last", {"path": tmp_path})
    with pytest.raises(ReelmillError, match="is no checkpoint"):
        parallel.load(tmp_path / "last")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

    parallel.save(tmp_path / "last")
    with pytest.raises(ReelmillError, match="state of AdamW"):
        parallelize(*build("sgd")[:2], "single").load(tmp_path / "last")
    with pytest.raises(ReelmillError, match="does not fit this model"):
        parallelize(nn.Linear(2, 2), None, "single").load(tmp_path / "last")
    [shard] = (tmp_path / "last").glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(ReelmillError, match="damaged"):
        parallel.load(tmp_path / "last")


IMPORTING = """
import logging, os, sys, threading, psutil, torch
state = lambda: (dict(os.environ), threading.active_count(), psutil.Process().children(), logging.root.handlers[:])
before = state()
from pipeline_lib.sampling import BucketBatchSampler
from pipeline_lib.conditioning import MaskGenerator, Degrader, masked_loss
from pipeline_lib.parallel import parallelize, Ulysses
from pipeline_lib.training import LatentDataset
assert state() == before and not torch.distributed.is_initialized()
assert not {"colossalai", "diffusers", "transformers", "dvc"} & sys.modules.keys()
from pipeline_lib.console import warn
logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
warn("of something")
"""


def test_importing_the_library_starts_nothing_and_it_prints_through_logging():
    done = subprocess.run([sys.executable, "-c", IMPORTING], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("", "pipeline_lib WARNING of something\n")
