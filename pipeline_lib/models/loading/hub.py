"""A folder of model files, on this machine or on the hub."""

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline_lib.console import silenced
from pipeline_lib.errors import KeyProblem, ReelmillError, closest_match, first_line, is_disk_full
from pipeline_lib.fileio import read_json, user_path
from pipeline_lib.models.loading.commits import LOCK_FILE, lock_entry, locked_commits

INDEX = "model_index.json"
CONFIG = "config.json"
_CONFIGS = [INDEX, CONFIG, f"*/{CONFIG}", "scheduler/*.json"]
_XET_DISK_FULL = "os error 28"  # in a RuntimeError


class HubOutOfReach(KeyProblem):
    """The hub was not reached, so nothing is known to be wrong with the key."""


@dataclass(frozen=True)
class Repository:
    folder: Path  # for a hub model its snapshot, which may hold only configs so far
    key: str  # the params key that names it
    hub_id: str | None = None
    revision: str | None = None  # as the params give it

    @classmethod
    def find(
        cls, name: str, root: Path, key: str, keywords: Callable[[], list[str]], revision: str | None = None
    ) -> "Repository":
        """`keywords` lists the values of that key that need no files."""
        folder = user_path(name, root)
        if folder.is_dir():
            return cls(folder, key)
        if folder.exists():
            raise KeyProblem(
                key, f"{folder} is a file. Give a folder in diffusers' or transformers' format, or a hub id"
            )
        if not is_hub_id(name, root):
            models = [path.parent.name for each in (INDEX, CONFIG) for path in folder.parent.glob(f"*/{each}")]
            near = closest_match(folder.name, [*keywords(), *models] or ["null"])
            valid = near if near in ("null", *keywords()) else Path(name).with_name(near)
            raise KeyProblem(key, f"there is no folder {folder}, and it is not a hub id. Nearest valid: {valid}")
        wanted = locked_commits(root).get(lock_entry(name, revision), revision)
        return cls(cached_snapshot(name, wanted) or _fetch(name, key, _CONFIGS, wanted), key, name, revision)

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.hub_id else None

    @property
    def lock_entries(self) -> dict[str, str]:
        """What `models.lock` is to hold of it."""
        return {lock_entry(self.hub_id, self.revision): self.folder.name} if self.hub_id else {}

    @property
    def name(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def refetch_advice(self) -> str:
        """How to replace a damaged file. The hub's client trusts any file in its cache, unless it is forced."""
        if not self.hub_id:
            return "Fetch the model again"
        return f"Run `hf download {self.hub_id} --force-download --revision {self.commit}`"

    def has(self, config: str) -> bool:
        """Whether it has this config, fetched if need be: another program may have cached only some of them."""
        if not (self.folder / config).is_file():
            self.download(_CONFIGS)
        return (self.folder / config).is_file()

    def read(self, config: str) -> dict[str, Any]:
        if not self.has(config):
            raise KeyProblem(self.key, f"{self.folder / config} is missing. {self.refetch_advice}")
        try:
            content = read_json(self.folder / config)
        except ReelmillError as error:
            cause = f"{self.folder / config} is not valid JSON ({error.__cause__})"
            raise KeyProblem(self.key, f"{cause}. {self.refetch_advice}") from error
        if not isinstance(content, dict):
            raise KeyProblem(self.key, f"{self.folder / config} is not a config. {self.refetch_advice}")
        return content

    def download(self, patterns: Sequence[str]) -> None:
        """Fetch what is missing of these files. A hub model stays at the revision that its configs came from."""
        if self.hub_id:
            _fetch(self.hub_id, self.key, patterns, revision=self.commit)


def is_hub_id(name: str, root: Path) -> bool:
    """Whether a model's name is that of a model on the hub, and not a path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not user_path(name, root).parent.is_dir()


def bytes_to_download(hub_id: str, key: str, patterns: Sequence[str], revision: str | None) -> int:
    """The size of those of these files that the hub's cache lacks. It asks the hub, and fetches none."""
    from huggingface_hub import snapshot_download

    try:
        with silenced():
            files = snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns), dry_run=True)
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise _problem(hub_id, key, error) from error
    return sum(each.file_size or 0 for each in files if each.will_download)


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_snapshot(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        paths = [try_to_load_from_cache(hub_id, name, revision=revision) for name in (INDEX, CONFIG)]
    except ValueError:
        return None
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def _fetch(hub_id: str, key: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import constants, snapshot_download

    try:
        # Version 1 of the client would ask the hub about a commit even when it is told to stay offline.
        return Path(
            snapshot_download(
                hub_id, revision=revision, allow_patterns=list(patterns), local_files_only=constants.HF_HUB_OFFLINE
            )
        )
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        if any(is_disk_full(each) or _XET_DISK_FULL in str(each) for each in _causes(error)):
            cause = f"No space left for {hub_id} (HF_HOME moves this cache to another disk)"
            raise OSError(errno.ENOSPC, cause, str(cache_folder())) from error
        raise _problem(hub_id, key, error) from error


def _problem(hub_id: str, key: str, error: BaseException) -> KeyProblem:
    from huggingface_hub import constants, errors

    causes = list(_causes(error))
    statuses = [each.response.status_code for each in causes if isinstance(each, errors.HfHubHTTPError)]
    if any(isinstance(each, errors.GatedRepoError) for each in causes) or 403 in statuses:
        fix = "Accept its terms on its page there, then run `hf auth login`"
        return KeyProblem(key, f"{hub_id} is gated, or access to it is blocked. {fix}")
    if any(isinstance(each, errors.RevisionNotFoundError) for each in causes):
        fix = f"Correct model.revision, or delete the model's line in {LOCK_FILE}"
        return KeyProblem(key, f"{hub_id} has no such revision on the hub. {fix}")
    if {401, 404} & set(statuses) or isinstance(error, errors.HFValidationError):
        fix = "Check the name; if it is private, run `hf auth login`"
        return KeyProblem(key, f"{hub_id} is neither a folder here nor a model on the hub. {fix}")
    if constants.HF_HUB_OFFLINE:
        cause = "is not all in the hub's cache here, and HF_HUB_OFFLINE is set. Unset that"
    else:
        cause = f"cannot be fetched: the hub is out of reach ({first_line(causes[-1])}). Check the connection"
    return HubOutOfReach(key, f"{hub_id} {cause}, or download it elsewhere with `hf download` and give its folder")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
