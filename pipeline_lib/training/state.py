"""The model and optimizer of a run: built, saved and restored."""

from dataclasses import dataclass

import torch

from pipeline_lib.models.compiling import worth_compiling
from pipeline_lib.models.precision import allow_tf32, dtype_name, training_dtype
from pipeline_lib.models.protocols import Denoiser, Objective
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.launch import Worker
from pipeline_lib.sampling.steps import Position, StepStream
from pipeline_lib.training.checkpoints import Checkpoint, Checkpoints
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.training.optimizer import Optimizer
from pipeline_lib.training.weights import load_into, read_tensors, save_tensors

_SMALL_ACTIVATIONS_BYTES = 2**30


@dataclass
class TrainingState:
    denoiser: Denoiser
    objective: Objective
    optimizer: Optimizer
    description: str
    position: Position

    def save(self, job: TrainingJob, step: int, log_lines: list[str]) -> None:
        params = job.project.params
        moments, loss_scale = self.optimizer.state()
        meta = {"position": self.position._asdict(), "loss_scale": loss_scale, "code": job.code}
        final, keep = step == params.train.steps, params.runtime.keep_checkpoints
        with Checkpoints(job.run_folder).writing(step, meta, final, keep) as folder:
            save_tensors(self.denoiser.trainable(), folder / "raw")
            save_tensors(self.optimizer.ema, folder / "ema")
            save_tensors(moments, folder / "optimizer")
            (folder / "log.csv").write_bytes("".join(log_lines).encode())

    def restore(self, checkpoint: Checkpoint) -> None:
        load_into(self.denoiser.trainable(), checkpoint.folder / "raw")
        load_into(self.optimizer.ema, checkpoint.folder / "ema")
        self.optimizer.restore(dict(read_tensors(checkpoint.folder / "optimizer")), checkpoint.meta["loss_scale"])
        self.position = Position(**checkpoint.meta["position"])


def build_state(job: TrainingJob, worker: Worker) -> TrainingState:
    project = job.project
    train, family = project.params.train, open_family(project.model)
    allow_tf32(train.tf32)
    dtype = training_dtype(train.precision, worker.device)
    denoiser = family.denoiser(worker.device, dtype, train.adapter, project.params.seed)
    project.check_identity(job.identity)
    compiled, checkpointed = _choose_path(job, worker, dtype)
    denoiser.tune(compiled=compiled, checkpointed=checkpointed)

    trainable = denoiser.trainable()
    description = (
        f"{sum(each.numel() for each in trainable.values()):,} weights ({train.method}) in {dtype_name(dtype)}, "
        f"{'compiled' if compiled else 'stock'} blocks{', activation checkpointing' if checkpointed else ''}"
    )
    optimizer = Optimizer(trainable, train, loss_scaling=dtype == torch.float16)
    state = TrainingState(denoiser, family.objective, optimizer, description, Position())
    if job.resume:
        state.restore(job.resume)
    return state


def _choose_path(job: TrainingJob, worker: Worker, dtype: torch.dtype) -> tuple[bool, bool]:
    """Whether to compile and to checkpoint. By the whole run, so that a resume chooses the same."""
    params, spec = job.project.params, job.project.model.spec
    train, runtime = params.train, params.runtime
    stream = StepStream(job.rows, spec.flops, params.seed)
    flops = stream.costs(stream.epochs.batches(0)).mean() * train.batches_per_step * train.steps / worker.world_size
    compiled = worth_compiling(runtime.tuned, float(flops), worker.device)
    if runtime.activation_checkpointing != "auto":
        return compiled, runtime.activation_checkpointing
    tokens = max(
        spec.tokens(row.frames, row.height, row.width) * runtime.per_pass(row.batch_size)
        for row in stream.buckets.itertuples()
    )
    # A block keeps some thirty tensors of its width, and two of the feed-forward's, for the backward pass.
    kept_bytes = tokens * spec.layers * (30 * spec.width + 2 * spec.ffn_dim) * dtype.itemsize
    return compiled, kept_bytes > _SMALL_ACTIVATIONS_BYTES
