"""A project: its params, and where its files are."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline_lib.checkpoint.init_from import InitSource
from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.conditioning.cached import trained_masks
from pipeline_lib.config.checks import missing_packages
from pipeline_lib.config.load import ParamsError, read_params
from pipeline_lib.config.schema import Params
from pipeline_lib.errors import KeyProblem, Problem
from pipeline_lib.fileio import check_project_path, user_path
from pipeline_lib.models.constraints import model_problems
from pipeline_lib.models.loading.side_model import SideModel
from pipeline_lib.models.locate import LocatedModel, locate
from pipeline_lib.preflight import (
    find_loss,
    init_from_problems,
    loss_problems,
    params_warnings,
    source_place,
    source_problems,
    store_problems,
)
from pipeline_lib.store import Store
from pipeline_lib.utils import object_storage
from pipeline_lib.utils.hardware import worker_processes
from pipeline_lib.utils.ray_tasks import OnRay, Workers
from pipeline_lib.utils.source_patterns import folder_of
from pipeline_lib.utils.user_code import UserCode

EDITS = "edits.csv"
CAPTIONER = "caption.model"
ENCODER = "evaluate.encoder"
UPGRADE_STAGES = "Replace stages/ and dvc.yaml with those that `reelmill init` writes in a new folder."


@dataclass(frozen=True)
class Project:
    """Relative paths in the params are resolved against `root`, the user's real workspace.

    An experiment may run in a temporary copy of it, which has neither the footage nor the store.
    """

    params: Params
    root: Path
    model: LocatedModel
    params_folder: Path | None = None  # an experiment's copy of the workspace, which has its version of the user's code

    @classmethod
    def load(cls, params_file: Path, root: Path) -> "Project":
        """Raises one error that lists every problem with the params."""
        check_project_path(root)
        params, problems = read_params(params_file)
        faulty = {problem.location[:2] for problem in problems}
        problems += store_problems(params, root)
        problems += missing_packages(params)
        for side_model in _side_models(params, root).values():
            problems += side_model.folder_problems()
        model = None
        if not faulty & {("model",), ("model", "name")}:
            try:
                model = locate(params.model, root).for_params(params)
                problems += model_problems(model.spec, params)
            except KeyProblem as error:
                problems.append(error.problem)
        problems += init_from_problems(params, root, None if problems else model)
        params_folder = params_file.absolute().parent
        if params.caption.model and not _has_caption_stage(params_folder):
            problems.append(Problem(("caption", "model"), f"this project has no stage `caption`. {UPGRADE_STAGES}"))
        problems += loss_problems(params, (params_folder, root))
        if problems or model is None:
            raise ParamsError(params_file, problems + source_problems(params, root))
        if any(map(object_storage.is_url, params.data.source)):
            object_storage.cache_in(Store(user_path(params.runtime.store, root)).objects)
        return cls(params, root, model, params_folder)

    @cached_property
    def store(self) -> Store:
        return Store(user_path(self.params.runtime.store, self.root))

    @cached_property
    def init_from(self) -> InitSource | None:
        """The earlier run that training starts from."""
        name = self.params.train.init_from
        return InitSource.find(name, self.root, self.store) if name else None

    @cached_property
    def loss_code(self) -> UserCode | None:
        """The module that `train.loss` names."""
        name = self.params.train.loss
        return find_loss(name, (self.params_folder or self.root, self.root)) if name else None

    @property
    def side_models(self) -> dict[str, SideModel]:
        """The captioner and the image encoder, if they are to run here, by their keys."""
        return _side_models(self.params, self.root)

    @property
    def has_caption_stage(self) -> bool:
        """The stages of release 1 have none, and read no edits.csv."""
        return _has_caption_stage(self.params_folder or self.root)

    @property
    def edits_path(self) -> Path:
        """An experiment has its own copy, unless git does not track the file yet."""
        own = (self.params_folder or self.root) / EDITS
        return own if own.exists() else self.root / EDITS

    @property
    def sources(self) -> dict[str, Path]:
        """Each one's folder, manifest or tar."""
        return {source: source_place(source, self.root) for source in self.params.data.source}

    def source_place(self, source: str) -> Path:
        """For the `source` of a table's row."""
        return source_place(source, self.root)

    def source_folder(self, source: str) -> Path:
        """What the `path` of such a row is relative to."""
        return folder_of(self.source_place(source))

    @property
    def workers(self) -> int:
        return worker_processes(self.params.runtime.workers)

    @property
    def file_workers(self) -> Workers:
        """Who reads every file: processes on this machine, or the Ray cluster."""
        runtime = self.params.runtime
        if runtime.nodes != "ray":
            return self.workers
        return OnRay(None if runtime.workers == "auto" else runtime.workers)

    @cached_property
    def masks(self) -> MaskGenerator:
        return trained_masks(self.params)

    def check_sources(self, params_file: Path, scanned: Path | None = None) -> None:
        """Sources that the files table `scanned` lists may be absent: what was encoded from them can be trained on."""
        problems = source_problems(self.params, self.root)
        if problems and scanned and scanned.is_file():
            from pipeline_lib.tables import FILES, open_table  # It needs pandas.

            known = open_table(scanned, FILES)["source"].unique()
            problems = source_problems(self.params, self.root, may_be_absent=set(known))
        if problems:
            raise ParamsError(params_file, problems)

    def warnings(self) -> list[str]:
        found = params_warnings(self.params, self.model)
        if self.edits_path.exists() and not self.has_caption_stage:
            found.append(f"{EDITS} has no effect with this project's stages. {UPGRADE_STAGES}")
        return found


def _side_models(params: Params, root: Path) -> dict[str, SideModel]:
    names = {CAPTIONER: None if params.caption.url else params.caption.model, ENCODER: params.evaluate.encoder}
    return {key: SideModel(name, key, root) for key, name in names.items() if name}


def _has_caption_stage(folder: Path) -> bool:
    return (folder / "stages/caption.py").is_file() or not (folder / "stages/plan.py").is_file()
