"""Whole stages, beside the model's own part in them."""

import shutil
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from pipeline_lib.bench.cases import Shape, Size, case_for
from pipeline_lib.bench.project import made_up_project
from pipeline_lib.bench.step import dummy_inputs, stepper
from pipeline_lib.bench.timing import Comparison, Setting, in_turns, medians_in_turns
from pipeline_lib.bench.vae import dummy_pixels
from pipeline_lib.console import silenced
from pipeline_lib.extraction.extract import extract
from pipeline_lib.memory.plan import run_flops
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.precision import encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import free_gpu_memory
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.sampling.steps import StepStream
from pipeline_lib.training.memory_manager import MemoryManager
from pipeline_lib.training.run import train

_CLIPS = {Size.PUBLISHED: 96, Size.REDUCED: 24, Size.TINY: 3}
_STEPS = {Size.PUBLISHED: (5, 40), Size.REDUCED: (1, 5), Size.TINY: (1, 1)}  # in each round: to warm up, and timed
_ROUNDS = 2


def bench_extract(folder: Path, setting: Setting) -> Comparison:
    """Time extraction into an empty store, with loading the models and starting the decoders, but not compiling."""
    with silenced():
        shape = case_for("vae", setting.size).shapes[0]
        project, samples = made_up_project(folder / "extract", setting, shape, _CLIPS[setting.size])
        vae = open_family(project.model).vae(setting.device, encoding_dtype("auto", setting.device))
        vae.optimize(project.params.runtime.tuned, flops=0)
        alone = partial(vae.encode, dummy_pixels(_shape_of(samples), setting.device))
        extract(project, samples[:2])
        for subfolder in ("latents", "text"):
            shutil.rmtree(project.store.folder / subfolder)
        before = in_turns(2 + setting.repeats, alone)[0][0][2:]
        [seconds], _ = medians_in_turns(1, lambda: extract(replace(project), samples))
        after = in_turns(setting.repeats, alone)[0][0]
    work = f"extract, {len(samples)} clips of {'×'.join(map(str, _shape_of(samples)))}"
    return Comparison(work, seconds, "our VAE alone", len(samples) * statistics.median(before + after))


def bench_loop(folder: Path, setting: Setting) -> Comparison:
    """In turns: the real trainer goes on for some steps, and then as many bare ones run on a batch that is ready."""
    warm_steps, steps = _STEPS[setting.size]
    loop_s = bare_s = 0.0
    with silenced():
        shape = case_for("step", setting.size).shapes[0]  # the short one, where the loop's own time shows the most
        project, samples = made_up_project(folder / "loop", setting, shape, clips=4)
        latents, identity = extract(project, samples)
        for turn in range(1, _ROUNDS + 1):
            longer = project.params.train.model_copy(update={"steps": turn * (warm_steps + steps)})
            project = replace(project, params=project.params.model_copy(update={"train": longer}))
            train(project, latents, identity, project.root / "outputs")
            [log] = project.store.runs.glob("*/logs/speed-0.csv")
            loop_s += pd.read_csv(log)["seconds"].tail(steps).sum()
            bare_s += _bare_seconds(project, latents, setting)
    work = f"training loop, {_ROUNDS * steps} steps of {'×'.join(map(str, _shape_of(samples)))}"
    return Comparison(work, loop_s, "our bare step", bare_s)


def _bare_seconds(project: Project, latents: pd.DataFrame, setting: Setting) -> float:
    """Time bare steps, with the blocks run as the trainer runs them. The host waits only at the end."""
    device = setting.device
    spec = project.model.spec
    shape = _shape_of(latents)
    warm_steps, steps = _STEPS[setting.size]
    free_gpu_memory()
    stream = StepStream(latents, spec.flops, 0)
    memory = MemoryManager(project.params, spec, Worker(0, 1, device), stream, run_flops(stream, project.params))
    denoiser = open_family(project.model).denoiser(
        device, setting.dtype, project.params.train.lora, 0, memory.placement
    )
    denoiser.optimize(compiled=memory.compiled, checkpointed=True)
    denoiser.checkpointing = memory.checkpointing(BatchShape(1, *shape))
    step = partial(stepper(denoiser, list(denoiser.trainable().values())), *dummy_inputs(spec, shape, device))
    in_turns(warm_steps, step)
    started = time.perf_counter()
    for _ in range(steps):
        step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def _shape_of(rows: pd.DataFrame) -> Shape:
    frames, height, width = rows[["frames", "height", "width"]].iloc[0].tolist()
    return frames, height, width
