"""`models.lock`: the commit that a project first used of each hub model, and keeps to."""

import re
from collections.abc import Mapping
from pathlib import Path

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import check_format, read_json, write_json

LOCK_FILE = "models.lock"
FORMAT_VERSION = 1
_COMMIT = re.compile(r"[0-9a-f]{40}")


def lock_entry(hub_id: str, revision: str | None) -> str:
    return f"{hub_id}@{revision}" if revision else hub_id


def locked_commits(root: Path) -> dict[str, str]:
    """The commit of each entry."""
    path = root / LOCK_FILE
    if not path.is_file():
        return {}
    damaged = f"{path} is damaged. Restore it from git, or delete it to take the commits that the hub's cache has."
    try:
        content = dict(read_json(path))
        version = content["format_version"]
        commits = dict(content["commits"])
    except (ReelmillError, KeyError, TypeError, ValueError) as error:
        raise ReelmillError(damaged) from error
    check_format(path, version, FORMAT_VERSION)
    if not all(_COMMIT.fullmatch(str(commit)) for commit in commits.values()):
        raise ReelmillError(damaged)
    return commits


def lock_commits(root: Path, commits: Mapping[str, str]) -> None:
    """Add these entries. Others stay, so that going back to an earlier model finds its commit."""
    known = locked_commits(root)
    if not commits.items() <= known.items():
        merged = dict(sorted((known | dict(commits)).items()))
        write_json(root / LOCK_FILE, {"format_version": FORMAT_VERSION, "commits": merged})
