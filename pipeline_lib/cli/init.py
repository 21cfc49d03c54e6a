"""Make a project, beside whatever is in its folder already."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.cli.template import IGNORE_FILES, project_files
from pipeline_lib.console import listing, pluralize, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import check_project_path, user_path
from pipeline_lib.utils.object_storage import is_url
from pipeline_lib.utils.source_patterns import split_pattern


def init_project(folder: Path, preset: str = "demo", source: str | None = None, all_keys: bool = False) -> None:
    """`reelmill init`: make the project, and say what footage it has and which commands come next."""
    is_committed = make_project(folder, preset, source, all_keys)
    captioner = PRESETS[preset].get("caption.model")
    if source and not is_url(source):  # Listing a bucket can take long, and `scan` keeps what it reads.
        say(_describe_footage(_find_source(source, folder), captioner))
    is_demo = preset == "demo" and not source
    commands = []
    if folder.resolve() != Path.cwd():
        quoted = f'"{folder}"' if os.name == "nt" else shlex.quote(str(folder))
        commands.append(f"cd {quoted}")
    if not is_committed:
        commands.append(f'git commit -m "{COMMIT_MESSAGE}"')
    if not is_demo:
        commands += ["reelmill forecast", "dvc repro caption", "reelmill review"]
    commands.append("dvc repro")

    if is_demo:
        heading = f"Made {folder}. To run the demo:"
    elif source:
        heading = f"Made {folder}. Then:"
    else:
        heading = f"Made {folder}. Put your videos and captions in {folder / 'data/raw'}. Then:"
    say("\n  ".join([heading, *commands]))


def _describe_footage(place: Path, captioner: str | None) -> str:
    """From names and captions alone, so that it is quick: `scan` opens the files."""
    import pyarrow.compute as pc  # The benchmark's model parts run without these.

    from pipeline_lib.config.schema import Columns
    from pipeline_lib.dataset.captions import list_entries
    from pipeline_lib.utils.archives import PICTURE_SUFFIXES

    try:
        entries, _ = list_entries(place, Columns(), skip=[])
    except ReelmillError as error:
        return f"The footage cannot be listed yet: {error}"
    usable = entries.filter(pc.equal(entries["problem"], ""))
    paths = set(usable["path"].to_pylist())
    images = sum(path.lower().endswith(PICTURE_SUFFIXES) for path in paths)
    uncaptioned = len(usable["path"].filter(pc.equal(pc.list_value_length(usable["captions"]), 0)).unique())
    text = f"Found {pluralize(len(paths) - images, 'video')} and {pluralize(images, 'image')} in {place}"
    if not paths:
        text += ". Put your footage there, or correct data.source in params.yaml."
    elif not uncaptioned:
        text += ", all with captions."
    elif captioner:
        text += f". Without a caption: {uncaptioned:,}, for which {captioner} will write them (caption.model)."
    else:
        text += f". Without a caption: {uncaptioned:,}, which are skipped unless you set caption.model."
    if len(unusable := entries.filter(pc.not_equal(entries["problem"], ""))):
        listed = listing(unusable["path"].to_pylist(), unusable["problem"].to_pylist(), "")
        text += f"\nNot usable: {len(unusable):,}{listed}"
    return text


def make_project(folder: Path, preset: str = "demo", source: str | None = None, all_keys: bool = False) -> bool:
    """Write a project's files and set up git and DVC. Returns whether the files were committed."""
    check_project_path(folder)
    if folder.exists() and not folder.is_dir():
        raise ReelmillError(f"{folder} is a file. Give a folder.")
    if shutil.which("git") is None:
        raise ReelmillError("git is not installed, and DVC needs it. Install git and run this again.")
    place = None  # of the footage
    inner = None  # the same from the project's folder, if it is within that
    name = None  # for data.source
    if source and is_url(source):
        name = _checked_url(source)
    elif source:
        place = _find_source(source, folder)
        if folder.resolve() in place.parents:
            inner = place.relative_to(folder.resolve())
        name = (inner or place).as_posix()
    files = project_files(preset, "./demo" if name == "demo" else name, all_keys)
    _check_nothing_overwritten(folder, files)
    for own in (folder / "data", folder / "outputs"):
        if own.exists():
            say(f"From now on git ignores what is new in {own}; see .gitignore.")
    if place and inner:
        # git must ignore the footage, or `dvc exp run` would commit it. DVC must still see it, for `dvc add`.
        footage = inner if place.is_dir() else inner.parent
        if footage != Path():
            files[".gitignore"] += f"/{_escape_glob(footage.as_posix())}/\n".encode()
        else:
            say(f"Add the footage that {inner} lists to .gitignore, or `dvc exp run` may commit it.")
    for each, content in files.items():
        _write_or_append(folder / each, content)
    if not os.path.lexists(folder / "data/raw"):
        (folder / "data/raw").mkdir(parents=True)
    return start_tracking(folder, list(files))


def _checked_url(source: str) -> str:
    from pipeline_lib.config.schema import without_secret  # The benchmark's model parts run without pydantic.
    from pipeline_lib.preflight import remote_source_problem, source_place

    try:
        problem = remote_source_problem(source_place(without_secret(source), Path.cwd()))
    except ValueError as error:
        problem = str(error)
    if problem:
        raise ReelmillError(f"--source: {problem}. Nothing was made.")
    return source


def _find_source(source: str, folder: Path) -> Path:
    from pipeline_lib.preflight import SOURCE_FILES  # The benchmark's model parts run without what that imports.

    place = user_path(source, Path.cwd()).resolve()
    if not split_pattern(place)[0].exists():
        raise ReelmillError(f"there is no folder or file {place} (--source). Check the path; nothing was made.")
    if place.is_file() and not place.name.lower().endswith(SOURCE_FILES):
        raise ReelmillError(f"{place} (--source) is no manifest or .tar. Give the folder that holds the videos.")
    if folder.resolve().is_relative_to(place):
        raise ReelmillError(f"{folder} is within the footage's folder, which is never written to. Choose another.")
    return place


def _check_nothing_overwritten(folder: Path, files: dict[str, bytes]) -> None:
    """Refuse a folder that has a file which init writes, or one which DVC deletes before a stage writes it."""
    results = re.findall(r"(?:data|outputs)/[\w./]+\w", files["dvc.yaml"].decode())
    names = dict.fromkeys(name for name in (*files, "dvc.lock", *results) if name not in IGNORE_FILES)
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        cause = f"{folder} is not an empty folder: it has {', '.join(taken[:3])}, and init overwrites nothing"
        raise ReelmillError(f"{cause}. Choose another; data.source can point anywhere.")


def _escape_glob(path: str) -> str:
    return "".join(f"\\{letter}" if letter in "\\*?[" else letter for letter in path)


def _write_or_append(path: Path, content: bytes) -> None:
    """Write a file. An ignore file that is there already only gets the lines that it lacks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        known = path.read_bytes().splitlines()
        content = b"\n" + b"".join(line + b"\n" for line in content.splitlines() if line not in known)
        say(f"Added Reelmill's lines to the end of {path}")
    with path.open("ab") as file:
        file.write(content)


COMMIT_MESSAGE = "Start a Reelmill project"
_FALLBACK_IDENTITY = {"user.name": "Reelmill", "user.email": "reelmill@localhost"}


def start_tracking(folder: Path, names: list[str]) -> bool:
    """Set up git and DVC. Returns whether it committed, which in a user's own repository is left to them."""
    # 1 is for a file in a repository that does not ignore it.
    is_own = _run(folder, "git", "check-ignore", "--quiet", "dvc.yaml", check=False).returncode != 1
    if is_own:
        _run(folder, "git", "init", "--quiet")
    if not (folder / ".dvc").is_dir():
        options = ["--quiet"]
        if not (folder / ".git").exists():
            options.append("--subdir")
        _run(folder, sys.executable, "-m", "dvc", "init", *options)
        _run(folder, sys.executable, "-m", "dvc", "config", "core.analytics", "false")
        names.append(".dvc/config")
    _run(folder, "git", "add", "--force", "--", *names)
    if not is_own:
        return False
    # `dvc exp run` commits, and needs a commit to start from.
    for key, value in _FALLBACK_IDENTITY.items():
        if _run(folder, "git", "config", key, check=False).returncode:
            _run(folder, "git", "config", key, value)
    return _run(folder, "git", "commit", "--quiet", "--message", COMMIT_MESSAGE, check=False).returncode == 0


def _run(folder: Path, *command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"DVC_NO_ANALYTICS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if check and done.returncode:
        raise ReelmillError(f"`{shlex.join(command)}` failed in {folder}: {done.stderr.strip()}")
    return done
