"""`reelmill continue`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from pipeline_lib.cli.values import step, whole
from pipeline_lib.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN", help="a run's key or folder (this project's last)")
    add("--step", type=step, metavar="N", help="the checkpoint to go on from: a number, or best (the newest)")
    add("--steps", type=whole(1), metavar="N", help="how many more (up to train.steps; at its end, a quarter more)")
    add("--no-run", action="store_true", help="only write params.yaml, for `dvc repro` or `dvc exp run` to use")


def run(arguments: argparse.Namespace) -> None:
    from pipeline_lib.maintenance.continuation import prepare_continuation

    prepare_continuation(Path.cwd(), arguments.run, arguments.step, arguments.steps)
    if arguments.no_run:
        return say("Now run `dvc repro`.")
    command = [sys.executable, "-m", "dvc", "repro"]
    # The stages run `python`, which must be this one even if its environment is not active.
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
    if os.name == "nt":
        sys.exit(subprocess.run(command, env=environment).returncode)
    os.execve(sys.executable, command, environment)  # DVC then gets this process's signals.
