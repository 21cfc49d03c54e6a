"""The benchmark's cases at a size for tests: narrow, but wide enough that activations outweigh what is fixed."""

from dataclasses import replace

from pipeline_lib.bench.cases import PUBLISHED, BenchLora, Size, StepCase, case_for

_BLOCKS = {"num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 64}
_CONFIGS = {
    "vae": {"base_dim": 16},
    "vae-wan22": {"base_dim": 32},
    "vae-cogvideox": {"block_out_channels": [16, 32, 32, 64], "norm_num_groups": 4},
    "vae-ltx": case_for("vae-ltx", Size.TINY).config,
    "step-ltx": case_for("step-ltx", Size.TINY).config,
    "vae-image": {"block_out_channels": [32, 64, 128, 128]},
    "step": _BLOCKS | {"ffn_dim": 512, "text_dim": 128},
    "step-cogvideox": _BLOCKS | {"text_embed_dim": 128, "time_embed_dim": 32},
}


def narrow_case(part):
    shape = (9, 64, 64) if part.endswith("ltx") else (5, 32, 32)
    case = replace(PUBLISHED[part], config=PUBLISHED[part].config | _CONFIGS[part], shapes=(shape,))
    return replace(case, lora=BenchLora(8, 8)) if isinstance(case, StepCase) else case
