"""Write checkpoints in the background, while training goes on."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed

from pipeline_lib.checkpoint.dcp import ShardReader, write_shards
from pipeline_lib.checkpoint.folders import LOG, LORA_FOLDER, Checkpoints
from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.checkpoint.weights import Shapes
from pipeline_lib.fileio import remove, write_text
from pipeline_lib.inference.manifest import ExportManifest
from pipeline_lib.models.lora.files import write_lora
from pipeline_lib.parallel.readback import HostCopies
from pipeline_lib.parallel.worker import COLLECTIVE_TIMEOUT, Worker
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.utils.hashing import file_sha256

_SECONDS_AFTER_AN_ERROR = 10


@dataclass(frozen=True)
class Snapshot:
    shards: Iterable[tuple[str, FlatShard]]  # live, and copied as they come
    meta: dict[str, Any]
    log: str


class Checkpointer:
    """Every rank has one, and calls `save` at the same steps. At most one checkpoint is on its way at a time."""

    def __init__(self, job: TrainingJob, worker: Worker, sharded: bool) -> None:
        self._job, self._checkpoints, self._worker, self._sharded = job, Checkpoints(job.run_folder), worker, sharded
        # A group of its own, since its messages would otherwise cross those of the training steps.
        alone = worker.world_size == 1
        self._group: Any = None if alone else torch.distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._copies = HostCopies(worker.device)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def save(self, snapshot: Snapshot) -> None:
        """On a GPU the tensors are still on their way to the host when it returns; see `before_weights_change`."""
        self.wait()
        copies: FlatShards = {}
        for number, (key, shard) in enumerate(snapshot.shards):
            # Where all ranks hold all tensors, they take turns.
            if len(shard.values) and (self._sharded or number % self._worker.world_size == self._worker.rank):
                copies[key] = shard.with_values(self._copies.start(shard.values))
        self._thread = threading.Thread(target=self._try_to_write, args=(copies, snapshot), daemon=True)
        self._thread.start()

    def before_weights_change(self) -> None:
        """Or the optimizer's state. The passes of the next step only read them, and so run beside the copying."""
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

    def _try_to_write(self, shards: FlatShards, snapshot: Snapshot) -> None:
        try:
            self._copies.wait()
            self._write(shards, snapshot)
        except BaseException as error:
            self._error = error

    def _write(self, shards: FlatShards, snapshot: Snapshot) -> None:
        leads, step = self._worker.rank == 0, snapshot.meta["step"]
        partial = self._from_first(self._checkpoints.begin(step) if leads else None)
        try:
            hashes = write_shards(shards, partial, self._group)
            reports = self._to_first((hashes, {key: shard.shape for key, shard in shards.items()}))
            if leads:
                write_text(partial / LOG, snapshot.log)
                files = {name: each for hashes, _ in reports for name, each in hashes.items()}
                files[LOG] = file_sha256(partial / LOG)
                shapes = {key: shape for _, shapes in reports for key, shape in shapes.items()}
                if self._job.exports_at(step):  # First, since a resume would not come back to this step.
                    export_lora_snapshot(self._job, step, partial, shapes)
                self._checkpoints.commit(partial, snapshot.meta | {"files": files, "shapes": shapes})
        finally:
            if leads:
                remove(partial)
        if leads:  # Older ones go only now that this one is safe.
            best = self._job.scores.worth_keeping(self._checkpoints.steps())
            self._checkpoints.prune(step, self._job.project.params.runtime.keep_checkpoints, spared=best)
        self._from_first(None)  # A rank that left earlier would have its launcher end the first, in mid-commit.

    def _from_first(self, value: Any) -> Any:
        box = [value]
        if self._group:
            torch.distributed.broadcast_object_list(box, 0, self._group)
        return box[0]

    def _to_first(self, value: Any) -> list[Any]:
        values = [value] * self._worker.world_size
        if self._group:
            torch.distributed.gather_object(value, values if self._worker.rank == 0 else None, 0, self._group)
        return values


def export_lora_snapshot(job: TrainingJob, step: int, shards: Path, shapes: Shapes) -> None:
    """From the shards of that step's checkpoint, the weights that `export` would take."""
    params, folder = job.project.params, job.run_folder / LORA_FOLDER
    saved = ShardReader(shards).part("ema/" if params.exports_ema else "raw/", shapes)
    weights = {name: torch.empty(shape) for name, shape in sorted(saved.shapes.items())}
    saved.fill({name: FlatShard.whole(each) for name, each in weights.items()})
    ExportManifest.of(job.project, job.identity, job.labels["data"]).write(folder)
    files = (folder / f"step-{step:09}{ending}.safetensors" for ending in ("", "-comfyui"))
    write_lora(weights, params.train.lora, job.project.model.spec, *files)
