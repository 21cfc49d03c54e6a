"""Run the proof's parts, each in a process of its own, so that one that fails or hangs does not stop the rest."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pipeline_lib.bench.proof.rows import results_page
from pipeline_lib.console import pluralize, quiet_libraries, say
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.fileio import read_json, write_json, write_text
from pipeline_lib.parallel.devices import count_gpus

FORMAT_VERSION = 1
PART_SECONDS = 8 * 60
ALL_SECONDS = 20 * 60
_LEAST_SECONDS = 20  # in which a part could get anywhere
_STOPPED = "stopped at its time limit"

ProjectFiles = Callable[[str, str | None], dict[str, bytes]]
"""A preset and a source -> the files of a new project."""


def run_proof(
    folder: Path, parts: Sequence[str], repeats: int | None, small: bool, project_files: ProjectFiles
) -> None:
    """Adds to what `folder` holds from earlier runs of other parts."""
    deadline = time.monotonic() + ALL_SECONDS
    if folder.exists() and not folder.is_dir():
        raise ReelmillError(f"{folder} (--proof) is a file. Give a folder's name.")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "proof.json").is_file():
        raise ReelmillError(f"{folder} (--proof) holds other files, and no earlier proof. Give a new folder.")
    if not count_gpus():
        say("There is no GPU here, so this is a rehearsal on the CPU at toy sizes. Its figures prove nothing.")
        small = True
    results = read_json(folder / "proof.json").get("parts", {}) if (folder / "proof.json").is_file() else {}
    if any(each.get("is_rehearsal", small) != small for each in results.values()):
        kind = "measurements, and this is a rehearsal" if small else "a rehearsal"
        raise ReelmillError(f"{folder} (--proof) holds {kind}. Give a new folder.")
    _write(folder, results)
    left_over = []
    for part in parts:
        seconds = min(PART_SECONDS, deadline - time.monotonic())
        found = None
        if seconds >= _LEAST_SECONDS:
            found = _run_in_process(part, folder, seconds, repeats, small, project_files)
        if found is None or (found["outcome"] == _STOPPED and seconds < PART_SECONDS):  # That is no fault of its own.
            results.setdefault(part, {"outcome": "not run"})
            left_over.append(part)
        else:
            results[part] = found
            say(f"{part}: {found['outcome']}, in {found['seconds']:.0f} s")
        _write(folder, results)
    say(f"\n{results_page(results, details=False)}\nThe figures are in {folder}, as proof.json and results.md.")
    if left_over:
        options = " ".join(f"--part {part}" for part in left_over)
        say(f"The {ALL_SECONDS // 60} minutes are over. To add the rest, run this again with {options}")
    if failed := [part for part in parts if part not in left_over and results[part]["outcome"] != "done"]:
        logs = ", ".join(str(folder / f"{part}.log") for part in failed)
        raise ReelmillError(f"{pluralize(len(failed), 'part')} of the proof did not end well. See {logs}.")


def _write(folder: Path, results: dict[str, Any]) -> None:
    write_json(folder / "proof.json", {"format_version": FORMAT_VERSION, "parts": results})
    write_text(folder / "results.md", results_page(results, details=True))


def _run_in_process(
    part: str, folder: Path, seconds: float, repeats: int | None, small: bool, project_files: ProjectFiles
) -> dict[str, Any]:
    """Its figures, which it saves as they come, with its outcome."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="reelmill-proof-", ignore_cleanup_errors=True) as name:
        work = Path(name)
        write_json(work / "figures.json", {})
        arguments = part, work, (folder / f"{part}.log").absolute(), repeats, small, project_files
        process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        process.start()
        try:
            process.join(seconds)
            code = process.exitcode
        finally:
            if process.is_alive():
                _kill_with_children(process.pid)
            process.join()
        figures = read_json(work / "figures.json")
    if code is None:
        outcome = _STOPPED
    elif code:
        outcome = f"failed: {figures.pop('error', f'it ended with status {code}')}"
    else:
        outcome = "done"
    return {"outcome": outcome, "seconds": time.monotonic() - started} | figures


def _kill_with_children(pid: int | None) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _work(part: str, work: Path, log: Path, repeats: int | None, small: bool, project_files: ProjectFiles) -> None:
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    quiet_libraries()
    figures: dict[str, Any] = {}
    try:
        from pipeline_lib.bench.proof.parts import run_part

        for _ in run_part(part, work, repeats, small, project_files, figures):
            write_json(work / "figures.json", figures)
    except Exception as error:  # Whatever it is, it belongs in the proof.
        write_json(work / "figures.json", figures | {"error": first_line(error)})
        if isinstance(error, ReelmillError):
            sys.exit(f"error: {error}")
        raise
