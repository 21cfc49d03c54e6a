"""An export's model card, in the form that the Hugging Face hub shows."""

import io
import json
import re
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from ruamel.yaml import YAML

from pipeline_lib import __version__
from pipeline_lib.conditioning.cached import trained_masks
from pipeline_lib.conditioning.control import NONE
from pipeline_lib.config.schema import CARD_SECTIONS, Params
from pipeline_lib.fileio import safe_name
from pipeline_lib.inference.manifest import ExportManifest
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.lora.save import COMFY_FILE, LORA_FILE
from pipeline_lib.models.spec import ALL_SIGMAS

_MOST_SHAPES = 12


def model_card(
    params: Params,
    model: LocatedModel,
    manifest: ExportManifest,
    classes: tuple[str, str] | None,
    step: int,
    kind: str,
    data: dict[str, Any] | None,
) -> str:
    """`classes` names diffusers' pipeline and transformer, and `kind` the weights: raw or ema."""
    base = _inline(params.model.name)
    title = "A video model trained from scratch"
    if model.is_pretrained:
        title = f"A {'LoRA' if manifest.is_lora else 'fine-tune'} of {base}"
    if file := _base_file(model):
        title += f", in the weights of {_inline(file.name)}"
    facts = [f"Trained with Reelmill {__version__} for {step:,} steps, at {manifest.fps:g} frames a second."]
    if kind == "ema":
        facts.append("These are the EMA weights.")
    if (sigmas := model.spec.sigmas) != ALL_SIGMAS:
        facts.append(f"It is for the {'high' if sigmas[0] else 'low'}-noise expert alone.")
    elif model.spec.boundary is not None:
        facts.append("`high_noise` and `low_noise` each hold one expert's, and each took half of the steps.")
    if manifest.trigger:
        facts.append(f"Its trigger is {_inline(manifest.trigger)}.")
    if trained_masks(params).gives_frames:
        facts.append(f"It was trained with these frame masks: {', '.join(manifest.masks)}.")
    if controls := [kind for kind in manifest.controls if kind != NONE]:
        facts.append(f"It was trained with these controls: {', '.join(controls)}.")
    if licence := model.spec.licence:
        facts.append(f"Like its base model, it is under the [{licence.name}]({licence.url}). {licence.terms}")

    command = ["reelmill", "generate", _prompt(manifest), "--model", "THIS_FOLDER"]
    if model.spec.image:
        command += ["--first-image", "first.png"]
    if controls:
        command += ["--control", "control.mp4"]
    use = []
    if classes:
        use.append(_fenced(_snippet(params, model, manifest, *classes), "python"))
    if file and manifest.is_lora and not params.export.merged:
        use.append(
            f"That loads the transformer of {base}, which gives the trained model only if {_inline(file.name)} is a "
            "copy of it. If it is a fine-tune, export with `export.merged`, or use ComfyUI or the command below."
        )
    use.append(_fenced(shlex.join(command), "sh"))
    if manifest.is_lora:
        files = " and ".join(f"`{PurePosixPath(expert, COMFY_FILE)}`" for expert in model.experts)
        where = "to `models/loras/`" if len(model.experts) == 1 else "to `models/loras/`, under two names"
        use.append(f"For ComfyUI, copy {files} {where}. Strength 1 is what was trained.")
    if manifest.is_lora and params.export.merged:
        use.append("`merged/transformer` is the base model's transformer with the LoRA added in.")

    text = io.StringIO()
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(params.model_dump(mode="json", include=set(CARD_SECTIONS)), text)
    sections = [_front_matter(model, manifest, bool(classes)), f"# {title}", " ".join(facts), "## Use", *use]
    if data:
        sections += ["## Data", *_data(data)]
    return "\n\n".join([*sections, "## Params", _fenced(text.getvalue().strip(), "yaml")]) + "\n"


def _front_matter(model: LocatedModel, manifest: ExportManifest, loads_in_diffusers: bool) -> str:
    base_model = None
    if model.is_pretrained and not _base_file(model):
        base_model = model.components["transformer"].repository.hub_id
    licence = model.spec.licence
    fields = {
        "license": licence and "other",
        "license_name": licence and safe_name(licence.name),
        "license_link": licence and licence.url,
        "base_model": base_model,
        "library_name": "diffusers" if loads_in_diffusers else None,
        "pipeline_tag": "image-to-video" if model.spec.image else "text-to-video",
        "tags": ["reelmill", "lora"] if manifest.is_lora else ["reelmill"],
        "instance_prompt": manifest.trigger,
    }
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items() if value), "---"])


def _snippet(params: Params, model: LocatedModel, manifest: ExportManifest, pipeline: str, transformer: str) -> str:
    spec = model.spec
    frames, height, width = manifest.shapes[0]
    base = f"{pipeline}.from_pretrained({params.model.name!r}"
    if model.commit:
        base += f", revision={model.commit!r}"
    merged = manifest.is_lora and params.export.merged and _base_file(model)
    is_adapter = manifest.is_lora and not merged
    imports = [f"from diffusers import {pipeline}" + ("" if is_adapter else f", {transformer}")]
    before = []
    after = []
    for name, expert in model.experts.items():
        is_second = expert.spec.sigmas[1] < 1
        if is_adapter:
            options = f", subfolder={name!r}, adapter_name={name!r}" if name else ""
            options += ", load_into_transformer_2=True" if is_second else ""
            after.append(f"pipeline.load_lora_weights(folder, weight_name={LORA_FILE!r}{options})")
        else:
            subfolder = str(PurePosixPath(name, "merged/transformer" if merged else "transformer"))
            component = "transformer_2" if is_second else "transformer"
            before.append(f"{component} = {transformer}.from_pretrained(folder, subfolder={subfolder!r}, dtype=dtype)")
            base += f", {component}={component}"
    load = [*before, f"pipeline = {base}, dtype=dtype)", *after]
    call = [f"prompt={_prompt(manifest)!r}", f"num_frames={frames}", f"height={height}", f"width={width}"]
    if spec.image:
        imports.append("from diffusers.utils import load_image")
        call.insert(0, "image=load_image('first.png')")
    if manifest.controls != [NONE]:
        imports.append("import imageio.v3 as iio\nfrom PIL import Image")
        load.append(
            f"control = [Image.fromarray(each) for each in iio.imread('control.mp4', plugin='pyav')[:{frames}]]"
        )
        imports += spec.control_imports
        call.insert(0, spec.control_argument)
    if spec.audio:
        call.append(f"frame_rate={manifest.fps:g}")
    defaults = manifest.inference
    chosen = {
        "negative_prompt": defaults.negative_prompt,
        "guidance_scale": defaults.guidance,
        "guidance_scale_2": defaults.guidance_2,
    }
    call += [f"{name}={value!r}" for name, value in chosen.items() if value]
    scheduler = model.components.get("scheduler")
    if defaults.shift and scheduler and not scheduler.config.get("use_dynamic_shifting"):
        name = "flow_shift" if "flow_shift" in scheduler.config else "shift"
        load.append("scheduler = pipeline.scheduler")
        load.append(f"pipeline.scheduler = type(scheduler).from_config(scheduler.config, {name}={defaults.shift})")
    call.append(f"max_sequence_length={spec.text_length}")
    return "\n".join(
        [
            *("import torch", *imports, "", "folder = 'THIS_FOLDER'"),
            "device, dtype = ('cuda', torch.bfloat16) if torch.cuda.is_available() else ('cpu', torch.float32)",
            *load,
            f"output = pipeline.to(device)({', '.join(call)})",
            "frames, audio = output.frames[0], output.audio[0]" if spec.audio else "frames = output.frames[0]",
        ]
    )


def _base_file(model: LocatedModel) -> Path | None:
    return model.components["transformer"].file if model.is_pretrained else None


def _data(data: dict[str, Any]) -> list[str]:
    counts = (
        "Files trained on: {files:,}. They gave {samples:,} samples, of which {stills:,} are images. "
        "Validation samples: {held_out_samples:,}.".format(**data)
    )
    rows = [f"| {frames} | {height} | {width} | {number:,g} |" for frames, height, width, number in data["shapes"]]
    header = ["| frames | height | width | samples in an epoch |", "| --- | --- | --- | --- |"]
    return [counts, "\n".join(header + rows[:_MOST_SHAPES])]


def _prompt(manifest: ExportManifest) -> str:
    return f"{manifest.trigger}, your prompt" if manifest.trigger else "your prompt"


def _ticks(text: str, least: int) -> str:
    """More backticks than any run of them in the text, so that it cannot end its own quotation."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _inline(text: str) -> str:
    text = " ".join(text.split())
    ticks = _ticks(text, 1)
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _fenced(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
