"""`reelmill bench`."""

import argparse
import json
from pathlib import Path
from typing import Any

from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.cli.values import whole
from pipeline_lib.errors import ReelmillError

_DEFAULT_PARTS = ("vae", "vae-wan22", "vae-cogvideox", "vae-image", "step", "loop")
_OTHER_PARTS = (
    "vae-ltx",
    "step-cogvideox",
    "step-ltx",
    "memory",
    "extract",
    "scan",
    "decode",
    "repro",
    "schedule",
    "loader",
)
_LARGE_PARTS = ("scale", "ray", "review", "learn")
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
    "step-ltx",
    "vae-ltx",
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
        f"{', '.join(_OTHER_PARTS)}. There are also {', '.join(_LARGE_PARTS)}. "
        f"The proof has {', '.join(PROOF_PARTS)}",
    )
    add("--repeats", type=whole(1), metavar="N", help="timed runs of each path (5 on a GPU, 3 on a CPU), or seeds (3)")
    add("--small", action="store_true", help="rehearse with models of toy sizes, whose figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument_group("for --part scale").add_argument(
        "--rows",
        action="append",
        type=whole(100),
        metavar="N",
        help="run only this size; may be repeated. By default 100000, 1000000 and 10000000, with 60 GB in TMPDIR",
    )
    add = parser.add_argument_group("for --part learn").add_argument
    add("--footage", type=Path, metavar="DIR", help="also train on crops of the videos in this folder")
    add("--task", action="append", choices=("demo", "footage", "lora"), help="run only this; may be repeated")
    add(
        "--vary",
        action="append",
        nargs="+",
        type=_setting,
        metavar="KEY=VALUE",
        help="also train from scratch with the demo's recipe, changed in these keys; may be repeated",
    )


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text} is not KEY=VALUE, such as train.optimizer.lr=0.005")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def run(arguments: argparse.Namespace) -> None:
    chosen = set(arguments.part or ())
    if "learn" not in chosen and (arguments.footage or arguments.task or arguments.vary):
        raise ReelmillError("--footage, --task and --vary are for the benchmark of learning. Add --part learn.")
    if "scale" not in chosen and arguments.rows:
        raise ReelmillError("--rows is for the benchmark of large datasets. Add --part scale.")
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

    learn = None
    if "learn" in chosen:
        from pipeline_lib.bench.learn.compare import LearnOptions

        variations = [dict(each) for each in arguments.vary or ()]
        learn = LearnOptions(PRESETS["demo"], arguments.task or (), arguments.footage, variations)
    parts = sorted(chosen or _DEFAULT_PARTS)
    run_bench(parts, arguments.repeats, arguments.json, make_project, arguments.small, learn, arguments.rows or ())


def _run_proof(arguments: argparse.Namespace, chosen: set[str]) -> None:
    if unknown := chosen - {*PROOF_PARTS, "all"}:
        raise ReelmillError(f"the proof has no --part {min(unknown)}. It has {', '.join(PROOF_PARTS)}.")
    if arguments.json:
        raise ReelmillError("--proof writes its figures to proof.json in its folder. Leave out --json.")

    from pipeline_lib.bench.proof.run import run_proof
    from pipeline_lib.cli.template import project_files

    parts = [part for part in PROOF_PARTS if not chosen or chosen & {part, "all"}]
    run_proof(arguments.proof, parts, arguments.repeats, arguments.small, project_files)
