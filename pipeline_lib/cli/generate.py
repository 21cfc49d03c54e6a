"""`reelmill generate`."""

import argparse
from dataclasses import fields
from pathlib import Path

from pipeline_lib.cli.values import number, text, whole
from pipeline_lib.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", type=text, metavar="PROMPT")
    add(
        "--model",
        type=Path,
        default=Path("outputs/model"),
        metavar="PATH",
        help="an export or a LoRA snapshot (outputs/model)",
    )
    add("--base", metavar="NAME", help="its base model's folder, hub id or transformer file, if that has moved")

    add = parser.add_argument_group("conditioning frames").add_argument
    add("--first-image", type=Path, metavar="FILE", help="image-to-video: start from this image")
    add("--last-image", type=Path, metavar="FILE", help="end on this image")
    add("--extend", type=Path, metavar="VIDEO", help="continue this video, which the output begins with")
    add("--context", type=whole(1), metavar="N", help="how many of its last frames the model sees (as trained)")

    add = parser.add_argument_group("control, for Wan VACE and LTX-2").add_argument
    add("--control", type=Path, metavar="VIDEO", help="follow this control video, such as one of depth or pose")
    add("--derive", choices=("edges", "grey", "blur"), help="derive the control from that video, as in training")
    add("--mask", type=Path, metavar="FILE", help="inpaint that video where this video or image is white")
    add("--reference", type=Path, action="append", default=[], metavar="IMAGE", help="for VACE; may be repeated")

    add = parser.add_argument_group("inference").add_argument
    add("--frames", type=whole(1), metavar="N", help="frames, conditioning frames included (as trained)")
    add("--height", type=whole(1), metavar="N", help="in pixels (as trained)")
    add("--width", type=whole(1), metavar="N", help="in pixels (as trained)")
    add("--steps", type=whole(1, 1000), default=30, metavar="N", help="inference steps (30)")
    add(
        "--guidance",
        type=number(1, 100),
        metavar="X",
        help="the CFG scale; 1 turns it off (the export's, or else the model's)",
    )
    add("--shift", type=number(0.01, 1000), metavar="X", help="the flow shift (the export's, or else the model's)")
    add("--negative-prompt", type=text, metavar="TEXT", help="what CFG steers away from (the export's, or none)")
    add("--seed", type=whole(0), default=0, metavar="N", help="with the prompt, it decides the noise (0)")

    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, metavar="PATH", help="an .mp4, a .gif or a folder for PNGs (in outputs/generated)")
    add("--format", choices=("mp4", "gif", "png"), help="by default that of --output, or mp4")
    add("--fps", type=number(0.01, 1000), metavar="X", help="frames a second (as trained)")
    add("--shrink", type=whole(1, 4096), default=1, metavar="N", help="divide the sides of PNG frames by N")
    add("--every", type=whole(1), default=1, metavar="N", help="keep every Nth PNG frame")


def run(arguments: argparse.Namespace) -> None:
    from pipeline_lib.inference.output import Output

    output = Output.choose(arguments.output, arguments.format, arguments.prompt, arguments.shrink, arguments.every)

    from pipeline_lib.inference.generate import generate
    from pipeline_lib.inference.request import GenerationRequest

    request = GenerationRequest(**{field.name: getattr(arguments, field.name) for field in fields(GenerationRequest)})
    output.write(*generate(arguments.model, request, arguments.base))
    say(f"Wrote {output.path}")
