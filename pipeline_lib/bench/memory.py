"""The VRAM that fp8, offloading, block swap and VAE tiling save, and what they cost in time and accuracy."""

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
    """Time a step with each memory setting, one model at a time. The first that fits the device is the baseline."""
    setting = replace(setting, repeats=min(setting.repeats, _MOST_REPEATS))
    spec = case.spec
    [shape] = case.shapes
    inputs = dummy_inputs(spec, shape, setting.device)
    layers = spec.layers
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
        if first is None:
            first = (timing, gradients)
        baseline, expected = first
        error = largest_error(gradients, expected)
        yield replace(timing, speedup=baseline.median_ms / timing.median_ms, error=error)
        del denoiser, way
        free_gpu_memory()


def bench_tiles(case: VaeCase, setting: Setting) -> Iterator[Timing]:
    """Time tiled encoding beside whole frames, which are half as high and wide again as the case's."""
    [(_, height, width)] = case.shapes
    model = case.model(setting.device, setting.dtype)
    shape = (9, 3 * height // 2, 3 * width // 2)
    side = height // 32 * 32
    pixels = dummy_pixels(shape, setting.device)
    vae = case.vae_class(model)
    vae.optimize("auto", flops=0)
    ways = [
        Way("whole frames", lambda: vae.encode(pixels), held_bytes(model)),
        Way(f"tiles of {side}", lambda: tiled(vae.encode, side, 8)(pixels), held_bytes(model)),
    ]
    yield from compare(case.work("VAE", shape), ways, setting, exact_moments(case, pixels)[1])
