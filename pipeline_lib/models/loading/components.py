"""A model's components, such as its VAE, the files that each is read from, and their headers. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pipeline_lib.errors import KeyProblem, ReelmillError
from pipeline_lib.models.loading.hub import CONFIG, INDEX, Repository

if TYPE_CHECKING:
    from pipeline_lib.config.schema import Model

# Nothing else is ever loaded. A component with a folder to itself takes all such files; else it goes by their names.
_DESCRIPTIONS = ("*.json", "*.model", "*.txt")
_TOKENIZER = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "spiece.model",
)
_VOCABULARIES = ("tokenizer.json", "spiece.model", "vocab.json")
_STEMS = {".safetensors": ("model", "diffusion_pytorch_model"), ".bin": ("pytorch_model", "diffusion_pytorch_model")}


@dataclass(frozen=True)
class Component:
    repository: Repository
    role: str  # its subfolder in a pipeline
    alone: bool = False  # whether the repository holds it at the top, and is no pipeline
    file: Path | None = None  # a single file of weights, read in place of the repository's
    has_weights: bool = True  # A tokenizer, a scheduler or an image processor has none.

    @classmethod
    def within(cls, repository: Repository, role: str) -> "Component":
        """The component `role` of a pipeline, or of a repository that holds nothing else."""
        folder = repository.folder
        return cls(repository, role, alone=not ((folder / INDEX).is_file() or (folder / role).is_dir()))

    @property
    def folder(self) -> Path:
        return self.repository.folder / self._prefix

    @property
    def key(self) -> str:
        """The params key that names its weights."""
        return f"model.files.{self.role}" if self.file else self.repository.key

    @property
    def refetch_advice(self) -> str:
        return f"{self.repository.refetch_advice} ({self.repository.key})."

    @property
    def config(self) -> dict[str, Any]:
        name = "scheduler_config.json" if self.role.endswith("scheduler") else CONFIG
        return self.repository.read(self._prefix + name)

    @property
    def has_safetensors(self) -> bool:
        return any(path.suffix == ".safetensors" for path in self._matching(".safetensors"))

    def patterns(self, suffix: str = ".safetensors") -> list[str]:
        """Glob patterns for its files within the repository, with weights of this suffix."""
        if self.file:
            names = [CONFIG]
        elif not self.has_weights:
            names = [CONFIG, *_TOKENIZER] if self.alone else [*_DESCRIPTIONS]
        elif self.alone:
            endings = (suffix, f"-*-of-*{suffix}", f"{suffix}.index.json")
            names = [CONFIG, *(stem + ending for stem in _STEMS[suffix] for ending in endings)]
        else:
            names = [*_DESCRIPTIONS, f"*{suffix}"]
        return [self._prefix + name for name in names]

    @property
    def needs_bin(self) -> bool:
        """Whether its weights must be read from .bin files. Some older models come in no other form."""
        return self.has_weights and not self.file and not self.has_safetensors

    def files(self) -> list[Path]:
        """The files in its folder that are read."""
        paths = self._matching(".bin" if self.needs_bin else ".safetensors")
        if not any(path.suffix == (".bin" if self.needs_bin else ".json") for path in paths):
            lacking = ".safetensors" if self.needs_bin else ".json"
            raise KeyProblem(self.key, f"{self.folder} has no {lacking} file. {self.repository.refetch_advice}")
        if self.role.startswith("tokenizer") and not any(path.name in _VOCABULARIES for path in paths):
            # transformers would make up an empty one, and every caption would read alike.
            cause = f"{self.folder} has no vocabulary ({', '.join(_VOCABULARIES)})"
            raise KeyProblem(self.key, f"{cause}. {self.repository.refetch_advice}, or save its tokenizer there")
        return paths

    @property
    def _prefix(self) -> str:
        return "" if self.alone else f"{self.role}/"

    def _matching(self, suffix: str) -> list[Path]:
        patterns = self.patterns(suffix)
        paths = sorted(self.folder.glob("[!.]*"))
        return [
            path
            for path in paths
            if any(fnmatchcase(self._prefix + path.name, pattern) for pattern in patterns) and path.is_file()
        ]


Components = dict[str, Component]
"""By role. `transformer` is the one that is trained, and `other_expert` the one that shares its work."""


@dataclass(frozen=True)
class ModelSource:
    """What a family reads its spec from."""

    family: str
    settings: "Model"  # the section `model` of the params
    root: Path  # of the project
    checkpoint: Repository | None  # None where model.name is the family's own name
    list_supported: Callable[[], str]

    @property
    def repository(self) -> Repository:
        assert self.checkpoint
        return self.checkpoint

    def components(self, *roles: str, has_weights: bool = True) -> Components:
        """The components in these subfolders. Only what a family lists is downloaded and hashed."""
        return {role: Component(self.repository, role, has_weights=has_weights) for role in roles}

    def unsupported(self, cause: str) -> KeyProblem:
        """The error to raise for a checkpoint that cannot be trained. `cause` follows its name."""
        return KeyProblem(self.repository.key, f"{self.repository.name} {cause}. Supported: {self.list_supported()}")


@dataclass(frozen=True)
class Header:
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]  # as safetensors spells them, such as F8_E4M3
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Header":
        if not path.is_file():
            raise ReelmillError(f"there is no file {path}. Give the path of a .safetensors file")
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                shapes = {name: tuple(each.get_shape()) for name, each in slices.items()}
                return cls(shapes, {name: each.get_dtype() for name, each in slices.items()}, file.metadata() or {})
        except (SafetensorError, OSError) as error:
            cause = f"{path} is not a whole .safetensors file ({error})"
            raise ReelmillError(f"{cause}. Fetch it again; GGUF and pickled files are not read") from error
