"""Train each recipe to one validation loss, and compare what that cost. docs/learning.md has the method."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from pipeline_lib.bench.learn.tasks import TUNE, Footage, cropped_footage, demo_footage
from pipeline_lib.bench.learn.training import Cost, Run
from pipeline_lib.config.load import flattened
from pipeline_lib.config.schema import Params
from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel.devices import claim_devices

Recipe = Mapping[str, Any]
"""Dotted keys and their values. One that is left out has its default, so the empty recipe is release 1's."""

TASKS = ("demo", "footage", "lora")
_LR = "train.optimizer.lr"
_LORA = {
    "train.method": "lora",
    "train.lora.rank": 8,
    "train.lora.alpha": 8,
    "train.lora.targets": ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"],
}
_LORA_SHARE = 3  # A LoRA gets this many times fewer steps.
# Of what a recipe may set. Another key would change the latents, the batch or the measure.
_RECIPE_KEYS = ("train.optimizer.", "train.schedule.", "train.timesteps.", "train.ema.decay", "model.scratch.init")


@dataclass(frozen=True)
class _Budget:
    steps: int  # the most that a run takes
    crops: int  # of a user's footage, to train on
    loss_samples: int  # the most in a validation split
    doublings: int  # the most, of a rate in its sweep


_BUDGET = _Budget(steps=Params().train.steps, crops=1500, loss_samples=32, doublings=6)
_REHEARSAL = _Budget(steps=6, crops=4, loss_samples=1, doublings=1)


@dataclass(frozen=True)
class LearnOptions:
    recipe: Recipe  # the demo's
    tasks: Sequence[str] = ()  # all that can run, if it is empty
    footage: Path | None = None
    variations: Sequence[Recipe] = ()  # of the recipe

    def __post_init__(self) -> None:
        if "footage" in self.tasks and not self.footage:
            raise ReelmillError("--task footage needs videos. Add --footage DIR.")
        if self.footage and not self.footage.is_dir():
            raise ReelmillError(f"there is no folder {self.footage} (--footage). Check the path.")
        if self.variations and set(self.tasks) == {"lora"}:
            raise ReelmillError("--vary changes the recipe for training from scratch. Add --task demo or footage.")
        for variation in self.variations:
            known = [key for key in flattened(Params().model_dump()) if key.startswith(_RECIPE_KEYS)]
            if others := [key for key in variation if key not in known]:
                allowed = ", ".join(key + "*" * key.endswith(".") for key in _RECIPE_KEYS)
                raise ReelmillError(f"--vary cannot change {others[0]}. It takes the keys {allowed}.")
            _params_of(variation)


@dataclass(frozen=True)
class Learned:
    """One recipe on one task. Each list has a value for each seed, which is None if that never reached the target."""

    task: str
    recipe: str
    settings: dict[str, Any]
    target: float
    steps: list[float | None]
    flops: list[float | None]
    seconds: list[float | None]
    # How many times as much a baseline needs, by the means over the seeds.
    steps_ratio: float | None  # release 1's recipe
    flops_ratio: float | None
    seconds_ratio: float | None
    adamw_steps_ratio: float | None  # the best AdamW


def bench_learning(folder: Path, options: LearnOptions, seeds: int, small: bool) -> Iterator[Learned]:
    tasks = [each for each in TASKS if each in options.tasks or not options.tasks]
    budget = _REHEARSAL if small else _BUDGET
    crops = None
    if options.footage and tasks != ["demo"]:
        crops = cropped_footage(folder / "footage", options.footage, budget.crops)
    elif not options.tasks:
        say("With --footage DIR, this also trains on your own videos.")
    demo = demo_footage(folder / "demo")  # Before the device is claimed, since extraction claims one too.

    recipe = {key: value for key, value in options.recipe.items() if key.startswith(_RECIPE_KEYS)}
    recipes = {"the demo's": recipe}
    for variation in options.variations:
        changes = " ".join(f"{key}={value}" for key, value in variation.items())
        recipes[f"  with {changes}"] = recipe | dict(variation)

    with claim_devices(1, most=1) as [device], ExitStack() as runs:
        if "demo" in tasks:
            yield from _Task("demo", demo, budget, device, runs).compare(recipes, seeds)
        # The LoRA goes from the user's footage to the demo. Without any, it learns the demo's other two directions.
        is_sideways = demo.latents["path"].str.contains("left|right")
        first = _Task("footage", crops or demo.only(is_sideways), budget, device, runs)
        if "footage" in tasks and crops:
            yield from first.compare(recipes, seeds)
        if "lora" in tasks:
            base = first.run({}, seed=0)  # AdamW trains it, as it did the published models.
            base.train_to(budget.steps)
            second = demo if crops else demo.only(~is_sideways)
            shorter = replace(budget, steps=budget.steps // _LORA_SHARE)
            task = _Task("lora", second, shorter, device, runs, base.weights())
            muon = task.at_best_rate({"train.optimizer.name": "muon"})
            yield from task.compare({f"Muon at {muon[_LR]:g}": muon}, seeds)


@dataclass
class _Task:
    """Footage and a budget. A run is kept, so that one which the sweep began goes on, and none is made twice."""

    name: str
    footage: Footage
    budget: _Budget
    device: torch.device
    open_runs: ExitStack
    base: dict[str, Tensor] | None = None
    runs: dict[str, Run] = field(default_factory=dict)

    def run(self, recipe: Recipe, seed: int) -> Run:
        common = {"train.steps": self.budget.steps, "evaluate.loss_samples": self.budget.loss_samples, "seed": seed}
        params = _params_of({**recipe, **common, **(_LORA if self.base else {})})
        key = params.model_dump_json()
        if key not in self.runs:
            self.runs[key] = self.open_runs.enter_context(closing(Run(self.footage, params, self.device, self.base)))
        return self.runs[key]

    def at_best_rate(self, recipe: Recipe) -> Recipe:
        """Double the default rate, or else halve it, while that lowers the tuning split's loss halfway through."""
        losses = {}

        def is_best(rate: float) -> bool:
            run = self.run({**recipe, _LR: rate}, seed=0)
            run.train_to(self.budget.steps // 2)
            losses[rate] = run.loss(TUNE)
            return losses[rate] == min(losses.values())

        first = Params().train.optimizer.lr
        is_best(first)
        for factor in (2, 0.5):
            for doublings in range(1, self.budget.doublings + 1):
                if not is_best(first * factor**doublings):
                    break
            if losses[first] > min(losses.values()):
                break
        tried = ", ".join(f"{rate:g}: {loss:.4f}" for rate, loss in sorted(losses.items()))
        say(f"({self.name}: the sweep of {_params_of(recipe).train.optimizer.name} found {tried})")
        return {**recipe, _LR: min(losses, key=losses.__getitem__)}

    def compare(self, recipes: Mapping[str, Recipe], seeds: int) -> Iterator[Learned]:
        """The target is the loss that release 1's recipe has reached on every seed by the end of the budget."""
        best_adamw = self.at_best_rate({})
        for seed in range(seeds):
            self.run({}, seed).train_to(self.budget.steps)
        target = max(self.run({}, seed).curve[-1][1] for seed in range(seeds))

        def costs_of(recipe: Recipe) -> list[Cost | None]:
            for seed in range(seeds):
                self.run(recipe, seed).train_to(self.budget.steps, target)
            return [self.run(recipe, seed).cost_of(target) for seed in range(seeds)]

        release = costs_of({})
        adamw = costs_of(best_adamw)
        for name, recipe in {"release 1": {}, f"AdamW at {best_adamw[_LR]:g}": best_adamw, **recipes}.items():
            costs = costs_of(recipe)
            yield Learned(
                task=self.name,
                recipe=name,
                settings=dict(recipe),
                target=target,
                steps=[each.steps if each else None for each in costs],
                flops=[each.flops if each else None for each in costs],
                seconds=[each.seconds if each else None for each in costs],
                steps_ratio=_ratio(release, costs, "steps"),
                flops_ratio=_ratio(release, costs, "flops"),
                seconds_ratio=_ratio(release, costs, "seconds"),
                adamw_steps_ratio=_ratio(adamw, costs, "steps"),
            )


def _params_of(recipe: Recipe) -> Params:
    tree: dict[str, Any] = {}
    for dotted, value in recipe.items():
        *parents, key = dotted.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    try:
        return Params.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[-1]  # Of a key that takes `auto` or a number, the last is about the number.
        key = next(each for each in recipe if ".".join(map(str, problem["loc"])).startswith(each))
        raise ReelmillError(
            f"--vary {key}: {problem['msg']}. Write a list as [0.9,0.99]; see docs/params.md."
        ) from error


def _ratio(baseline: list[Cost | None], costs: list[Cost | None], measure: str) -> float | None:
    if not all((*baseline, *costs)):
        return None
    theirs, ours = (statistics.mean(getattr(cost, measure) for cost in each) for each in (baseline, costs))
    return float(theirs / ours)
