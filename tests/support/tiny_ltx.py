"""LTX-2 pipelines of the real classes and compression ratios, tiny and with random weights."""

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors

FROM_2_3 = {"gated_attn": True, "cross_attn_mod": True, "audio_gated_attn": True, "audio_cross_attn_mod": True}
FROM_2_3 |= {"use_prompt_embeddings": False, "perturbed_attn": True, "rope_type": "split"}
FROM_2_5 = {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
SCHEDULE = {"use_dynamic_shifting": True, "base_shift": 0.95, "max_shift": 2.05, "shift_terminal": 0.1}
SCHEDULE |= {"base_image_seq_len": 1024, "max_image_seq_len": 4096}


def tokenizer():
    """Of bytes. Like Gemma's, it begins each text with a token of its own."""
    tokens = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", padding_side="left"
    )


def gemma(version):
    """One layer sees a window that long captions exceed, and one sees all."""
    text = {"vocab_size": 270, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 12}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    if version == "2.5":
        text |= {"global_head_dim": 8, "hidden_size_per_layer_input": 0}
        return transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=text))
    vision = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config)


def connectors(version):
    audio_head_dim = 8 if version == "2.0" else 4
    sizes = {"video_connector_attention_head_dim": 8, "audio_connector_attention_head_dim": audio_head_dim}
    for stream in ("video", "audio"):
        own = {"num_attention_heads": 2, "num_layers": 1, "num_learnable_registers": 4}
        sizes |= {f"{stream}_connector_{key}": value for key, value in own.items()}
    if version != "2.0":
        sizes |= {"per_modality_projections": True, "video_hidden_dim": 16, "audio_hidden_dim": 8, "proj_bias": True}
        sizes |= {"video_gated_attn": True, "audio_gated_attn": True, "rope_type": "split"}
    return diffusers.LTX2TextConnectors(caption_channels=16, text_proj_in_factor=3, **sizes)


def transformer(version, heads=2):
    sizes = {"in_channels": 4, "out_channels": 4, "num_attention_heads": heads, "attention_head_dim": 8}
    sizes |= {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": heads}
    sizes |= {"audio_attention_head_dim": 4, "cross_attention_dim": 8 * heads, "audio_cross_attention_dim": 4 * heads}
    changes = {"2.0": {}, "2.3": FROM_2_3, "2.5": FROM_2_3 | FROM_2_5}[version]
    return diffusers.LTX2VideoTransformer3DModel(**sizes, **changes, num_layers=2, caption_channels=16)


def with_statistics(vae):
    """Zeros and ones, as they start, would hide a normalisation that is left out."""
    vae.latents_mean.normal_()
    vae.latents_std.uniform_(0.5, 1.5)
    return vae


def ltx(folder, *, version="2.3"):
    torch.manual_seed(0)
    widths = {"latent_channels": 4, "block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (8, 16, 32)}
    depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 4}
    ratios = {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    sound = {"base_channels": 4, "num_res_blocks": 1, "latent_channels": 2, "mel_bins": 8, "resolution": 32}
    residuals = {"resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
    diffusers.LTX2Pipeline(
        tokenizer=tokenizer(),
        text_encoder=gemma(version),
        connectors=connectors(version),
        transformer=transformer(version),
        vae=with_statistics(diffusers.AutoencoderKLLTX2Video(**widths, **depths, **ratios)),
        audio_vae=with_statistics(diffusers.AutoencoderKLLTX2Audio(**sound)),
        vocoder=LTX2Vocoder(in_channels=16, hidden_channels=64, **residuals),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULE),
    ).save_pretrained(folder)
    return folder
