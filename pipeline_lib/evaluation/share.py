"""One rank's share of the held-out losses and the samples.

Ranks do not wait for each other, so no sample is too long. The exception is a model sharded by `fsdp2`: then all
make the same number of passes, each a collective, and part before they decode.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from pipeline_lib.console import progress
from pipeline_lib.errors import ReelmillError
from pipeline_lib.evaluation.samples import Request, Samples
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.precision import encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import free_gpu_memory
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.training.held_out import HeldOut, Turns
from pipeline_lib.training.model import placed_model
from pipeline_lib.training.weights import load_into


@dataclass(frozen=True)
class EvaluationJob:
    project: Project
    identity: ModelIdentity
    held_out: HeldOut
    samples: Samples
    weights: Path
    folder: Path
    plugin: str


def evaluate_share(worker: Worker, job: EvaluationJob) -> np.ndarray:
    """Writes its samples, and returns the losses [base or trained, rows, levels], with zeros for those of others."""
    losses, generated = _run_transformer(worker, job)
    if generated:
        free_gpu_memory()
        dtype = encoding_dtype(job.project.params.extract.precision, worker.device)
        job.samples.write(generated, open_family(job.project.model).codec(worker.device, dtype), job.folder)
    return losses


def _run_transformer(worker: Worker, job: EvaluationJob) -> tuple[np.ndarray, dict[Request, Tensor]]:
    params, family, leads = job.project.params, open_family(job.project.model), worker.rank == 0
    with placed_model(job.project, job.identity, worker, job.plugin) as plugin:
        turns = Turns(worker.rank, worker.world_size, plugin.lock_step)

        def measure(label: str) -> np.ndarray:
            with progress(label, len(list(turns.take(job.held_out.passes))), counted=False, shown=leads) as bar:
                return job.held_out.losses(plugin.predict, family.objective, worker.device, turns, bar.update)

        base = measure("base loss")
        load_into(plugin.masters, job.weights)
        plugin.publish()
        losses = np.stack([base, measure("trained loss")])
        if not np.isfinite(losses).all():
            raise ReelmillError("the held-out loss is not finite. Lower train.optimizer.lr, or raise train.precision.")

        generated: dict[Request, Tensor] = {}
        batches = list(turns.take(job.samples.batches))
        with progress("samples", len(batches) * params.evaluate.steps, counted=False, shown=leads) as bar:
            for batch, counts in batches:
                latents = job.samples.generate(batch, plugin.predict, family, worker.device, bar.update)
                generated |= latents if counts else {}
    return losses, generated
