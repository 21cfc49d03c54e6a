"""Hash and probe files, and later prove that they are still those files."""

from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipeline_lib.errors import ReelmillError, UnreadableCell
from pipeline_lib.store.file_cache import is_settled
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import disk_files, disk_size, source_sha256, source_signature
from pipeline_lib.utils.object_storage import describe, is_url
from pipeline_lib.utils.process_pool import Lost, is_passing
from pipeline_lib.utils.ray_tasks import Workers, on_workers

Facts = dict[str, Any]
"""`reason`, empty for a usable file; `sha256` and the fields of `MediaInfo`, as far as they were learned."""

_AHEAD_PER_WORKER = 64


def probe_all(paths: Sequence[Path | str], workers: Workers) -> Generator[tuple[int, Facts, str | None], None, None]:
    """As each file finishes: its index, its facts, and its signature if the facts are worth remembering."""
    if not len(paths):
        return
    for (index, path), result in on_workers(
        _probe_one, enumerate(paths), len(paths), _seconds, workers, _AHEAD_PER_WORKER
    ):
        if isinstance(result, Lost):
            signature = None if is_passing(result.reason) else _cacheable_signature(path)
            yield index, {"reason": result.reason}, signature
        else:
            yield index, *result


@dataclass(frozen=True)
class Scanned:
    """A file as `scan` saw it."""

    path: Path
    sha256: str
    signature: str | None  # when it had that hash, if known

    def confirm(self, before: str, decoded: bool) -> None:
        """Raise unless the file, which has just been read, still has its hash. `before` is its signature from before.

        What is stored under a hash must be of those bytes. After a failure, hashing also rules out the disk.
        """
        trusted = decoded and before == self.signature
        if not (trusted or source_sha256(self.path) == self.sha256) or source_signature(self.path) != before:
            raise ReelmillError(f"{self.path} changed after it was scanned. Run `dvc repro` again.")


def probing_seconds(path: Path | str) -> float:
    """The timeout for probing a file, which grows with its size."""
    try:
        return input_limits.PROBING_SECONDS + disk_size(path) / input_limits.SLOWEST_BYTES_PER_S
    except OSError:
        return input_limits.PROBING_SECONDS


def _seconds(item: tuple[int, Path | str]) -> float:
    return probing_seconds(item[1])


def _cacheable_signature(path: Path | str) -> str | None:
    try:
        return source_signature(path) if all(map(_has_reliable_signature, disk_files(path))) else None
    except OSError:
        return None


def _has_reliable_signature(file: Path) -> bool:
    return bool(describe(file).version) if is_url(file) else is_settled(file)


def _probe_one(item: tuple[int, Path | str]) -> tuple[Facts, str | None]:
    from pipeline_lib.media import MediaError, probe  # Only workers need the decoders.

    _, path = item
    try:
        before = source_signature(path)
        cacheable = before if all(map(_has_reliable_signature, disk_files(path))) else None
        facts: Facts = {"sha256": source_sha256(path), "reason": ""}
        try:
            facts |= asdict(probe(path))
        except MediaError as error:
            facts["reason"] = error.reason
        if source_signature(path) != before:
            return {"reason": "it changed while it was read; run again when it is complete"}, None
    except UnreadableCell as error:
        return {"reason": error.strerror}, None
    except OSError as error:
        return {"reason": f"it cannot be read ({error.strerror}); check its permissions and disk"}, None
    return facts, cacheable
