"""The command line. Each command imports only what it needs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pipeline_lib import __version__
from pipeline_lib.console import quiet_libraries
from pipeline_lib.errors import plain_errors

_BENCH_PARTS = ("vae", "step", "schedule")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("reelmill", description="From a folder of videos to a video diffusion model.")
    parser.add_argument("--version", action="version", version=f"reelmill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    init = commands.add_parser("init", help="make a project folder, ready for `dvc repro`")
    init.add_argument("folder", type=Path, metavar="DIR")

    bench = commands.add_parser("bench", help="time the tuned paths beside stock diffusers, and simulate the schedule")
    bench.add_argument("--part", action="append", choices=_BENCH_PARTS, help="run only this part; may be repeated")
    bench.add_argument("--repeats", type=_positive, default=7, metavar="N", help="timed runs of each path (7)")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    quiet_libraries()
    with plain_errors(f"reelmill {arguments.command}"):
        if arguments.command == "init":
            from pipeline_lib.cli.init import init_project

            init_project(arguments.folder)
        else:
            from pipeline_lib.bench.run import run_bench

            run_bench(arguments.part or _BENCH_PARTS, arguments.repeats, arguments.json)
