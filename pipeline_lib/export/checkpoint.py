"""Export any kept checkpoint or sampled step, under the params that it was trained with."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline_lib.checkpoint.folders import META, SAMPLED_FOLDER, Checkpoint, Checkpoints
from pipeline_lib.checkpoint.lineage import Lineage, StepChoice, find_run
from pipeline_lib.checkpoint.weights import SavedState
from pipeline_lib.config import Params, load_params
from pipeline_lib.config.schema import Export
from pipeline_lib.console import say
from pipeline_lib.errors import KeyProblem, ReelmillError
from pipeline_lib.export.write import Trained, write_export
from pipeline_lib.fileio import user_path
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.models.locate import locate
from pipeline_lib.project import Project
from pipeline_lib.store import Store
from pipeline_lib.tables import LATENTS, open_table, usable_rows
from pipeline_lib.training.run_key import RunKey


def export_checkpoint(root: Path, run: str | None, step: StepChoice, settings: Export, folder: Path | None) -> None:
    """`root` is the project's folder. Without a `run`, that of its params; without a `step`, its newest."""
    current = load_params(root / "params.yaml")
    checkpoint = _find(root, Store(user_path(current.runtime.store, root)), run, step)
    project, identity = _project(root, current, checkpoint, settings)
    saved = SavedState.open(checkpoint.folder, checkpoint)
    kind = "ema" if settings.weights != "raw" and saved.ema.shapes else "raw"
    if checkpoint.weights_only and settings.weights not in ("auto", checkpoint.weights_only):
        cause = f"of step {checkpoint.step} only the {checkpoint.weights_only} weights are kept, which its videos show"
        raise ReelmillError(f"{cause}. Leave out --weights.")
    if settings.weights not in ("auto", kind):
        raise ReelmillError(f"{checkpoint.folder} has no EMA. Leave out --weights.")
    run_folder = checkpoint.folder.parents[1 if checkpoint.weights_only else 0]
    folder = folder or root / "outputs/exports" / f"{run_folder.name[:8]}-{checkpoint.step}-{kind}"
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ReelmillError(f"{folder} is not an empty folder. Delete it, or give another --output.")
    say(f"Exporting {checkpoint.folder}")
    tensors = saved.ema if kind == "ema" else saved.raw
    trained = Trained(tensors, checkpoint.folder, kind, checkpoint.step, checkpoint.meta.get("data"))
    write_export(project, identity, trained, folder.absolute())


def _find(root: Path, store: Store, run: str | None, step: StepChoice) -> Checkpoint:
    run = run or _own_run(root)
    folder = find_run(run, root, store.runs)
    if (folder / META).exists():
        if step is None:
            return _read_verified(folder)
        folder = folder.parents[1] if folder.parent.name == SAMPLED_FOLDER else folder.parent
    if not Checkpoints(folder).steps():
        raise ReelmillError(f"{run} is no run with a checkpoint. Run `dvc repro`, or name a folder in {store.runs}.")
    lineage = Lineage.of(folder)
    return _read_verified(lineage.choose(step, lineage.exportable()))


def _own_run(root: Path) -> str:
    """The run that was trained last may be another: DVC skips a stage that it has seen, and stores are shared."""
    project = Project.load(root / "params.yaml", root)
    data = root / "data"
    rows = usable_rows(open_table(data / "latents.parquet", LATENTS), "train")
    own = project.store.run_folder(RunKey.of(project, rows, ModelIdentity.read(data / "model.json")).key)
    source = project.init_from
    if source and source.first_step(project.params.train) and not Checkpoints(own).steps():
        return str(source.folder.parent)  # It has yet to go on from that run.
    return str(own)


def _read_verified(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint.read(folder)
    if not (checkpoint and checkpoint.is_sound()):
        raise ReelmillError(f"{folder} is damaged. Give another --step.")
    return checkpoint


def _project(root: Path, current: Params, checkpoint: Checkpoint, settings: Export) -> tuple[Project, ModelIdentity]:
    if "base" not in checkpoint.meta:
        say("That checkpoint does not record its params, so those in params.yaml are taken for its own.")
        project = Project(
            current.model_copy(update={"export": settings}), root, locate(current.model, root).for_params(current)
        )
        return project, identify(project.model, project.store)
    tree: dict[str, Any] = {}
    for key, value in checkpoint.meta["settings"].items():
        *parents, last = key.split(".")
        holder = tree
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    recorded_defaults = tree.get("export", {}).get("inference_defaults", False)
    settings = settings.model_copy(update={"inference_defaults": recorded_defaults})
    params = Params.model_validate(tree | {"runtime": current.runtime, "export": settings})
    recorded = checkpoint.meta.get("identity", {"transformer": checkpoint.meta["base"]})
    expected = {name: each for name, each in recorded.items() if each}  # Release 1 listed absent components too.
    # The model may have moved since, and params.yaml with it.
    moved = current.model.model_copy(update={"expert": params.model.expert, "text_length": params.model.text_length})
    pinned = params.model.model_copy(update={"revision": checkpoint.meta.get("commit")})
    for model in (pinned, moved):
        with suppress(KeyProblem):
            project = Project(params.model_copy(update={"model": model}), root, locate(model, root).for_params(params))
            project.model.download()
            identity = identify(project.model, project.store)
            if expected.items() <= identity.as_dict().items():
                return project, identity
    raise ReelmillError(
        f"{checkpoint.folder} was trained on {params.model.name}, whose files have changed or are gone. "
        "Point model.name in params.yaml at the same model, and run this again."
    )
