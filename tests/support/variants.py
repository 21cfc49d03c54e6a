"""A tiny pipeline of the real classes, with random weights, for each kind of checkpoint."""

import io
import json
import string
from dataclasses import dataclass, field

import diffusers
import sentencepiece
import torch
import transformers

from tests.support.tiny_ltx import ltx
from tests.support.tiny_wan import save_tiny_wan, tiny_transformer

TEXT = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
CLIP = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
NATIVE = (32, 48)


def wan_22_vae():
    torch.manual_seed(0)
    sizes = {"base_dim": 4, "decoder_base_dim": 8, "z_dim": 6, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
    scales = {"latents_mean": torch.randn(6).tolist(), "latents_std": (0.5 + torch.rand(6)).tolist()}
    patches = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    return diffusers.AutoencoderKLWan(**sizes, **scales, **patches)


def wan(folder, *, image=False, clip=False, experts=False, five_b=False):
    parts = diffusers.WanPipeline.from_pretrained(save_tiny_wan(folder / "plain")).components
    changes = {"in_channels": 36} if image else {}
    if five_b:
        parts["vae"], changes = wan_22_vae(), {"in_channels": 6, "out_channels": 6}
    if clip:
        changes |= {"image_dim": 8, "added_kv_proj_dim": 24}
        vision = transformers.CLIPVisionConfig(**CLIP, image_size=8, patch_size=4, projection_dim=4)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(vision)
        parts["image_processor"] = transformers.CLIPImageProcessorPil(size={"height": 8, "width": 8}, crop_size=8)
    parts["transformer"] = tiny_transformer(0, **changes)
    parts["transformer_2"] = tiny_transformer(1, **changes) if experts else None
    kind = diffusers.WanImageToVideoPipeline if image else diffusers.WanPipeline
    kind(**parts, boundary_ratio=0.875 if experts else None, expand_timesteps=five_b).save_pretrained(folder / "model")
    return folder / "model"


def vace(folder, **changes):
    parts = diffusers.WanPipeline.from_pretrained(save_tiny_wan(folder / "plain")).components
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 32, "ffn_dim": 32}
    sizes |= {"num_layers": 3, "vace_layers": [0, 2]}
    parts["transformer"] = diffusers.WanVACETransformer3DModel(**sizes | changes)
    diffusers.WanVACEPipeline(**parts).save_pretrained(folder / "model")
    return folder / "model"


def save_sentencepiece(folder):
    """As CogVideoX publishes its tokenizer: with no tokenizer.json."""
    model, text = io.BytesIO(), [string.ascii_letters + string.digits + "&,;é", "clip number a cat"]
    special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        vocab_size=71,
        hard_vocab_limit=False,
        minloglevel=2,
        **special,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spiece.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    return transformers.AutoTokenizer.from_pretrained(folder)


def cogvideox_vae(**changes):
    torch.manual_seed(0)
    sizes = {"block_out_channels": (4, 4, 8, 8), "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
    vae = diffusers.AutoencoderKLCogVideoX(**sizes, **changes)
    vae.encoder.conv_out.conv.bias.data[4:] = -26  # A narrow posterior: the stock pipeline draws its image from it.
    return vae


def cogvideox(folder, *, version="5b", image=False, scheduler=diffusers.CogVideoXDDIMScheduler):
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2, "time_embed_dim": 8}
    sizes |= {"in_channels": 8 if image else 4, "out_channels": 4, "text_embed_dim": 16, "sample_frames": 9}
    sizes |= {"sample_height": NATIVE[0] // 8, "sample_width": NATIVE[1] // 8}
    if version != "2b":
        sizes |= {"use_rotary_positional_embeddings": True, "use_learned_positional_embeddings": image}
    if version == "1.5":
        sizes |= {"patch_size_t": 2, "patch_bias": False, "use_learned_positional_embeddings": False}
        sizes |= {"sample_height": 12, "sample_width": 12, "ofs_embed_dim": 8 if image else None}
    vae = cogvideox_vae(scaling_factor=1.15 if version == "2b" else 0.7, invert_scale_latents=version == "1.5")
    transformer = diffusers.CogVideoXTransformer3DModel(**sizes)
    if sizes.get("use_learned_positional_embeddings"):
        transformer.patch_embed.pos_embedding.normal_()
    schedule = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    kind = diffusers.CogVideoXImageToVideoPipeline if image else diffusers.CogVideoXPipeline
    kind(
        tokenizer=save_sentencepiece(folder / "tokenizer"),
        text_encoder=transformers.T5EncoderModel(transformers.T5Config(vocab_size=80, **TEXT)),
        vae=vae,
        transformer=transformer,
        scheduler=scheduler(**schedule, clip_sample=False, snr_shift_scale=3.0 if version == "2b" else 1.0),
    ).save_pretrained(folder)
    (folder / "tokenizer/tokenizer.json").unlink()
    save_sentencepiece(folder / "tokenizer")
    return folder


def image_vae(folder):
    """As sd-vae-ft-mse is published: its config has no scaling_factor."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    diffusers.AutoencoderKL(**blocks, block_out_channels=[4] * 4, norm_num_groups=2).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key != "scaling_factor"}))
    return folder


def whole_t5(folder):
    """With its decoder, and in the older form that some are published in."""
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=80, **TEXT))
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    save_sentencepiece(folder)
    return folder


def whole_clip(folder):
    torch.manual_seed(0)
    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
    ]
    transformers.CLIPTokenizer(vocab={word: number for number, word in enumerate(words)}, merges=[]).save_pretrained(
        folder
    )
    text = CLIP | {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 20}
    config = transformers.CLIPConfig(text_config=text, vision_config=CLIP | {"image_size": 8, "patch_size": 4})
    transformers.CLIPModel(config).save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class Variant:
    make: object
    options: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)


DPM = {"scheduler": diffusers.CogVideoXDPMScheduler}
PRETRAINED = {
    "wan2.1": Variant(wan),
    "wan2.1-i2v": Variant(wan, {"image": True, "clip": True}),
    "wan2.2-5b": Variant(wan, {"five_b": True}),
    "wan2.2-high": Variant(wan, {"experts": True}, {"model.expert": "high_noise"}),
    "wan2.2-i2v-low": Variant(wan, {"experts": True, "image": True}, {"model.expert": "low_noise"}),
    "cog-2b": Variant(cogvideox, {"version": "2b"}),
    "cog-5b": Variant(cogvideox, DPM),
    "cog-5b-i2v": Variant(cogvideox, {"image": True}),
    "cog-1.5": Variant(cogvideox, {"version": "1.5"} | DPM),
    "cog-1.5-i2v": Variant(cogvideox, {"version": "1.5", "image": True}),
}
LTX = {f"ltx-{version}": Variant(ltx, {"version": version}) for version in ("2.0", "2.3", "2.5")}
VARIANTS = PRETRAINED | LTX | {"vace": Variant(vace)}
SCRATCH = ["scratch-image-t5", "scratch-wan-umt5", "scratch-cog-clip"]


class Zoo:
    """Makes each model when it is first asked for. Shared: a test that changes one takes a copy."""

    def __init__(self, folder):
        self._folder, self._made = folder, {}

    def folder(self, name):
        if name not in self._made:
            others = {"image-vae": image_vae, "t5": whole_t5, "clip": whole_clip}
            variant = VARIANTS.get(name) or Variant(others[name])
            self._made[name] = variant.make(self._folder / name, **variant.options)
        return self._made[name]

    def settings(self, name):
        if name in VARIANTS:
            return {"model.name": self.folder(name)} | VARIANTS[name].settings
        if name == "scratch":
            return {}
        vae, text = {
            "scratch-image-t5": ("image-vae", "t5"),
            "scratch-wan-umt5": ("wan2.1", "wan2.1"),
            "scratch-cog-clip": ("cog-5b", "clip"),
        }[name]
        return {"model.scratch.vae": self.folder(vae), "model.scratch.text_encoder": self.folder(text)}
