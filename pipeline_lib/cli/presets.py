"""Starting values for each kind of model, as changes to the defaults."""

from typing import Any


def _rows(*rows: tuple[float, ...]) -> list[dict[str, float]]:
    return [dict(zip(("resolution", "frames", "batch_size", "keep_prob"), (*row, 1.0), strict=False)) for row in rows]


_SIDE_MODELS = {"caption.model": "Qwen/Qwen3-VL-8B-Instruct", "evaluate.encoder": "facebook/dinov2-small"}
_LORA = _SIDE_MODELS | {
    "train.method": "lora",
    "train.steps": 2000,
    "train.batches_per_step": 1,
    "train.optimizer.lr": 1e-4,
    "evaluate.samples_per_prompt": 1,
    "evaluate.steps": 30,
    "evaluate.loss_timesteps": 4,
    "evaluate.loss_samples": 16,
    "runtime.checkpoint_every": 250,
    "runtime.evaluate_every": 250,
    "runtime.sample_count": 1,
    "curate.max_holdout": 4,
    "export.inference_defaults": True,
}

_WAN_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
# `sample_neg_prompt` of the authors' code, which they use for every video, whatever the prompt's language.
_WAN_NEGATIVE_PROMPT = "\N{FULLWIDTH COMMA}".join(
    [
        *("色调艳丽", "过曝", "静态", "细节模糊不清", "字幕", "风格", "作品", "画作", "画面", "静止", "整体发灰"),
        *("最差质量", "低质量", "JPEG压缩残留", "丑陋的", "残缺的", "多余的手指", "画得不好的手部", "画得不好的脸部"),
        *("畸形的", "毁容的", "形态畸形的肢体", "手指融合", "静止不动的画面", "杂乱的背景", "三条腿", "背景人很多"),
        "倒着走",
    ]
)
# The lower rows take the clips that are too short or too small for the upper ones. 632 is 480×832 at 16:9, and 480
# takes standard definition.
_WAN_VIDEOS = (632, 81, 1, 0.3), (632, 33, 1), (480, 33, 1), (632, 17, 1), (480, 17, 1), (320, 17, 2)
_WAN = _LORA | {
    "train.lora.targets": _WAN_TARGETS,
    "train.caption_dropout": 0.05,
    "buckets.fps": 16,
    "buckets.table": _rows(*_WAN_VIDEOS, (632, 1, 4), (480, 1, 4), (320, 1, 4)),
    "evaluate.guidance": 5,
    "evaluate.shift": 5,
    "evaluate.negative_prompt": _WAN_NEGATIVE_PROMPT,
}
_WAN_14B = _WAN | {"buckets.table": _rows(*_WAN_VIDEOS[1:], (632, 1, 2), (480, 1, 2), (320, 1, 4))}
_COGVIDEOX = _LORA | {
    "train.lora.rank": 64,
    "train.lora.alpha": 64,
    "buckets.fps": 8,
    "buckets.aspect_ratios": ["3:2"],
    "buckets.table": _rows((588, 49, 1), (588, 17, 1), (320, 17, 2), (588, 1, 4)),
    "evaluate.steps": 50,
}
_VACE = {
    "train.control.file": 1.0,
    "train.control.edges": 0.0,
    "train.control.references": 0,
    "train.lora.targets": [f"vace_blocks.*.{each}" for each in _WAN_TARGETS],
}
# 640 is 480×832 at 16:9. A bucket has under 4,096 tokens, beyond which the model's shift grows steeply.
_LTX_VIDEOS = (640, 73, 1, 0.5), (640, 49, 1), (480, 49, 1), (640, 25, 1), (480, 25, 1), (320, 25, 2)
_LTX = _LORA | {
    "model.name": "diffusers/LTX-2.3-Diffusers",
    "train.fp8": True,
    "train.masks.image_head": 0.3,
    "train.caption_dropout": 0.05,
    "train.timesteps.distribution": "logit_normal",
    "train.timesteps.uniform_share": 0.1,
    "buckets.fps": 24,
    "buckets.table": _rows(*_LTX_VIDEOS, (640, 1, 4), (480, 1, 4), (320, 1, 4)),
}
_SCRATCH = _SIDE_MODELS | {
    "model.scratch.init": "local",
    "train.optimizer.name": "muon",
    "train.optimizer.lr": 5e-4,
    "train.optimizer.weight_decay": 0.01,
    "train.timesteps.distribution": "logit_normal",
    "train.timesteps.shift_tokens": 4096,  # where Stable Diffusion 3 has a shift of 3 too
    "evaluate.steps": 30,
    "runtime.keep_sampled_weights": True,
    "curate.max_holdout": 1000,
}

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {  # The params.yaml that ships has these.
        "model.scratch.vae": "builtin-16",
        "model.scratch.init": "local",
        "train.steps": 1100,
        "train.optimizer.name": "muon",
        "train.optimizer.lr": 0.01,
        "train.optimizer.betas": (0.85, 0.99),
        "train.schedule.warmup_steps": 15,
        "train.timesteps.distribution": "logit_normal",
        "train.timesteps.shift": 3.5,
        "train.timesteps.shift_tokens": 48,
    },
    "wan-1.3b": _WAN
    | {
        "model.name": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        "evaluate.guidance": 6,
        "evaluate.shift": 8,
        "runtime.sample_every": 250,
    },
    "wan-14b": _WAN_14B | {"model.name": "Wan-AI/Wan2.1-T2V-14B-Diffusers"},
    "wan-i2v": _WAN
    | {
        "model.name": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        "train.lora.targets": [*_WAN_TARGETS, "add_k_proj", "add_v_proj"],
        "buckets.table": _rows(*_WAN_VIDEOS[1:]),
        "evaluate.shift": 3,
    },
    "wan-2.2-5b": _WAN
    | {
        "model.name": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        "train.masks.image_head": 0.3,
        "buckets.fps": 24,
        "buckets.table": _rows(
            *((950, 121, 1, 0.3), (950, 49, 1), (632, 25, 1), (480, 25, 1), (320, 25, 2)),
            *((950, 1, 4), (480, 1, 4), (320, 1, 4)),
        ),
    },
    "wan-2.2-a14b": _WAN_14B
    | {
        "model.name": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
        "model.expert": "both",
        "train.steps": 4000,  # half for each
        "train.fp8": True,  # Both are held in RAM.
        "runtime.checkpoint_every": 500,
        "runtime.evaluate_every": 500,
        "runtime.sample_every": 1000,
        "evaluate.guidance": 4,
        "evaluate.guidance_2": 3,
        "evaluate.shift": 12,
    },
    "wan-vace-1.3b": _WAN | _VACE | {"model.name": "Wan-AI/Wan2.1-VACE-1.3B-diffusers"},
    "wan-vace-14b": _WAN_14B | _VACE | {"model.name": "Wan-AI/Wan2.1-VACE-14B-diffusers", "train.fp8": True},
    "ltx-2": _LTX,
    "ltx-2-control": _LTX
    | {
        "train.control.file": 1.0,
        "train.control.edges": 0.0,
        "train.masks.image_head": 0.2,
        "train.optimizer.lr": 2e-4,
        "train.lora.targets": [
            *(f"attn{n}.{each}" for n in (1, 2) for each in _WAN_TARGETS[:4]),
            "ff.net.0.proj",
            "ff.net.2",
        ],
        "buckets.table": _rows(*_LTX_VIDEOS[1:], (640, 1, 4), (480, 1, 4), (320, 1, 4)),
    },
    "cogvideox-2b": _COGVIDEOX | {"model.name": "zai-org/CogVideoX-2b"},
    "cogvideox-5b": _COGVIDEOX | {"model.name": "zai-org/CogVideoX-5b"},
    "cogvideox-i2v": _COGVIDEOX | {"model.name": "zai-org/CogVideoX-5b-I2V", "buckets.table": _rows((588, 49, 1))},
    "scratch-sd": _SCRATCH
    | {
        "model.scratch.vae": "stabilityai/sd-vae-ft-mse",
        "model.scratch.text_encoder": "google/flan-t5-base",
        "model.scratch.layers": 12,
        "model.scratch.heads": 12,
        "model.scratch.head_dim": 64,
        "model.scratch.ffn_dim": 3072,
        "train.steps": 100_000,
        "train.schedule.warmup_steps": 1000,
        "buckets.table": _rows((256, 16, 4), (256, 1, 32)),
        "runtime.checkpoint_every": 2000,
        "runtime.evaluate_every": 2000,
        "runtime.sample_every": 2000,
    },
    "multi-node": _SCRATCH
    | {
        "model.scratch.vae": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        "model.scratch.text_encoder": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        "model.scratch.layers": 30,
        "model.scratch.heads": 12,
        "model.scratch.head_dim": 128,
        "model.scratch.ffn_dim": 8960,
        "model.text_length": 512,
        "train.steps": 200_000,
        "train.batches_per_step": 64,
        "train.schedule.warmup_steps": 2000,
        "train.phases": [
            {"name": "images", "steps": 20_000, "bucket_weights": [0, 0, 0, 0, 0, 1]},
            {"name": "low", "steps": 150_000, "bucket_weights": [0, 0, 9, 1, 0, 1], "masks": {"image_head": 0.1}},
            {"name": "high", "bucket_weights": [1, 2, 0, 0, 1, 0], "masks": {"image_head": 0.1}, "lr": 2e-4},
        ],
        "buckets.fps": 16,
        "buckets.table": _rows((632, 81, 1), (632, 33, 2), (256, 81, 6), (256, 33, 14), (632, 1, 16), (256, 1, 64)),
        "curate.holdout": 0.001,
        **dict.fromkeys(("runtime.processes", "runtime.nodes", "runtime.plugin"), "auto"),
        "runtime.sp_size": 1,
        "runtime.checkpoint_every": 1000,
        "runtime.evaluate_every": 2000,
        "runtime.sample_every": 2000,
    },
}
