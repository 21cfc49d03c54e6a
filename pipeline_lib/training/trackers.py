"""Experiment trackers: TensorBoard and Weights & Biases.

A thread of the launching process follows a run's files, has its validation videos decoded, and passes all on. It is no
part of any rank, so it costs the steps nothing, and a tracker that fails stops only itself.
"""

import io
import os
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from operator import methodcaller
from pathlib import Path
from typing import Protocol

import imageio.v3 as iio

from pipeline_lib.console import say, warn
from pipeline_lib.errors import first_line
from pipeline_lib.media import probe
from pipeline_lib.media.read import read_all
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.training.validation_videos import ValidationVideos

_GIF_SIDE = 416
_WANDB_WAIT_S = 10  # Its own default is 90, for which every device would stand idle.


class Tracker(Protocol):
    def numbers(self, step: int, values: dict[str, float]) -> None: ...

    def video(self, step: int, name: str, prompt: str, path: Path) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, job: TrainingJob) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps that were lost with a killed run are hidden.
        self._writer = SummaryWriter(job.run_folder / "tensorboard", purge_step=job.steps_done + 1, flush_secs=10)
        say(f"TensorBoard: tensorboard --logdir {job.run_folder.parent}")

    def numbers(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def video(self, step: int, name: str, prompt: str, path: Path) -> None:
        """Log a video as a GIF, which is all that TensorBoard plays. torch's own `add_video` needs moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        frames = read_all(path, _GIF_SIDE)
        info = probe(path)
        gif = io.BytesIO()
        iio.imwrite(gif, frames, extension=".gif", is_batch=True, duration=1000 * info.duration / info.frames, loop=0)
        image = Summary.Image(height=frames.shape[1], width=frames.shape[2], encoded_image_string=gif.getvalue())
        assert self._writer.file_writer
        self._writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=name, image=image)]), step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, job: TrainingJob) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._video = wandb.Video
        key = job.run_folder.name
        wait_s = float(os.environ.get("WANDB_INIT_TIMEOUT") or _WANDB_WAIT_S)
        start = partial(
            wandb.init,
            project=os.environ.get("WANDB_PROJECT", "reelmill"),
            name=os.environ.get("WANDB_NAME") or os.environ.get("DVC_EXP_NAME") or key[:8],
            id=key,
            resume="allow",
            dir=job.run_folder,
            config=job.labels["settings"],
            settings=wandb.Settings(silent=True, console="off", login_timeout=1, init_timeout=wait_s),
        )
        try:
            self._run = start()
        except (wandb.errors.CommError, TimeoutError) as error:
            warn(f"Weights & Biases goes offline, as its server gave no run: {first_line(error)}")
            wandb.teardown(exit_code=0)  # Or its service would hold the id for the run that failed.
            self._run = start(mode="offline")
        self._run.define_metric("*", step_metric="step")  # Its own steps may never go back, and a resume does.
        if self._run.offline:
            folder = shlex.quote(str(Path(self._run.dir).parent))
            say(f"Weights & Biases: offline. To upload the run later: wandb sync {folder}")
        else:
            say(f"Weights & Biases: {self._run.url}")

    def numbers(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def video(self, step: int, name: str, prompt: str, path: Path) -> None:
        self._run.log({name: self._video(str(path), caption=prompt, format="mp4"), "step": step})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[TrainingJob], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


_SECONDS = 3


class _Tail:
    """The rows that a CSV file of steps gains."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0
        self._file_id = path.stat().st_ino if path.exists() else None
        self._last_line = b""

    def rows(self) -> Iterator[dict[str, float]]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            header = file.readline()
            names = header.decode().strip().split(",")
            file_id = os.fstat(file.fileno()).st_ino
            was_trimmed = file_id != self._file_id
            start = len(header) if was_trimmed else max(self._offset, len(header))
            file.seek(start)
            lines = file.read().rpartition(b"\n")[0]
            self._offset = start + len(lines)
            self._file_id = file_id
            if was_trimmed and self._last_line:
                lines = lines.rpartition(self._last_line)[2]
            for line in filter(None, lines.splitlines()):
                self._last_line = line
                with suppress(ValueError):
                    yield dict(zip(names, map(float, line.split(b",")), strict=True))


class _RunFollower:
    def __init__(self, job: TrainingJob) -> None:
        self._job = job
        self.videos = ValidationVideos(job.params, job.model, job.run_folder)
        self._decoder: BaseProcess | None = None
        job.log_file.unlink(missing_ok=True)
        self._tails = {"train": _Tail(job.log_file), "speed": _Tail(job.run_folder / "logs/speed-0.csv")}
        self._told: set[object] = {*job.history.losses, *(each["mp4"] for each in self.videos.decoded())}
        self._tried: list[Path] = []
        self._trackers: dict[str, Tracker] = {}
        for name in job.params.runtime.loggers:
            with self._forgiving(name):
                self._trackers[name] = TRACKERS[name](job)

    def follow(self, ended: threading.Event) -> None:
        while not ended.wait(_SECONDS):
            pending = self.videos.pending()
            if set(pending) - set(self._tried) and not (self._decoder and self._decoder.is_alive()):
                self._decoder = self.videos.start_decoding()
                self._tried = pending
            self.log()
        if self._decoder:
            self._decoder.kill()
            self._decoder.join()

    def log(self) -> None:
        if not self._trackers:
            return
        for send in self._news():
            for name, tracker in list(self._trackers.items()):
                with self._forgiving(name):
                    send(tracker)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._forgiving(name):
                tracker.close()

    def _news(self) -> Iterator[Callable[[Tracker], None]]:
        for group, tail in self._tails.items():
            for row in tail.rows():
                if (step := int(row.pop("step"))) > self._job.steps_done:
                    yield methodcaller("numbers", step, {f"{group}/{name}": value for name, value in row.items()})
        for step, loss in self._job.history.losses.items():
            if step not in self._told:
                self._told.add(step)
                losses = {"loss": loss} | self._job.history.parts.get(step, {})
                yield methodcaller("numbers", step, {f"held_out/{name}": each for name, each in losses.items()})
        for each in self.videos.decoded():
            if (path := each["mp4"]) not in self._told:
                self._told.add(path)
                yield methodcaller(
                    "video", each["step"], f"samples/{path.stem.partition('-')[2]}", each["prompt"], path
                )

    @contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its service may be down, or its user not logged in.
            self._trackers.pop(name, None)
            warn(f"training goes on without runtime.{name}, which failed: {first_line(error)}")


@contextmanager
def tracking(job: TrainingJob) -> Iterator[None]:
    """Log the run to its trackers. Enter it before claiming devices, since the last videos are decoded on one."""
    follower = _RunFollower(job)
    ended = threading.Event()
    thread = threading.Thread(target=follower.follow, args=(ended,), daemon=True)
    thread.start()
    try:
        try:
            yield
        finally:
            ended.set()
            thread.join()
        follower.videos.decode_the_rest()
    finally:
        follower.log()
        follower.close()
