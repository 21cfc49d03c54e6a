"""`reelmill status`. It imports no torch, and writes only to the store's caches."""

import tempfile
from pathlib import Path

from pipeline_lib.checkpoint.folders import Checkpoint, Checkpoints
from pipeline_lib.console import pluralize, say, silenced
from pipeline_lib.dataset.changes import TABLE, changes_since_lock
from pipeline_lib.errors import KeyProblem, ReelmillError
from pipeline_lib.extraction.extract import Pending, pending_work
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.project import Project
from pipeline_lib.status.stages import PIPELINE, DvcStatus, Verdict, describe_stages, judge_stages
from pipeline_lib.status.tables import DryRun
from pipeline_lib.tables import LazyTable, usable_rows
from pipeline_lib.training.run_key import RunKey
from pipeline_lib.utils.dvc_files import LOCK, locked_outputs, read_lock


def status(root: Path) -> None:
    if not (root / PIPELINE).is_file():
        raise ReelmillError(f"there is no {PIPELINE} in {root}. Run this in a project, or make one: reelmill init DIR")
    project = Project.load(root / "params.yaml", root)
    project.check_sources(root / "params.yaml")
    lock = read_lock(root)
    dvc = DvcStatus(root)
    with tempfile.TemporaryDirectory(prefix="reelmill-status-") as scratch:
        dry = DryRun(project, lock, Path(scratch))
        with silenced(progress=True):
            dry.prepare()
            files = dry.scan()
        say(_footage(root, files, locked_outputs(lock).get(TABLE), dry.expected[TABLE].md5))
        with silenced(progress=True):
            samples = dry.plan(dry.caption(dry.curate(files)))
        identity = _identity(project)
        pending = pending_work(project, identity or ModelIdentity("not downloaded"), samples)
        if identity:
            dry.extract(pending.rows, identity)
    if dry.captions.clips:
        say(f"Captioning: {pluralize(dry.captions.clips, 'clip')}, with {project.params.caption.model}.")
    say(_encoding(pending, dry.uncurated))
    if not identity:
        say("The model's weights would be downloaded first, and then some of this may be found in the store.")
    try:
        verdicts = judge_stages(dvc.stages(lock), lock, dry.expected)
    except ReelmillError:
        say(_training(project, pending.rows, identity, None))
        raise
    say(_training(project, pending.rows, identity, verdicts.get("train")))
    say(describe_stages(verdicts))


def _footage(root: Path, files: LazyTable, locked_md5: str | None, md5: str) -> str:
    total = pluralize(len(files.distinct("source", "path")), "file")
    if locked_md5 is None:
        return f"Footage: {total}, all new, since {LOCK} records none."
    changes = changes_since_lock(root, files) if md5 != locked_md5 else None
    return f"Footage: {total}. {changes or f'They are those in {LOCK}.'}"


def _identity(project: Project) -> ModelIdentity | None:
    """None if a hub model's weights are not here yet."""
    try:
        return identify(project.model, project.store)
    except KeyProblem:
        if any(component.repository.hub_id for component in project.model.components.values()):
            return None
        raise


def _encoding(pending: Pending, uncurated: int) -> str:
    about = "about " if uncurated else ""
    if not (pending.latents or pending.conditions or pending.texts):
        line = "Encoding: nothing."
    else:
        total = pluralize(len(pending.rows.distinct("latent_key")), "latent")
        line = f"Encoding: {about}{pending.latents:,} of {total}, and {pluralize(pending.texts, 'text')}."
    if pending.conditions:
        line += f" Conditioning images, controls, masks and sound: {about}{pending.conditions:,}."
    if uncurated:
        line += f" That takes {pluralize(uncurated, 'file')} whole, which curation has yet to cut and filter."
    return line


def _training(project: Project, latents: LazyTable, identity: ModelIdentity | None, verdict: Verdict | None) -> str:
    steps = project.params.train.steps
    if verdict and not verdict.may_change_outputs:
        return "Training: up to date."
    if identity is None:
        return f"Training: would start at step 0 of {steps:,}, unless the store has this run."
    rows = usable_rows(latents, "train")
    run_key = RunKey.of(project, rows, identity)
    checkpoints = Checkpoints(project.store.run_folder(run_key.key))
    step = next((each for each in checkpoints.steps(steps) if Checkpoint.read(checkpoints.folder_of(each))), None)
    if step == steps:
        return f"Training: none, since the run {run_key.key} is at step {steps:,} already."
    if step is not None:
        return f"Training: would resume the run {run_key.key} from step {step:,} of {steps:,}."
    first = project.init_from.first_step(project.params.train) if project.init_from else 0
    if later := checkpoints.steps():
        cause = f"its earliest checkpoint, step {later[-1]:,}, is past train.steps"
        return f"Training: would restart at step {first:,} of {steps:,}, because {cause}."
    if earlier := run_key.nearest_run(project.store.runs):
        return f"Training: would restart at step {first:,} of {steps:,}, {earlier.explain_restart(rows)}"
    if first:
        return f"Training: would continue from step {first:,} of {steps:,} (train.init_from)."
    return f"Training: would start at step 0 of {steps:,}, since the store has no checkpoint of this run."
