"""A synthetic project: a Wan pipeline with random weights, and MP4s that each fill its one bucket."""

import json
import math
import string
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
from diffusers import UniPCMultistepScheduler
from safetensors.torch import save_file
from transformers import T5Tokenizer, UMT5EncoderModel

from pipeline_lib.bench.cases import Shape, Size, StepCase, case_for
from pipeline_lib.bench.footage import caption, distinct_copy, write_footage
from pipeline_lib.bench.timing import Setting
from pipeline_lib.dataset.curate import curate
from pipeline_lib.dataset.scan import scan
from pipeline_lib.fileio import write_json
from pipeline_lib.models.loading.weights import random_source
from pipeline_lib.project import Project
from pipeline_lib.sampling.plan import plan_samples

_FPS = 16
_SHARD_BYTES = 2**31
_PIECES = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
_TINY_TEXT_ENCODER = {"vocab_size": len(_PIECES), "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def made_up_project(folder: Path, setting: Setting, shape: Shape, clips: int) -> tuple[Project, pd.DataFrame]:
    """A project and its samples. The footage is 2.25 times as high as the bucket, as 1080p is for 480p."""
    frames, height, width = shape
    model = folder.parent / "wan"
    raw = folder / "raw"
    case = case_for("step", setting.size)
    if not model.exists():
        save_random_wan(model, case, setting)
    raw.mkdir(parents=True)
    seconds = frames // _FPS + 3
    content = write_footage(folder / "one.mp4", seconds, height * 9 // 4, width * 9 // 4).read_bytes()
    for number in range(clips):
        (raw / f"{number}.mp4").write_bytes(distinct_copy(content, number))
        (raw / f"{number}.txt").write_text(caption(number))
    bucket = {"resolution": math.ceil(math.sqrt(height * width)), "frames": frames}
    params = {
        "data": {"source": "raw"},
        "model": {"name": str(model)},
        "train": {"method": "lora", "batches_per_step": 1, "lora": {"rank": case.lora.rank}, "optimizer": {"lr": 1e-4}},
        "buckets": {"table": [bucket], "fps": _FPS, "max_windows": 1, "aspect_ratios": [f"{width}:{height}"]},
        "runtime": {"processes": 1, "nodes": "auto", "tuned": True if setting.size is Size.PUBLISHED else "auto"},
    }
    (folder / "params.yaml").write_text(json.dumps(params))
    project = Project.load(folder / "params.yaml", folder)
    files = scan(project.sources, project.store, None, project.workers, [])
    return project, plan_samples(curate(files, 0, 0), project.params.buckets, project.model.spec.grid).samples


def save_random_wan(folder: Path, case: StepCase, setting: Setting, text_encoder: dict[str, int] | None = None) -> None:
    """Write a diffusers folder. Without sizes for it, the text encoder has the real width and is otherwise tiny."""
    vae = case_for("vae", setting.size)
    sizes = (text_encoder or _TINY_TEXT_ENCODER) | {"d_model": case.config["text_dim"]}
    _save_random(UMT5EncoderModel, sizes, folder / "text_encoder", setting)
    _save_random(vae.kind, vae.config, folder / "vae", setting)
    _save_random(case.kind, case.config, folder / "transformer", setting)
    T5Tokenizer(vocab=[(piece, -1.0) for piece in _PIECES], extra_ids=0).save_pretrained(folder / "tokenizer")
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    scheduler.save_pretrained(folder / "scheduler")
    write_json(folder / "model_index.json", {"_class_name": "WanPipeline"})


def _save_random(kind: Any, config: dict[str, Any], folder: Path, setting: Setting) -> None:
    """Write random weights a shard at a time, so that a 14B model needs little memory."""
    source = random_source(kind, config, setting.device)
    is_diffusers = hasattr(kind, "from_config")
    stem = "diffusion_pytorch_model" if is_diffusers else "model"
    if is_diffusers:
        source.model.save_config(folder)
    else:
        source.model.config.save_pretrained(folder)
    shards: dict[str, list[str]] = defaultdict(list)
    written = 0
    for name, empty in source.model.state_dict().items():
        if name != "encoder.embed_tokens.weight":  # which is tied to `shared.weight`
            shards[f"{stem}-{written // _SHARD_BYTES:05}.safetensors"].append(name)
            written += empty.numel() * setting.dtype.itemsize
    for file, names in shards.items():
        weights = {name: source.read(name)[0].to(setting.dtype).cpu() for name in names}
        save_file(weights, folder / file, {"format": "pt"})
    places = {name: file for file, names in shards.items() for name in names}
    write_json(folder / f"{stem}.safetensors.index.json", {"metadata": {}, "weight_map": places})
