"""Which stages DVC would run, given what `dvc status` sees and what the first stages would write."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ruamel.yaml import YAML

from pipeline_lib.errors import ReelmillError
from pipeline_lib.utils.dvc_files import LockedStage

PIPELINE = "dvc.yaml"


@dataclass(frozen=True)
class Expected:
    """A file as it will be once its stage has run."""

    md5: str
    change: str  # what to say if that differs from the lock's


@dataclass
class StageStatus:
    """What `dvc status` says of one stage."""

    always: bool = False
    command: bool = False
    deps: dict[str, Any] = field(default_factory=dict)  # path -> its state, or each key's in a params file
    outs: dict[str, str] = field(default_factory=dict)


@dataclass
class Verdict:
    """Whether one stage would run, and why."""

    always: bool
    reasons: list[str]  # why it runs for certain
    after: list[str] = field(default_factory=list)  # stages whose new outputs would make it run
    restores: bool = False  # Only its outputs have changed, and DVC checks them out again.

    @property
    def may_change_outputs(self) -> bool:
        return self.always or bool(self.reasons or self.after)


class DvcStatus:
    """`dvc status`, run in the background. It covers only dvc.yaml, so footage under `dvc add` is not hashed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._process = subprocess.Popen(
            [sys.executable, "-m", "dvc", "status", "--json", PIPELINE],
            cwd=root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def stages(self, lock: Mapping[str, LockedStage]) -> dict[str, StageStatus]:
        """Every stage, in the order of dvc.yaml."""
        output, errors = self._process.communicate()
        if self._process.returncode:
            cause = " ".join(errors.decode(errors="replace").split())[:400]
            raise ReelmillError(f"`dvc status` fails, so it is not known which stages would run. {cause}")
        changed = json.loads(output)
        declared = YAML(typ="safe").load(self._root / PIPELINE).get("stages", {})
        known = dict.fromkeys([*lock, *changed])
        # One with `foreach` or `matrix` stands for several, called name@item.
        names = [name for each in declared for name in known if name.partition("@")[0] == each]
        return {name: _parse_status(changed.get(name, [])) for name in names}


def _parse_status(entries: list[Any]) -> StageStatus:
    seen = StageStatus(always="always changed" in entries, command="changed command" in entries)
    for entry in entries:
        if isinstance(entry, dict):
            seen.deps |= {Path(path).as_posix(): state for path, state in entry.get("changed deps", {}).items()}
            seen.outs |= {Path(path).as_posix(): state for path, state in entry.get("changed outs", {}).items()}
    return seen


def judge_stages(
    seen: Mapping[str, StageStatus], lock: Mapping[str, LockedStage], expected: Mapping[str, Expected]
) -> dict[str, Verdict]:
    """Each stage's verdict. `expected` has the files whose next content is known already."""
    writers = {path: name for name, stage in seen.items() for path in [*stage.outs, *_locked(lock, name).outs]}
    verdicts: dict[str, Verdict] = {}

    def writer_of(path: str) -> str | None:
        places = [path, *map(str, PurePosixPath(path).parents)]
        return next((writers[each] for each in places if each in writers), None)

    def judge(name: str) -> Verdict:
        if name in verdicts:
            return verdicts[name]
        stage = seen[name]
        locked = _locked(lock, name)
        verdict = Verdict(stage.always, [])
        verdicts[name] = verdict
        if stage.command:
            verdict.reasons.append("its command has changed")
        if name not in lock:
            verdict.reasons = ["it has not run yet"]
            return verdict
        for path in dict.fromkeys([*locked.deps, *stage.deps]):
            writer = writer_of(path)
            if path in expected:
                if expected[path].md5 != locked.deps.get(path):
                    verdict.reasons.append(expected[path].change)
            elif writer and judge(writer).may_change_outputs:
                verdict.after.append(writer)
            elif writer and judge(writer).restores:
                if lock[writer].outs.get(path) != locked.deps.get(path):
                    verdict.reasons.append(f"{path} has changed")
            elif isinstance(keys := stage.deps.get(path), dict):
                verdict.reasons.append(f"{', '.join(keys)} in {path} has changed")
            elif path in stage.deps:
                verdict.reasons.append(f"{path} has changed")
        if stage.outs and not verdict.always:
            lost = [path for path, state in stage.outs.items() if state in ("not in cache", "new")]
            if lost:
                verdict.reasons.append(f"{lost[0]} is not in DVC's cache (`dvc pull` may fetch it)")
            verdict.restores = not lost
        return verdict

    return {name: judge(name) for name in seen}


def _locked(lock: Mapping[str, LockedStage], name: str) -> LockedStage:
    return lock.get(name, LockedStage({}, {}))


def describe_stages(verdicts: Mapping[str, Verdict]) -> str:
    lines = []
    width = max(map(len, verdicts), default=0)
    for name, verdict in verdicts.items():
        if verdict.always:
            what = "runs every time"
        elif verdict.reasons:
            what = f"runs: {'; '.join(dict.fromkeys(verdict.reasons))}"
        elif verdict.after:
            what = f"runs if the outputs of {' or '.join(dict.fromkeys(verdict.after))} change"
        elif verdict.restores:
            what = "its outputs are checked out again from DVC's cache"
        else:
            what = "up to date"
        lines.append(f"\n  {name:{width}}  {what}")
    return f"Stages:{''.join(lines)}"
