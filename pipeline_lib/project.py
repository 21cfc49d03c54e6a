"""A project: its params, and where its files are."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline_lib.checkpoint.init_from import InitSource
from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.config.checks import missing_packages
from pipeline_lib.config.load import ParamsError, read_params
from pipeline_lib.config.schema import BUILTIN, Params
from pipeline_lib.errors import KeyProblem, ReelmillError
from pipeline_lib.fileio import check_project_path, user_path
from pipeline_lib.models.constraints import model_problems, model_warnings
from pipeline_lib.models.identity import ModelIdentity, identify
from pipeline_lib.models.locate import LocatedModel, locate
from pipeline_lib.models.optimizations.policy import BLOCKS_AT_ONCE
from pipeline_lib.models.spec import ALL_SIGMAS
from pipeline_lib.preflight import origin_problems, source_place, source_problems, store_problems
from pipeline_lib.store import Store
from pipeline_lib.utils.hardware import usable_cores

# Above these, fine-tuning is likely to wreck a pretrained model.
_HIGHEST_SENSIBLE_LR = {"lora": 1e-3, "full": 1e-4}
_LOWEST_PRODIGY_LR = 0.1
_AUTOMATIC_DECODERS = 8  # Each holds a decoded clip in memory.


@dataclass(frozen=True)
class Project:
    """Relative paths in the params are resolved against `root`, the user's real workspace.

    An experiment may run in a temporary copy of it, which has neither the footage nor the store.
    """

    params: Params
    root: Path
    model: LocatedModel

    @classmethod
    def load(cls, params_file: Path, root: Path) -> "Project":
        """Raises one error that lists every problem with the params."""
        check_project_path(root)
        params, problems = read_params(params_file)
        faulty = {problem.location[:2] for problem in problems}
        problems += store_problems(params, root)
        problems += missing_packages(params)
        model = None
        if not faulty & {("model",), ("model", "name")}:
            try:
                model = locate(params.model, root)
                problems += model_problems(model.spec, params)
            except KeyProblem as error:
                problems.append(error.problem)
        problems += origin_problems(params, root, None if problems else model)
        if problems or model is None:
            raise ParamsError(params_file, problems + source_problems(params, root))
        return cls(params, root, model)

    @cached_property
    def store(self) -> Store:
        return Store(user_path(self.params.runtime.store, self.root))

    @cached_property
    def origin(self) -> InitSource | None:
        """The earlier run that training starts from."""
        name = self.params.train.init_from
        return InitSource.find(name, self.root, self.store) if name else None

    @property
    def sources(self) -> dict[str, Path]:
        """Each one's folder, manifest or tar."""
        return {source: source_place(source, self.root) for source in self.params.data.source}

    def source_place(self, source: str) -> Path:
        """For the `source` of a table's row."""
        return source_place(source, self.root)

    def source_folder(self, source: str) -> Path:
        """What the `path` of such a row is relative to."""
        place = self.source_place(source)
        return place.parent if place.is_file() else place

    @property
    def workers(self) -> int:
        workers = self.params.runtime.workers
        return min(usable_cores(), 32) if workers == "auto" else workers

    def decoders(self, local_world_size: int) -> int:
        """For each of this many processes that encode on one machine."""
        automatic = max(1, min(_AUTOMATIC_DECODERS, self.workers // local_world_size))
        return automatic if self.params.runtime.workers == "auto" else self.workers

    @property
    def timestep_shift(self) -> float:
        shift = self.params.train.timesteps.shift
        return self.model.spec.shift if shift == "auto" else shift

    @cached_property
    def masks(self) -> MaskGenerator:
        return MaskGenerator(self.params.train.masks.model_dump())

    @property
    def guidance(self) -> float:
        guidance = self.params.evaluate.guidance
        return self.model.spec.guidance if guidance == "auto" else guidance

    @property
    def draws_samples(self) -> bool:
        """During training. One of two experts draws nothing alone."""
        every, is_whole = self.params.runtime.sample_every, self.model.spec.sigmas == ALL_SIGMAS
        return bool(every and every < self.params.train.steps and is_whole and self.params.evaluate.samples_per_prompt)

    def check_sources(self, params_file: Path, scanned: Path | None = None) -> None:
        """Sources that the files table `scanned` lists may be absent: what was encoded from them can be trained on."""
        problems = source_problems(self.params, self.root)
        if problems and scanned and scanned.is_file():
            from pipeline_lib.tables import FILES, read_table  # It needs pandas.

            known = read_table(scanned, FILES, leave_out=set(FILES.names) - {"source"})["source"].unique()
            problems = source_problems(self.params, self.root, may_be_absent=set(known))
        if problems:
            raise ParamsError(params_file, problems)

    def warnings(self) -> list[str]:
        return [*self._rate_warnings(), *model_warnings(self.model.spec, self.params), *self._idle_keys()]

    def _idle_keys(self) -> Iterator[str]:
        params, left = self.params, self.masks.probabilities.get("identity", 0)
        if self.masks.gives_frames and all(bucket.frames == 1 for bucket in params.buckets.table):
            yield "train.masks has no effect, because every row of buckets.table has 1 frame."
        if self.masks.gives_frames and (asked := params.train.masks.identity) != 1 and abs(asked - left) > 1e-6:
            yield f"train.masks.identity is {asked:g}, but it takes what the other masks leave, which is {left:g}."
        if params.runtime.swap_blocks in range(1, BLOCKS_AT_ONCE + 1):
            yield f"runtime.swap_blocks saves nothing: {BLOCKS_AT_ONCE} swapped blocks are always on the device."
        if params.export.merged and params.train.method != "lora":
            yield "export.merged has no effect, because train.method is full."
        if self.model.is_pretrained and {params.model.scratch.vae, params.model.scratch.text_encoder} != {BUILTIN}:
            yield "model.scratch has no effect, because model.name is not scratch."

    def _rate_warnings(self) -> list[str]:
        train = self.params.train
        if train.optimizer.name == "prodigy":
            message = f"train.optimizer.lr is {train.optimizer.lr:g}, which holds Prodigy back; it is meant to be 1."
            return [message] if train.optimizer.lr <= _LOWEST_PRODIGY_LR else []
        if not self.model.is_pretrained or train.optimizer.lr <= _HIGHEST_SENSIBLE_LR[train.method]:
            return []
        lr, usual = train.optimizer.lr, _HIGHEST_SENSIBLE_LR[train.method] / 10
        return [f"train.optimizer.lr is {lr:g}, which is high for {train.method} fine-tuning; {usual:g} is usual."]

    def check_identity(self, expected: ModelIdentity) -> None:
        if identify(self.model, self.store) != expected:
            raise ReelmillError(f"the files of {self.params.model.name} have changed. Run `dvc repro` again.")
