"""A Wan 2.1 pipeline of the real classes, tiny and with random weights."""

import json
import string
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from pipeline_lib.models.wan.spec import WanSpec


def tiny_vae(seed=0):
    torch.manual_seed(seed)
    vae = AutoencoderKLWan(base_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1)
    for name, parameter in vae.named_parameters():
        if name.endswith("gamma"):  # All ones, as they start, would hide a gain that is left out.
            parameter.data.uniform_(0.5, 1.5)
    return vae.requires_grad_(False).eval()


def tiny_transformer(seed=0, **changes):
    torch.manual_seed(seed)
    return WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=16, freq_dim=32, ffn_dim=32, num_layers=2, **changes
    )


def real_spec(layers=30, heads=12, ffn_dim=8960):
    """Of Wan 2.1 1.3B, or with 40, 40 and 13824 of 14B."""
    with torch.device("meta"):
        transformer = WanTransformer3DModel(num_layers=layers, num_attention_heads=heads, ffn_dim=ffn_dim)
        return WanSpec.of_configs(transformer.config, AutoencoderKLWan().config, {"shift": 3})


def save_tiny_wan(folder, seed=0):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation, "é"]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    torch.manual_seed(seed)
    config = UMT5Config(vocab_size=len(pieces), d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    pipeline = WanPipeline(tokenizer, UMT5EncoderModel(config), tiny_vae(seed), scheduler, tiny_transformer(seed))
    pipeline.save_pretrained(folder)
    # As published: the config unties the embeddings, and the file holds only the shared one.
    config_file = folder / "text_encoder/config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"tie_word_embeddings": False}))
    return folder


if __name__ == "__main__":
    save_tiny_wan(Path(sys.argv[1]))
