"""Tiny image encoders with random weights, of transformers' real classes."""

import torch
import transformers

_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def save_tiny_encoder(folder, kind="dinov2", seed=0):
    torch.manual_seed(seed)
    if kind == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**_SIZES))
    elif kind == "vit":  # a classifier, which has no pooling layer
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**_SIZES, intermediate_size=8))
    else:
        small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = transformers.CLIPModel(transformers.CLIPConfig(text_config=small, vision_config=_SIZES))
    model.save_pretrained(folder)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return folder
