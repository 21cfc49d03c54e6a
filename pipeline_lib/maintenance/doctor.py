"""`reelmill doctor`: what this machine has, and each fault with its fix."""

import importlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from pipeline_lib import __version__
from pipeline_lib.config.plugins import INSTALL_COLOSSALAI, has_colossalai
from pipeline_lib.console import format_bytes, pluralize, say, silenced
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.fileio import STORE_WITH_FLOCK, lacks_flock
from pipeline_lib.maintenance.inventory import free_bytes, known_damage, size_of
from pipeline_lib.preflight import store_of
from pipeline_lib.project import Project
from pipeline_lib.stamps import outdated_stages
from pipeline_lib.store import Store
from pipeline_lib.utils.hardware import nvidia_cards, ram_bytes, usable_cores

_SHOWN = ("torch", "diffusers", "transformers", "peft", "dvc", "av")
_MIN_FREE_BYTES = 2 * 2**30
_REINSTALL = "install Reelmill in a new environment"
# Reelmill needs neither, but transformers and diffusers import any that they find.
_TORCH_COMPANIONS = ("torchvision", "torchaudio")
_DVC_LOCKS = ("tmp/lock", "tmp/rwlock.lock", "tmp/exps/rwlock.lock")
_STAGE_MODULES = (
    "pipeline_lib.dataset.frame_analysis",
    "pipeline_lib.captioning.local",
    "pipeline_lib.captioning.server",
    "pipeline_lib.extraction.encode",
    "pipeline_lib.training.run",
    "pipeline_lib.evaluation.evaluate",
    "pipeline_lib.export",
    "pipeline_lib.report.page",
)


class Finding(NamedTuple):
    level: str  # ok; note, for what only some runs need; or FAULT
    text: str
    fix: str = ""


def doctor(root: Path) -> None:
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "Versions": _versions,
        "Commands": _commands,
        "Imports": _imports,
        "Devices": _devices,
        "ColossalAI": _colossalai,
        "Project": lambda: _project(root),
    }
    faults = 0
    for title, check in checks.items():
        say(title)
        for finding in _guarded(check):
            if finding.level == "FAULT":
                faults += 1
            say(f"  {finding.level:<5}  {finding.text}")
            if finding.fix:
                say(f"         Fix: {finding.fix}")
    if faults:
        raise ReelmillError(f"{pluralize(faults, 'fault')}, each with its fix above.")
    say("No fault.")


def _guarded(check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except ReelmillError as error:
        yield Finding("FAULT", str(error))
    except Exception as error:  # A broken library can raise anything, and that is what is being looked for.
        yield Finding("FAULT", f"{type(error).__name__}: {first_line(error)}", _REINSTALL)


def _versions() -> Iterator[Finding]:
    yield Finding("ok", f"Reelmill {__version__}, Python {platform.python_version()}, {platform.platform(terse=True)}")
    in_range = []
    for needed in map(Requirement, metadata.requires("reelmill") or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        try:
            version = metadata.version(needed.name)
        except metadata.PackageNotFoundError:
            version = None
        if version and needed.specifier.contains(version, prereleases=True):
            if needed.name in _SHOWN:
                in_range.append(f"{needed.name} {version}")
        else:
            found = f"is {version}, outside the tested range" if version else "is not installed"
            yield Finding("FAULT", f"{needed.name} {found}", f'python -m pip install "{needed}"')
    yield Finding("ok", ", ".join(in_range))


def _commands() -> Iterator[Finding]:
    python = shutil.which("python")
    git = shutil.which("git")
    if python and Path(python).parent.resolve() == Path(sys.executable).parent.resolve():
        yield Finding("ok", f"python is {python}")
    else:
        cause = f"DVC would run the stages with {python or 'no python'}, and Reelmill is in {sys.executable}"
        yield Finding("FAULT", cause, f"activate the environment {sys.prefix}")
    if git:
        yield Finding("ok", f"git is {git}")
    else:
        yield Finding("FAULT", "git is missing, and DVC needs it", "install git")


def _imports() -> Iterator[Finding]:
    for name in _TORCH_COMPANIONS:
        if find_spec(name) and (error := _import_error(name)):
            cause = f"{name} cannot be imported beside torch {metadata.version('torch')}, which stops every model stage"
            yield Finding("FAULT", f"{cause}: {error}", f"python -m pip uninstall {name}")
            return
    for name in _STAGE_MODULES:
        if error := _import_error(name):
            yield Finding("FAULT", f"{name} cannot be imported: {error}", _REINSTALL)
            return
    from pipeline_lib.models.registry import import_families

    import_families()
    yield Finding("ok", "all that the stages import")


def _import_error(name: str) -> str | None:
    try:
        with silenced():
            importlib.import_module(name)
    except Exception as error:  # A broken library can raise anything.
        return first_line(error)
    return None


def _devices() -> Iterator[Finding]:
    import torch

    from pipeline_lib.parallel.devices import check_kernels, count_gpus

    yield Finding("ok", f"{pluralize(usable_cores(), 'core')}, {format_bytes(ram_bytes())} of RAM")
    gpus = count_gpus()
    for index in range(gpus):
        check_kernels(index)
        gpu = torch.cuda.get_device_properties(index)
        precision = "bf16 mixed precision" if gpu.major >= 8 else "no bf16, so mixed precision is fp16"
        yield Finding("ok", f"{gpu.name}, {format_bytes(gpu.total_memory)} of VRAM, {precision}")
    if not gpus and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield Finding("note", "CUDA_VISIBLE_DEVICES hides any GPU", "unset it")
    elif not gpus and nvidia_cards():
        cause = "its driver may be too old" if torch.version.cuda else "it is a build for CPUs"
        fix = "install the build that pytorch.org/get-started gives for your driver"
        yield Finding("FAULT", f"there is an NVIDIA GPU, but torch {torch.__version__} cannot use it: {cause}", fix)
    elif not gpus:
        yield Finding("note", "no NVIDIA GPU, so all runs on the CPU: enough for the demo, and too slow for Wan")
    temporary = Path(tempfile.gettempdir())
    if gpus and lacks_flock(temporary):
        cause = f"{temporary} is on a file system without flock, so no GPU can be reserved"
        yield Finding("FAULT", cause, "set TMPDIR to a folder on a local disk")
    slower = "so nothing is compiled and training is slower"
    if gpus and not find_spec("triton"):
        yield Finding("note", f"Triton is missing, {slower}", "use Linux or WSL2")
    elif not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        yield Finding("note", f"there is no C++ compiler, {slower}", "install g++")
    elif gpus and not Path(sysconfig.get_path("include"), "Python.h").is_file():
        yield Finding("note", f"Python.h is missing, {slower}", "install Python's headers, such as python3-dev")


def _colossalai() -> Iterator[Finding]:
    if not has_colossalai():
        yield Finding("note", "not installed; only the ZeRO plugins need it, on Linux", INSTALL_COLOSSALAI)
    elif error := _import_error("pipeline_lib.parallel.plugins.colossal"):
        yield Finding("FAULT", f"it cannot be imported: {error}", INSTALL_COLOSSALAI)
    else:
        yield Finding("ok", f"{metadata.version('colossalai')}, and it imports")


def _project(root: Path) -> Iterator[Finding]:
    params_file = root / "params.yaml"
    if not params_file.is_file():
        yield Finding("note", f"{root} has no params.yaml, so there is no store to check", "reelmill init DIR")
        yield _disk(root)
        return
    yield from _guarded(lambda: _params(params_file))
    if warning := outdated_stages(root / "stages"):
        yield Finding("note", warning)
    yield from _dvc_locks(root / ".dvc")
    store = store_of(root)
    yield _disk(store.folder)
    yield from _writing(store)
    damage = [Finding("FAULT", each, "then run reelmill store verify, and dvc repro") for each in known_damage(store)]
    size = format_bytes(size_of(store.folder))
    intact = f"the store has {size} and intact indexes; `reelmill store verify` reads all of it"
    yield from damage or [Finding("ok", intact)]


def _params(params_file: Path) -> Iterator[Finding]:
    project = Project.load(params_file, params_file.parent)
    project.check_sources(params_file)
    yield Finding("ok", f"params.yaml is valid for {project.params.model.name}")
    yield from (Finding("note", warning) for warning in project.warnings())


def _disk(path: Path) -> Finding:
    free = free_bytes(path)
    text = f"{format_bytes(free)} free at {path}"
    fix = "reelmill store prune, or move the store and set runtime.store"
    return Finding("ok", text) if free >= _MIN_FREE_BYTES else Finding("FAULT", f"only {text}", fix)


def _writing(store: Store) -> Iterator[Finding]:
    folder = next(each for each in (store.folder / "locks", store.folder, *store.folder.parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        yield Finding("FAULT", f"{folder} takes no file ({first_line(error)})", "set runtime.store elsewhere")
    if lacks_flock(folder):
        yield Finding("FAULT", f"the store, {store.folder}, is on a file system without flock", STORE_WITH_FLOCK)


def _dvc_locks(dvc_folder: Path) -> Iterator[Finding]:
    """DVC's other kind of lock is a hard link, and takes any file that the usual kind has left for a held one."""
    if not dvc_folder.is_dir():
        return
    locks = [dvc_folder / name for name in _DVC_LOCKS]
    ask = [sys.executable, "-m", "dvc", "config", "core.hardlink_lock"]
    answer = subprocess.run(ask, cwd=dvc_folder.parent, capture_output=True, text=True, check=False)
    if answer.stdout.strip().lower() == "true":
        if old := [str(lock) for lock in locks if lock.is_file() and lock.stat().st_nlink == 1]:
            cause = "DVC cannot take its lock: core.hardlink_lock is set, and its old lock files are in the way"
            yield Finding("FAULT", cause, f"while no DVC runs, rm -f {shlex.join(old)}")
    elif lacks_flock(dvc_folder):
        fix = f"dvc config core.hardlink_lock true && rm -f {shlex.join(map(str, locks))}"
        yield Finding("FAULT", f"DVC cannot take its lock: {dvc_folder} is on a file system without flock", fix)
