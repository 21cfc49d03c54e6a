"""`reelmill bench`."""

import argparse
from pathlib import Path

from pipeline_lib.cli.values import whole
from pipeline_lib.errors import ReelmillError

_DEFAULT_PARTS = ("vae", "vae-wan22", "vae-cogvideox", "vae-image", "step", "loop")
_OTHER_PARTS = ("step-cogvideox", "memory", "extract", "scan", "decode", "repro", "schedule", "loader")
_LARGE_PARTS = ("scale", "review")
# The most important first.
PROOF_PARTS = (
    "checks",
    "wan-1.3b",
    "step",
    "vae",
    "wan-14b",
    "loop",
    "vae-cogvideox",
    "vae-wan22",
    "extract",
    "step-cogvideox",
    "vae-image",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--proof", type=Path, metavar="DIR", help="check and time a GPU for up to 20 minutes, and write it all here")
    add(
        "--part",
        action="append",
        choices=list(dict.fromkeys([*_DEFAULT_PARTS, *_OTHER_PARTS, *_LARGE_PARTS, *PROOF_PARTS, "all"])),
        metavar="NAME",
        help=f"run only this; may be repeated. By default: {', '.join(_DEFAULT_PARTS)}. `all` adds "
        f"{', '.join(_OTHER_PARTS)}. There are also {' and '.join(_LARGE_PARTS)}. "
        f"The proof has {', '.join(PROOF_PARTS)}",
    )
    add("--repeats", type=whole(1), metavar="N", help="timed runs of each path (5 on a GPU, 3 on a CPU)")
    add("--small", action="store_true", help="rehearse with models of toy sizes, whose figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")


def run(arguments: argparse.Namespace) -> None:
    chosen = set(arguments.part or ())
    if arguments.proof:
        _run_proof(arguments, chosen)
        return
    known = {*_DEFAULT_PARTS, *_OTHER_PARTS}
    if unknown := chosen - known - {*_LARGE_PARTS, "all"}:
        raise ReelmillError(f"--part {min(unknown)} is a part of the proof. Add --proof DIR.")
    if "all" in chosen:
        chosen = chosen - {"all"} | known

    from pipeline_lib.bench.run import run_bench
    from pipeline_lib.cli.init import make_project

    run_bench(sorted(chosen or _DEFAULT_PARTS), arguments.repeats, arguments.json, make_project, arguments.small)


def _run_proof(arguments: argparse.Namespace, chosen: set[str]) -> None:
    if unknown := chosen - {*PROOF_PARTS, "all"}:
        raise ReelmillError(f"the proof has no --part {min(unknown)}. It has {', '.join(PROOF_PARTS)}.")
    if arguments.json:
        raise ReelmillError("--proof writes its figures to proof.json in its folder. Leave out --json.")

    from pipeline_lib.bench.proof.run import run_proof
    from pipeline_lib.cli.template import project_files

    parts = [part for part in PROOF_PARTS if not chosen or chosen & {part, "all"}]
    run_proof(arguments.proof, parts, arguments.repeats, arguments.small, project_files)
