"""What each way of saving memory saves, and what it costs in time and accuracy."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from pipeline_lib.bench.cases import StepCase, VaeCase
from pipeline_lib.bench.step import dummy_inputs, optimized_denoiser, way_of
from pipeline_lib.bench.timing import Setting, Timing, Way, compare, held_bytes, largest_error
from pipeline_lib.bench.vae import dummy_pixels, exact_moments
from pipeline_lib.models.optimizations.policy import CheckpointPolicy, WeightPlacement
from pipeline_lib.models.vae import tiled
from pipeline_lib.parallel.devices import free_gpu_memory, usable_bytes

_MOST_REPEATS = 3  # A step of 14 billion weights takes seconds.
_WHOLE_BYTES = 45 * 2**30  # for a step with nothing saved


def bench_frugal_step(case: StepCase, setting: Setting, compiled: bool = True) -> Iterator[Timing]:
    """One model at a time. The first that fits the device is the baseline."""
    setting, spec, [shape] = replace(setting, repeats=min(setting.repeats, _MOST_REPEATS)), case.spec, case.shapes
    inputs, layers = dummy_inputs(spec, shape, setting.device), spec.layers
    paths = {
        "all on the device": (WeightPlacement(), CheckpointPolicy()),
        "fp8, offloaded": (WeightPlacement(fp8=True), CheckpointPolicy(offloaded=layers)),
        "the same, half swapped": (WeightPlacement(fp8=True, swapped=layers // 2), CheckpointPolicy(offloaded=layers)),
    }
    if setting.device.type == "cuda" and usable_bytes(setting.device) < _WHOLE_BYTES:
        del paths["all on the device"]
    first: tuple[Timing, Tensor] | None = None
    for name, (placement, checkpointing) in paths.items():
        denoiser = optimized_denoiser(case, setting, compiled, placement)
        way = way_of(name, denoiser, checkpointing, inputs)
        gradients = way.run()  # After which the blocks are where they are between steps.
        way = way_of(name, denoiser, checkpointing, inputs)
        [timing] = compare(case.work("step", shape), [way], setting, spec.flops(*shape))
        baseline, expected = first = first or (timing, gradients)
        error = largest_error(gradients, expected)
        yield replace(timing, speedup=baseline.median_ms / timing.median_ms, error=error)
        del denoiser, way
        free_gpu_memory()


def bench_tiles(case: VaeCase, setting: Setting) -> Iterator[Timing]:
    """Of frames half as high and wide again as the case's."""
    [(_, height, width)], vae = case.shapes, case.model(setting.device, setting.dtype)
    shape, side = (9, 3 * height // 2, 3 * width // 2), height // 32 * 32
    pixels, codec = dummy_pixels(shape, setting.device), case.vae_class(vae)
    codec.optimize("auto", flops=0)
    ways = [
        Way("whole frames", lambda: codec.encode(pixels), held_bytes(vae)),
        Way(f"tiles of {side}", lambda: tiled(codec.encode, side, 8)(pixels), held_bytes(vae)),
    ]
    yield from compare(case.work("VAE", shape), ways, setting, exact_moments(case, pixels)[1])
