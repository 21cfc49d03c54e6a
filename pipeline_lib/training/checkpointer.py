"""Save a run's checkpoints in the background while training goes on, and restore the state that it starts from."""

import functools
import threading
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed

from pipeline_lib.checkpoint.dcp import ShardReader, broadcast_from_first, write_checkpoint_shards
from pipeline_lib.checkpoint.folders import (
    LOG,
    LORA_FOLDER,
    SAMPLED_FOLDER,
    Checkpoints,
    commit_checkpoint,
    sampled_weights_bytes,
)
from pipeline_lib.checkpoint.shard import FlatShard, FlatShards, Shapes
from pipeline_lib.checkpoint.step_log import write_log
from pipeline_lib.checkpoint.weights import OfExpert, write_weights
from pipeline_lib.console import say
from pipeline_lib.fileio import remove
from pipeline_lib.inference.manifest import ExportManifest
from pipeline_lib.models.lora.load import fill_from_lora_file
from pipeline_lib.models.lora.save import write_lora
from pipeline_lib.parallel.readback import HostCopies
from pipeline_lib.parallel.worker import COLLECTIVE_TIMEOUT
from pipeline_lib.sampling.steps import Position
from pipeline_lib.training.experts import Expert, Experts
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.utils.hashing import file_sha256

_SECONDS_AFTER_AN_ERROR = 10
_INIT_FROM_FIX = "Give train.init_from a run of the same model, train.method and train.lora."


def restore(job: TrainingJob, expert: Expert) -> Position:
    """Resume from the run's last checkpoint, or else take what `train.init_from` names. Returns where the data is."""
    train = job.params.train
    source = job.init_from and job.init_from.of_expert(expert.name)
    parallel = expert.parallel
    restore_from = functools.partial(parallel.restore, expert=expert.name)
    if job.resume:
        restore_from(job.resume.folder, job.resume, "Change train.run_tag.", ema=True, optimizer=True)
        return Position(**job.resume.meta["position"])
    if source and source.lora_file:
        for shards in filter(None, (parallel.masters, parallel.ema.shards)):
            fill_from_lora_file(shards, source.lora_file, train.lora, job.model.spec)
        parallel.plugin.sync_params()
    elif source:
        restore_from(
            source.folder, source.checkpoint, _INIT_FROM_FIX, ema=train.init_ema, optimizer=train.init_optimizer
        )
    if job.continues:  # Its samples may be others, so a new epoch begins.
        return Position(**job.continues.meta["position"]).at_a_new_epoch()
    return Position()


class Checkpointer:
    """Every rank has one, and calls `save` at the same steps. At most one checkpoint is on its way at a time."""

    def __init__(self, job: TrainingJob, experts: Experts) -> None:
        parallel = experts.current.parallel
        self._job = job
        self._experts = experts
        self._is_first = parallel.dims.rank == 0
        self._checkpoints = Checkpoints(job.run_folder)
        self._keeps_sampled_weights = sampled_weights_bytes(job.params, experts.weights) > 0
        if (
            job.videos
            and job.params.runtime.keep_sampled_weights == "auto"
            and not self._keeps_sampled_weights
            and self._is_first
        ):
            say("The weights of the steps with videos are too large to keep unasked (runtime.keep_sampled_weights).")
        self._group: Any = None
        if parallel.dims.world_size > 1:  # Its own, since its messages would otherwise cross those of the steps.
            self._group = torch.distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._copies = HostCopies(parallel.device)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def save(self, step: int, position: Position, log: str) -> None:
        """On a GPU the tensors are still on their way to the host when it returns; see `before_weights_change`."""
        self.wait()
        meta = {
            "step": step,
            "final": step == self._job.params.train.steps,
            "position": position._asdict(),
            "optimizer": self._experts.optimizer_meta(),
        }
        copies = {
            key: shard.with_values(self._copies.start(shard.values))
            for expert in self._experts.each()
            for key, shard in expert.parallel.own_checkpoint_shards(expert.prefix)
        }
        arguments = copies, meta | self._job.labels, log
        self._thread = threading.Thread(target=self._try_to_write, args=arguments, daemon=True)
        self._thread.start()

    def before_weights_change(self) -> None:
        """Call it before the weights or the optimizer's state are written to. Passes only read them, and need not."""
        self._copies.before_change()

    def check(self) -> None:
        """Raise the error of a checkpoint that could not be written."""
        if self._error:
            raise self._error

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.wait()
        elif self._thread:  # What is on its way is good, but it may be waiting for a dead rank.
            self._thread.join(_SECONDS_AFTER_AN_ERROR if self._group else None)

    def _try_to_write(self, shards: FlatShards, meta: dict[str, Any], log: str) -> None:
        try:
            self._copies.wait()
            self._write(shards, meta, log)
        except BaseException as error:
            self._error = error

    def _write(self, shards: FlatShards, meta: dict[str, Any], log: str) -> None:
        is_first = self._is_first
        step = meta["step"]
        partial = broadcast_from_first(self._checkpoints.begin(step) if is_first else None, self._group)
        try:
            contents = write_checkpoint_shards(shards, partial, self._group)
            if is_first:
                meta = meta | {"log_parts": write_log(log, partial, self._job.run_folder)}
                contents["files"][LOG] = file_sha256(partial / LOG)
                if self._job.exports_at(step):  # First, since a resume would not come back to this step.
                    self._export_lora_snapshot(step, partial, contents["shapes"])
                if self._job.generates_at(step) and self._keeps_sampled_weights:
                    self._save_sampled_weights(partial, meta, contents["shapes"])
                commit_checkpoint(partial, self._checkpoints.folder_of(step), meta | contents)
        finally:
            if is_first:
                remove(partial)
        if is_first:  # Older ones go only now that this one is safe.
            best = self._job.history.worth_keeping(self._checkpoints.steps())
            self._checkpoints.prune(step, self._job.params.runtime.keep_checkpoints, spared=best)
        # A rank that left earlier would have its launcher end the first, in mid-commit.
        broadcast_from_first(None, self._group)

    def _save_sampled_weights(self, checkpoint: Path, meta: dict[str, Any], shapes: Shapes) -> None:
        """The weights that this step's validation videos are generated with. They outlast the checkpoint."""
        kind = "ema" if self._job.params.exports_ema else "raw"
        saved = ShardReader(checkpoint).part(f"{kind}/", shapes)
        steps = Checkpoints(self._job.run_folder / SAMPLED_FOLDER)
        partial = self._checkpoints.begin(meta["step"])  # There, the next start clears away what a kill leaves.
        try:
            write_weights(saved.shapes, saved.fill, partial / kind)
            files = {f"{kind}/{path.name}": file_sha256(path) for path in sorted((partial / kind).iterdir())}
            steps.folder_of(meta["step"]).parent.mkdir(exist_ok=True)
            commit_checkpoint(partial, steps.folder_of(meta["step"]), meta | {"files": files, "weights_only": kind})
        finally:
            remove(partial)

    def _export_lora_snapshot(self, step: int, checkpoint: Path, shapes: Shapes) -> None:
        """LoRA files that are ready to use and never deleted, of the weights that `export` would take."""
        job = self._job
        of_all = ShardReader(checkpoint).part("ema/" if job.params.exports_ema else "raw/", shapes)
        for expert, model in job.model.experts.items():
            folder = job.run_folder / LORA_FOLDER / expert
            saved = OfExpert(of_all, expert)
            weights = {name: torch.empty(shape) for name, shape in sorted(saved.shapes.items())}
            saved.fill({name: FlatShard.whole(each) for name, each in weights.items()})
            ExportManifest.of(job.params, model, job.identity.of_expert(expert), job.labels["data"]).write(folder)
            for_diffusers = folder / f"step-{step:09}.safetensors"
            for_comfy = folder / f"step-{step:09}-comfyui.safetensors"
            write_lora(weights, job.params.train.lora, model.spec, for_diffusers, for_comfy)
