"""The configs of the published models that the presets name, without their weights."""

import json

import diffusers
import pandas as pd
import transformers
from accelerate import init_empty_weights
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder

from pipeline_lib.bench.cases import PUBLISHED
from pipeline_lib.cli.template import project_files
from pipeline_lib.config import load_params
from pipeline_lib.config.load import flattened
from pipeline_lib.project import Project
from tests.support.projects import set_params
from tests.support.tiny_ltx import SCHEDULE


def _wan(part, vae="vae", experts=False, image=False, **changes):
    transformer = diffusers.WanTransformer3DModel(**PUBLISHED[part].config | changes)
    scales = {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48} if vae == "vae-wan22" else {}
    parts = {
        "transformer": transformer,
        "vae": diffusers.AutoencoderKLWan(**PUBLISHED[vae].config, **scales),
        "scheduler": diffusers.UniPCMultistepScheduler(flow_shift=3.0),
        "text_encoder": transformers.UMT5Config(
            d_model=4096, d_ff=10240, num_layers=24, num_heads=64, vocab_size=256384
        ),
    }
    parts |= {"transformer_2": transformer} if experts else {}
    parts |= (
        {"image_encoder": transformers.CLIPVisionConfig(hidden_size=1280, num_attention_heads=16, patch_size=14)}
        if image
        else {}
    )
    return {"_class_name": "WanPipeline", "boundary_ratio": 0.875 if experts else None}, parts


def _cogvideox(**changes):
    return {"_class_name": "CogVideoXPipeline"}, {
        "transformer": diffusers.CogVideoXTransformer3DModel(**changes),
        "vae": diffusers.AutoencoderKLCogVideoX(),
        "scheduler": diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction"),
        "text_encoder": transformers.T5Config(d_model=4096, d_ff=10240, num_layers=24, num_heads=64),
    }


def _vace(part, layers):
    _, parts = _wan(part)
    transformer = diffusers.WanVACETransformer3DModel(**PUBLISHED[part].config, vace_layers=list(layers))
    return {"_class_name": "WanVACEPipeline"}, parts | {"transformer": transformer}


def _ltx():
    gemma = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "vocab_size": 262208}
    gemma |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024}
    connectors = {"per_modality_projections": True, "proj_bias": True, "rope_type": "split"}
    for stream, head_dim in (("video", 128), ("audio", 64)):
        own = {"num_attention_heads": 32, "attention_head_dim": head_dim, "num_layers": 8}
        connectors |= {f"{stream}_connector_{key}": value for key, value in own.items()}
        connectors[f"{stream}_gated_attn"] = True
    return {"_class_name": "LTX2Pipeline"}, {
        "transformer": diffusers.LTX2VideoTransformer3DModel(**PUBLISHED["step-ltx"].config | {"num_layers": 48}),
        "vae": diffusers.AutoencoderKLLTX2Video(**PUBLISHED["vae-ltx"].config),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(),
        "vocoder": LTX2Vocoder(),
        "connectors": diffusers.LTX2TextConnectors(**connectors),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULE),
        "text_encoder": transformers.Gemma3Config(text_config=gemma),
    }


_5B = {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True}
_MODELS = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": lambda: _wan("step"),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": lambda: _wan("memory"),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": lambda: _wan(
        "memory", image=True, in_channels=36, image_dim=1280, added_kv_proj_dim=5120
    ),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": lambda: _wan(
        "step", "vae-wan22", in_channels=48, out_channels=48, num_attention_heads=24, ffn_dim=14336
    ),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": lambda: _wan("memory", experts=True),
    "Wan-AI/Wan2.1-VACE-1.3B-diffusers": lambda: _vace("step", range(0, 30, 2)),
    "Wan-AI/Wan2.1-VACE-14B-diffusers": lambda: _vace("memory", range(0, 40, 5)),
    "diffusers/LTX-2.3-Diffusers": _ltx,
    "zai-org/CogVideoX-2b": _cogvideox,
    "zai-org/CogVideoX-5b": lambda: _cogvideox(**_5B),
    "zai-org/CogVideoX-5b-I2V": lambda: _cogvideox(**_5B, in_channels=32, use_learned_positional_embeddings=True),
    "stabilityai/sd-vae-ft-mse": lambda: (None, {"": diffusers.AutoencoderKL(**PUBLISHED["vae-image"].config)}),
    "google/flan-t5-base": lambda: (None, {"": transformers.T5Config(d_model=768)}),
}


def save_configs(hub_id, root):
    """Under its id, which a folder of that name then stands for."""
    with init_empty_weights():
        index, parts = _MODELS[hub_id]()
    for role, part in parts.items():
        (getattr(part, "save_config", None) or part.save_pretrained)(root / hub_id / role)
    if index:
        (root / hub_id / "model_index.json").write_text(json.dumps(index))


def preset_project(root, name, settings):
    """With the configs of its published model, and no weights."""
    path = root / "params.yaml"
    path.write_bytes(project_files(name, None)["params.yaml"])
    values = flattened(load_params(set_params(path, settings)).model_dump())
    for hub_id in {each for key, each in values.items() if key.startswith("model.") and "/" in str(each)}:
        save_configs(hub_id, root)
    return Project.load(path, root)


def one_sample_a_row(project):
    """For each row of `buckets.table`, at the aspect that has the most pixels."""
    buckets, grid = project.params.buckets, project.model.spec.grid
    rows = []
    for number, row in enumerate(buckets.table):
        height, width = max(grid.sizes(row.resolution, buckets.aspect_ratios), key=lambda size: size[0] * size[1])
        ids = {"sample_id": number, "clip_id": number, "split": "train"}
        rows.append(row.model_dump() | {"height": height, "width": width, "aspect": ""} | ids)
    return pd.DataFrame(rows)
