"""TensorBoard and Weights & Biases."""

import io
import os
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import imageio.v3 as iio

from pipeline_lib.console import say
from pipeline_lib.errors import first_line
from pipeline_lib.media import probe
from pipeline_lib.media.read import read_all
from pipeline_lib.training.job import TrainingJob

_GIF_SIDE = 416
_WANDB_WAIT_S = 10  # Its own default is 90, for which every device would stand idle.


class Logger(Protocol):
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
        """As a GIF, which is all that it plays. torch's own `add_video` needs moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        frames, info, gif = read_all(path, _GIF_SIDE), probe(path), io.BytesIO()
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

        self._video, key = wandb.Video, job.run_folder.name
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
            say(f"Warning: Weights & Biases goes offline, as its server gave no run: {first_line(error)}")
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


LOGGERS: dict[str, Callable[[TrainingJob], Logger]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
