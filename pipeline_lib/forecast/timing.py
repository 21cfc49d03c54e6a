"""Hours, from a trial on this machine: the real code at the real shapes, with random weights and a few layers."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from pipeline_lib.forecast.resources import Resources
from pipeline_lib.forecast.workload import Shape
from pipeline_lib.media import MediaError
from pipeline_lib.media.read import read_window
from pipeline_lib.memory.encoding import batch_size
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.optimizations.policy import CheckpointPolicy, WeightPlacement
from pipeline_lib.models.precision import allow_tf32, encoding_dtype, training_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.vae import tiled
from pipeline_lib.parallel.device_stats import flop_limit
from pipeline_lib.parallel.devices import free_gpu_memory
from pipeline_lib.training.data import Batch, dummy_batch
from pipeline_lib.training.loss import add_noise, mse_loss
from pipeline_lib.training.model_setup import parallelize_for_training
from pipeline_lib.training.validation_videos import videos_during_training
from pipeline_lib.utils.hardware import decoder_processes, usable_cores
from pipeline_lib.window import Window

Item = TypeVar("Item")

_LAYERS = 4
_SHAPES_TIMED = 6
_WINDOWS_DECODED = 8
_LONGEST_CALL_S = 3  # at the device's limit. A longer one is timed on fewer frames.
_TIMED_FOR_S = 0.6
_READ_BYTES_PER_S = 1e9
_DECODER_START_S = 1.0
_COMPILING_AGAIN_S = 8  # what the trial has put in the cache


class TimingRun:
    def __init__(
        self, resources: Resources, device: torch.device, start_s: float, source_folder: Callable[[str], Path]
    ) -> None:
        """`start_s` is what a stage takes to import the model libraries."""
        self._resources = resources
        self._workload = resources.workload
        self._params = resources.workload.params
        self._spec = resources.workload.model.spec
        self._family = open_family(resources.workload.model)
        self._device = device
        self._start_s = start_s
        self._source_folder = source_folder
        self._threads = torch.get_num_threads()
        self._limit = 0.0  # FLOPs a second
        self._warming_s = 0.0

    def extraction_s(self) -> float:
        params = self._params
        videos = self._workload.videos
        processes, local_world_size = self._resources.machine.processes(params, self._workload.windows.total())
        dtype = self._prepare(local_world_size, encoding_dtype(params.extract.precision, self._device), tf32=False)
        texts = self._text_s(dtype) * self._workload.captions.distinct
        free_gpu_memory()
        vae = self._family.with_random_weights(_LAYERS).vae(self._device, dtype)
        pixels = {shape: math.prod(shape) for shape in videos}
        total_pixels = sum(pixels[shape] * videos[shape] for shape in videos)
        vae.optimize(params.runtime.tuned, total_pixels * self._spec.vae_flops / processes)
        encode = tiled(vae.encode, params.extract.tile, self._spec.spatial_compression)

        def timed(shape: Shape) -> float:
            frames = self._affordable(shape[0], lambda frames: frames * shape[1] * shape[2] * self._spec.vae_flops)
            together = batch_size(shape, self._device.type)
            clips = torch.randint(256, (together, frames, *shape[1:], 3), dtype=torch.uint8)
            batches = math.ceil(videos[shape] / together)
            return self._seconds(lambda: encode(clips).cpu()) * batches / videos[shape] * shape[0] / frames

        each_s = _for_all(videos, pixels, timed)
        encoding = sum(each_s[shape] * number for shape, number in videos.items())
        decoding = self._decoding_s()
        decoders = decoder_processes(params.runtime.workers, local_world_size)
        if self._device.type == "cuda":
            both = max(encoding, decoding / decoders)
        else:
            both = encoding + decoding * local_world_size / usable_cores()
        loading = self._resources.extraction_bytes / _READ_BYTES_PER_S + _DECODER_START_S
        return self._start_s + self._warming_s + loading + (texts + both) / processes

    def training_s(self) -> float:
        params = self._params
        resources = self._resources
        spec = self._spec
        dtype = self._prepare(
            resources.local_world_size, training_dtype(params.train.precision, self._device), params.train.tf32
        )
        steps = self._workload.steps(resources.processes // params.runtime.sp_size)
        passes = Counter(each for step in steps for share in step for each in share)
        flops = {each: each.samples * spec.flops(*each[1:]) for each in passes}
        pass_s = dict.fromkeys(passes, 0.0)
        update_s = 0.0
        is_affordable = max(flops.values()) <= _LONGEST_CALL_S * self._limit and not resources.swapped
        is_whole = (
            is_affordable
            and not resources.plan.footprint.plugin.shards_optimizer
            and all(each["fits"] for each in resources.buckets)
        )
        depths = {spec.layers: 1.0} if is_whole else _depths(spec.layers, spec.fewest_layers)
        for layers, weight in depths.items():
            each_s, updating = self._train(layers, dtype, passes, flops)
            for shape in passes:
                pass_s[shape] += weight * each_s[shape]
            update_s += weight * updating
            free_gpu_memory()
        step_s = statistics.fmean(max(sum(map(pass_s.__getitem__, share)) for share in step) for step in steps)
        if resources.plan.footprint.plugin.shards_optimizer:
            update_s /= resources.processes
        total_s = sum(pass_s[each] * passes[each] for each in passes)
        total_flops = sum(flops[each] * passes[each] for each in passes)
        validation = total_s / total_flops * self._validation_flops() / resources.processes
        training = params.train.steps * (step_s / params.runtime.sp_size + update_s)
        loading = resources.plan.footprint.experts * resources.plan.footprint.weights() / _READ_BYTES_PER_S
        return self._start_s + self._warming_s + loading + training + validation + resources.switching_s

    def _train(
        self, layers: int, dtype: torch.dtype, passes: Mapping[BatchShape, int], flops: Mapping[BatchShape, float]
    ) -> tuple[dict[BatchShape, float], float]:
        """The seconds of each pass and of an update, with this many blocks."""
        train = self._params.train
        plan = self._resources.plan
        spec = self._spec
        share = layers / spec.layers
        denoiser = self._family.with_random_weights(layers).denoiser(
            self._device, dtype, train.adapter, 0, WeightPlacement(train.fp8)
        )
        denoiser.optimize(compiled=plan.footprint.compiled, checkpointed=True)
        parallel = parallelize_for_training(denoiser, self._params, "single", self._device)

        def run(shape: BatchShape, ready: Batch | None) -> None:
            batch = add_noise(ready or dummy_batch(spec, shape), self._family.noise_schedule, self._device)
            parallel.backward(mse_loss(denoiser, batch).sum())

        def timed(shape: BatchShape) -> float:
            checkpointing = plan.checkpointing(shape, self._resources.swapped)
            keep_all = round(checkpointing.keep_all * share)
            both = round((checkpointing.keep_all + checkpointing.keep_attention) * share)
            denoiser.checkpointing = CheckpointPolicy(keep_all, both - keep_all, round(checkpointing.offloaded * share))
            frames = self._affordable(
                shape.frames, lambda frames: share * shape.samples * spec.flops(frames, *shape[2:])
            )
            shorter = shape._replace(frames=frames)
            # A CPU also makes each batch's noise, which a GPU's host does meanwhile.
            ready = dummy_batch(spec, shorter).pinned(self._device) if self._device.type == "cuda" else None
            return self._seconds(partial(run, shorter, ready)) * spec.flops(*shape[1:]) / spec.flops(*shorter[1:])

        def update() -> None:
            # The least of backward passes, since a step must follow one. The other weights get gradients of zero.
            parallel.backward(next(iter(denoiser.trainable().values())).sum())
            parallel.step()

        return _for_all(passes, flops, timed), self._seconds(update)

    def _validation_flops(self) -> float:
        """The FLOPs of the validation losses and videos. A forward pass counts as a third of a training pass."""
        params = self._params
        samples = self._workload.samples
        every = params.runtime.evaluate_every
        rows = samples.filter(samples.has("split", "holdout") & samples.has("choice", 0)).read(
            ["frames", "height", "width"]
        )
        times = math.ceil(params.train.steps / every) if every and every < params.train.steps else 0
        once = sum(self._spec.flops(*row) for row in rows[: params.evaluate.loss_samples].to_numpy().tolist())
        videos = videos_during_training(params, self._spec, samples.assign(status="ok", latent_key=""))
        passes = params.train.steps // (params.runtime.sample_every or 1) * params.evaluate.steps
        if self._spec.cfg_scale(params.evaluate.guidance) > 1:
            passes *= 2  # CFG also runs the negative prompt.
        generation = passes * sum(self._spec.flops(*each.shape) for each in videos)
        levels = params.evaluate.loss_timesteps * len(self._spec.trained_experts)
        return (times * levels * once + generation) / 3

    def _text_s(self, dtype: torch.dtype) -> float:
        captions = self._workload.captions
        component = self._workload.model.components.get("text_encoder")
        usual = captions.read[int(abs(captions.tokens - captions.tokens.mean()).argmin())]
        config = (component.config.get("text_config") or component.config) if component else {"num_layers": 1}
        depths = _depths(config.get("num_layers") or config.get("num_hidden_layers", 12))
        encoders = (
            (self._family.with_random_weights(each).text_encoder(self._device, dtype), weight)
            for each, weight in depths.items()
        )
        return max(0, sum(weight * self._seconds(partial(each.encode, usual)) for each, weight in encoders))

    def _decoding_s(self) -> float:
        """The seconds to decode all windows on one core."""
        samples = self._workload.samples
        seconds = []
        drawn = np.random.default_rng(0).choice(len(samples), min(len(samples), _WINDOWS_DECODED), replace=False)
        for row in samples.take(drawn).read().itertuples():
            with suppress(MediaError):
                started = time.perf_counter()
                read_window(self._source_folder(row.source) / row.path, Window.of(row))
                seconds.append(time.perf_counter() - started)
        return statistics.fmean(seconds[1:] or seconds or [0]) * self._workload.windows.total()

    def _prepare(self, local_world_size: int, dtype: torch.dtype, tf32: bool) -> torch.dtype:
        """Set this process up like a worker of the stage that is timed."""
        allow_tf32(tf32)
        torch.set_num_threads(max(1, min(self._threads, usable_cores() // local_world_size)))
        self._limit = flop_limit(self._device, dtype, seconds=0.1)
        self._warming_s = 0.0
        return dtype

    def _affordable(self, frames: int, flops: Callable[[int], float]) -> int:
        step = self._spec.frame_multiple
        while frames > step + 1 and flops(frames) > _LONGEST_CALL_S * self._limit:
            frames -= step
        return frames

    def _seconds(self, run: Callable[[], object]) -> float:
        """The median time of `run`. The first call's extra time, spent compiling, counts once as warm-up."""
        seconds: list[float] = []
        while len(seconds) < 3 or (sum(seconds[1:]) < _TIMED_FOR_S and len(seconds) < 20):
            started = time.perf_counter()
            run()
            torch.get_device_module(self._device).synchronize()
            seconds.append(time.perf_counter() - started)
        usual = statistics.median(seconds[1:])
        self._warming_s += min(max(0, seconds[0] - usual), _COMPILING_AGAIN_S)
        return usual


def _depths(layers: int, fewest: int = 1) -> dict[int, float]:
    """The depths to time, and the weights of their times in that of the whole model: a line through both."""
    beyond = (layers - fewest) / (_LAYERS - fewest)
    return {layers: 1} if layers <= _LAYERS else {fewest: 1 - beyond, _LAYERS: beyond}


def _for_all(
    numbers: Mapping[Item, float], costs: Mapping[Item, float], timed: Callable[[Item], float]
) -> dict[Item, float]:
    """Time the items that cost most in total, and scale the others' times from the nearest timed one."""
    most = sorted(numbers, key=lambda each: -numbers[each] * costs[each])[:_SHAPES_TIMED]
    known = {each: timed(each) for each in most}
    nearest = {each: min(known, key=lambda other: abs(math.log(costs[other] / costs[each]))) for each in numbers}
    return {each: known[other] * costs[each] / costs[other] for each, other in nearest.items()} | known
