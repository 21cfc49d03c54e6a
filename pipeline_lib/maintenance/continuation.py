"""`reelmill continue`: set the keys with which a new run carries on from the last one."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline_lib.checkpoint.folders import RECORD, Checkpoint, Checkpoints
from pipeline_lib.checkpoint.init_from import InitSource
from pipeline_lib.checkpoint.lineage import Lineage, StepChoice, find_run, read_record
from pipeline_lib.checkpoint.step_log import known_log, log_md5
from pipeline_lib.config.edit import with_changes
from pipeline_lib.config.load import ParamsError, flattened, read_params
from pipeline_lib.config.schema import Params
from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import partial_path, publish
from pipeline_lib.maintenance.inventory import checkpoint_folders, run_folders
from pipeline_lib.preflight import store_of
from pipeline_lib.project import Project
from pipeline_lib.store import Store
from pipeline_lib.utils.dvc_files import locked_outputs, read_lock

_LOG = "outputs/train/log.csv"
_FALSE_START = 0.25  # of an earlier run's steps
_MORE_STEPS = 0.25  # of those that a finished run has taken


def prepare_continuation(root: Path, run: str | None, step: StepChoice, more_steps: int | None) -> None:
    """Write the keys into params.yaml. It stays as it is if training could not go on with them."""
    path = root / "params.yaml"
    params, _ = read_params(path)  # Its problems are reported below, unless the new keys solve them.
    store = store_of(root)
    run_folder = find_run(run, root, store.runs) if run else _last_run(root, store)
    if not Checkpoints(run_folder).steps():
        raise ReelmillError(f"{run} is no run with a checkpoint. `reelmill store` lists the runs.")
    lineage = Lineage.of(run_folder)
    source = InitSource.find(str(lineage.choose(step, lineage.checkpoints())), root, store)
    assert source.checkpoint
    changes = _keys(params, source, source.checkpoint, store, more_steps)

    draft = partial_path(path)
    try:
        draft.write_bytes(with_changes(path.read_bytes(), changes))
        try:
            Project.load(draft, root)
        except ParamsError as error:
            problems = str(error).partition("\n")[2]
            afresh = "remove the train.init_ keys and run `dvc repro`" if params.train.init_from else "run `dvc repro`"
            raise ReelmillError(
                f"the run {run_folder.name} cannot go on with these params, and params.yaml is unchanged:\n"
                f"{problems}\nCorrect them. To train from the start instead, {afresh}."
            ) from error
        publish(draft, path.resolve())
    finally:
        draft.unlink(missing_ok=True)
    steps = changes["train.steps"]
    say(f"Going on from step {source.checkpoint.step:,} of the run {run_folder.name}, to step {steps:,}.")
    say(f"Set in params.yaml: {', '.join(changes)}")


def _keys(
    params: Params, source: InitSource, checkpoint: Checkpoint, store: Store, more_steps: int | None
) -> dict[str, Any]:
    train = params.train
    settings = checkpoint.meta["settings"]
    steps = train.steps
    if more_steps or steps <= checkpoint.step:
        steps = checkpoint.step + (more_steps or math.ceil(_MORE_STEPS * checkpoint.step))
    folder = source.folder.resolve()
    is_in_store = folder.is_relative_to(store.runs.resolve())
    changes = {
        "train.steps": steps,
        "train.init_from": (folder.relative_to(store.runs.resolve()) if is_in_store else folder).as_posix(),
        "train.init_optimizer": train.optimizer.can_take_state_of(settings["train.optimizer.name"]),
        "train.init_ema": train.ema.enabled and source.has_ema,
        "train.init_step": True,
    }
    return changes | _same_videos(params, settings, read_record(folder.parent).get("automatic", {}))


def _same_videos(params: Params, settings: dict[str, Any], automatic: dict[str, Any]) -> dict[str, Any]:
    """Keys that keep the validation videos' prompts and size, which new footage would change, so that they compare."""
    now = flattened(params.model_dump(mode="json"))
    causes = {"prompts": "data.trigger"} | dict.fromkeys(("frames", "height", "width"), "buckets.")
    changes = {}
    for key in sorted(causes.keys() & automatic.keys()):
        related = [name for name in now if name == f"evaluate.{key}" or name.startswith(causes[key])]
        if all(now[name] == settings.get(name, now[name]) for name in related):
            changes[f"evaluate.{key}"] = automatic[key]
    return changes


def _last_run(root: Path, store: Store) -> Path:
    """The store may be shared, so the run that started last there can be another project's, or an experiment's."""
    found = list(_own_runs(root, store))
    if not found:
        if any(map(_newest_step, run_folders(store))):
            cause = "it is not known which of the store's runs was this project's last"
            raise ReelmillError(f"{cause}. `reelmill store` lists them; name one: reelmill continue RUN")
        raise ReelmillError(f"{store.runs} has no run with a checkpoint to go on from. Run `dvc repro`.")
    last = max(found, key=_started)
    step = _newest_step(last)
    newest = Checkpoint.read(Checkpoints(last).folder_of(step))
    # A run that was stopped on reading that it starts afresh is not the one to go on from.
    replaced = store.run_folder(Path(str(read_record(last).get("instead_of"))).name)
    first = Lineage.of(last).first_step
    if newest and not newest.meta["final"] and step - first <= _FALSE_START * (_newest_step(replaced) - first):
        say(f"Passing over the run {last.name}, which was a restart and was stopped at step {step:,}.")
        return replaced
    return last


def _own_runs(root: Path, store: Store) -> Iterator[Path]:
    """Those whose log is in dvc.lock, or is part of the one in outputs/."""
    locked_md5 = locked_outputs(read_lock(root)).get(_LOG)
    own_log = (root / _LOG).read_text("utf-8", "replace") if (root / _LOG).is_file() else ""
    for run_folder in run_folders(store):
        for log in map(known_log, checkpoint_folders(run_folder)):
            rows = log.partition("\n")[2]
            if rows and (log_md5(log) == locked_md5 or f"\n{rows}" in own_log):
                yield run_folder
                break


def _newest_step(run_folder: Path) -> int:
    return max(Checkpoints(run_folder).steps(), default=0)


def _started(run_folder: Path) -> float:
    record = run_folder / RECORD
    return record.stat().st_mtime if record.is_file() else 0
