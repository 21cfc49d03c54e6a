"""The presets at their published sizes, with nothing computed: the bytes that the simulated GPU is asked for."""

from contextlib import nullcontext

import numpy as np
import pytest

from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.memory.plan import GIB
from tests.simulated_gpu.allocator import CachingAllocator, OutOfMemory, in_any_order
from tests.simulated_gpu.dry_run import real_inductor
from tests.support.real_sizes import dry_training, preset_project

pytestmark = pytest.mark.simulated

EVERY_LAYER = {"train.lora.targets": ["to_q", "to_k", "to_v", "to_out.0", "proj", "net.2"]}
# A preset, its card's GiB, and more settings.
CASES = {name: (name, 80 if name == "multi-node" else 24, {}) for name in PRESETS if name != "demo"} | {
    "wan-1.3b on every layer": ("wan-1.3b", 24, EVERY_LAYER),
    "wan-14b in fp8": ("wan-14b", 24, {"train.fp8": True}),
    "wan-14b on 80 GB": ("wan-14b", 80, {}),
}


def run_case(name, folder, compiled):
    preset, gib, settings = CASES[name]
    project = preset_project(folder, preset, settings | {"runtime.tuned": compiled})
    with real_inductor() if compiled else nullcontext():
        return dry_training(project, gib, processes=16 if preset == "multi-node" else 1)


def replay_mixed_steps(run, gib, expandable):
    """A hundred of them, where CUDA itself and the display take a GiB of the card."""
    start, *steps, _ = in_any_order([run.start, *(each.trace for each in run.buckets), run.end])
    allocator = CachingAllocator((gib - 1) * GIB, expandable)
    allocator.replay(start)
    for number in np.random.default_rng(0).integers(len(steps), size=100):
        allocator.replay(steps[number])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_each_bucket_peaks_within_its_plan_and_mixed_steps_fit(name, compiled, tmp_path):
    run = run_case(name, tmp_path, compiled)
    print(*run.buckets, sep="\n")
    assert run.is_compiled == compiled
    for bucket in run.buckets:
        assert bucket.peak_bytes <= bucket.planned_bytes <= run.room_bytes, str(bucket)
        assert bucket.forecast_bytes == pytest.approx(bucket.peak_bytes, rel=0.1), str(bucket)
    replay_mixed_steps(run, CASES[name][1], expandable=True)


def test_with_fixed_segments_they_would_not_fit(tmp_path):
    with pytest.raises(OutOfMemory):
        replay_mixed_steps(run_case("wan-1.3b", tmp_path, compiled=False), 24, expandable=False)
