"""The command line. Each command imports only what it needs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pipeline_lib import __version__
from pipeline_lib.cli import bench, continuation, generate, store
from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.cli.values import number, step, text, whole
from pipeline_lib.console import quiet_libraries
from pipeline_lib.errors import plain_errors
from pipeline_lib.utils.environment import tune_garbage_collection


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("reelmill", description="From a folder of videos to a video diffusion model.")
    parser.add_argument("--version", action="version", version=f"reelmill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    init = commands.add_parser("init", help="make a project folder, ready for `dvc repro`")
    init.add_argument("folder", type=Path, metavar="DIR")
    init.add_argument("--preset", choices=PRESETS, default="demo", help="the model to write params.yaml for (demo)")
    init.add_argument("--source", type=text, metavar="PATH", help="your footage: a folder, manifest or tar (data/raw)")
    init.add_argument("--all-keys", action="store_true", help="write every key into a preset's params.yaml")

    review = commands.add_parser("review", help="watch the clips in a browser, and correct their captions and crops")
    review.add_argument("--port", type=whole(0, 65535), default=0, metavar="N", help="on 127.0.0.1 (any free one)")
    review.add_argument("--no-browser", action="store_true", help="only print the page's address")
    clips = commands.add_parser("clips", help="write the clips out as files with captions, for other tools")
    clips.add_argument("folder", type=Path, metavar="DIR", help="a new folder")
    continuation.add_arguments(
        commands.add_parser("continue", help="train on from the last run, after the footage or params have changed")
    )

    commands.add_parser("status", help="say what `dvc repro` would run and encode, and whether training would restart")
    commands.add_parser("doctor", help="check this machine, its libraries and the project, and say how to fix them")
    store.add_arguments(
        commands.add_parser("store", help="show, verify, prune, push or pull cached latents and checkpoints")
    )

    check = commands.add_parser("check", help="compare Reelmill with upstream diffusers on a model's real weights")
    check.add_argument("model", nargs="?", metavar="MODEL", help="a diffusers folder or hub id (params.yaml's)")

    generate.add_arguments(commands.add_parser("generate", help="inference: generate a video with an exported model"))

    export = commands.add_parser("export", help="export any step that has a checkpoint or validation videos")
    export.add_argument("run", nargs="?", metavar="RUN", help="a run's key or folder, or a checkpoint (params.yaml's)")
    export.add_argument("--step", type=step, metavar="N", help="a step's number, or best (the newest)")
    export.add_argument(
        "--weights", choices=("auto", "raw", "ema"), default="auto", help="auto is the EMA if there is one"
    )
    export.add_argument("--merged", action="store_true", help="also write the transformer with the LoRA merged in")
    export.add_argument("-o", "--output", type=Path, metavar="DIR", help="a new folder (in outputs/exports)")

    forecast = commands.add_parser("forecast", help="disk, VRAM, hours and truncated captions, without the weights")
    forecast.add_argument("--gpu-gib", type=number(1, 10_000), metavar="X", help="for GPUs with this VRAM; no hours")
    forecast.add_argument("--gpus", type=whole(1), default=1, metavar="N", help="how many of those a node has (1)")
    forecast.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")

    bench.add_arguments(commands.add_parser("bench", help="time the optimized paths against baselines, or test a GPU"))
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    quiet_libraries()
    if argv is None:  # Otherwise the process is another program's.
        tune_garbage_collection()
    with plain_errors(f"reelmill {arguments.command}"):
        if arguments.command == "init":
            from pipeline_lib.cli.init import init_project

            init_project(arguments.folder, arguments.preset, arguments.source, arguments.all_keys)
        elif arguments.command == "review":
            from pipeline_lib.review.server import review

            review(Path.cwd(), arguments.port, opens_browser=not arguments.no_browser)
        elif arguments.command == "clips":
            from pipeline_lib.review.clip_files import write_clips

            write_clips(Path.cwd(), arguments.folder)
        elif arguments.command == "continue":
            continuation.run(arguments)
        elif arguments.command == "status":
            from pipeline_lib.status.run import status

            status(Path.cwd())
        elif arguments.command == "doctor":
            from pipeline_lib.maintenance.doctor import doctor

            doctor(Path.cwd())
        elif arguments.command == "store":
            store.run(arguments)
        elif arguments.command == "check":
            from pipeline_lib.maintenance.parity import check_model

            check_model(Path.cwd(), arguments.model)
        elif arguments.command == "generate":
            generate.run(arguments)
        elif arguments.command == "forecast":
            from pipeline_lib.forecast.run import forecast

            forecast(Path.cwd(), arguments.gpu_gib, arguments.gpus, arguments.json)
        elif arguments.command == "export":
            from pipeline_lib.config.schema import Export
            from pipeline_lib.export.checkpoint import export_checkpoint

            settings = Export(weights=arguments.weights, merged=arguments.merged)
            export_checkpoint(Path.cwd(), arguments.run, arguments.step, settings, arguments.output)
        else:
            bench.run(arguments)
