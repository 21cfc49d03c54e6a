"""Wan's transformer, its sequence parallelism, and the family that loads its components."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from PIL import Image
from torch import Tensor, nn
from transformers import CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from pipeline_lib.models.attention import attend, rotate
from pipeline_lib.models.denoiser import BlockDenoiser, Predictor, with_gradient
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.loading.components import Component
from pipeline_lib.models.loading.weights import WeightSource, load_component
from pipeline_lib.models.noise_schedule import FlowMatching
from pipeline_lib.models.optimizations.compile import vary
from pipeline_lib.models.protocols import ImageEncoder, SequenceGroup, TextEncoder
from pipeline_lib.models.wan.comfyui import open_single_file
from pipeline_lib.models.wan.vae import WanVAE


class WanPredictor(Predictor):
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        super().__init__(transformer, dtype)
        # Wan keeps this in fp32, which autocast would undo.
        embedder = transformer.condition_embedder.time_embedder
        embedder.forward = partial(_without_autocast, embedder.forward)

    def forward(self, noisy: Tensor, timestep: Tensor, text: Tensor, features: Tensor | None = None) -> Tensor:
        _, patch_height, patch_width = self.transformer.config.patch_size
        frame_tokens = noisy.shape[3] // patch_height * (noisy.shape[4] // patch_width)
        if timestep.ndim == 2:
            timestep = timestep.repeat_interleave(frame_tokens, 1)
            timestep = self.group.split(timestep) if self.group else timestep
        features = None if features is None else features.to(self.dtype)
        with self.computing(noisy.device, noisy.shape[2] * frame_tokens):
            return self.transformer(noisy.to(self.dtype), timestep, text.to(self.dtype), features).sample.float()


class WanDenoiser(BlockDenoiser):
    predictor_class, blocks_name, stock_block = WanPredictor, "blocks", WanTransformerBlock.forward

    def enable_sequence_parallel(self, group: SequenceGroup) -> None:
        super().enable_sequence_parallel(group)
        _shard_sequence(self.transformer, group)

    def _block_inputs(self, is_first: bool, *arguments: Any, **named: Any) -> tuple[Any, ...]:
        hidden, *rest = arguments
        group = self._predictor.group
        return (group.split(hidden) if group and is_first else hidden), *rest

    def _for_one_graph(self, *inputs: Any) -> tuple[Any, ...]:
        hidden, text, time, rotary = with_gradient(inputs[0]), *inputs[1:]
        vary(hidden, 0, 1)
        vary(text, 0)
        vary(time, *range(time.ndim - 2))
        for table in rotary:
            vary(table, 1)
        return hidden, text, time, rotary


def _without_autocast(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return forward(features)


def _shard_sequence(transformer: Any, group: SequenceGroup) -> None:
    """The caller splits the tokens before the first block; they are gathered here, where they are narrowest."""
    tokens = 0

    def count(module: nn.Module, inputs: object, rotary: tuple[Tensor, Tensor]) -> None:
        nonlocal tokens
        tokens = rotary[0].shape[1]

    transformer.rope.register_forward_hook(count)
    transformer.proj_out.register_forward_hook(lambda module, inputs, output: group.gather(output, tokens))
    for block in transformer.blocks:
        block.attn1.set_processor(UlyssesAttnProcessor(group))


class UlyssesAttnProcessor:
    def __init__(self, group: SequenceGroup) -> None:
        self._group = group

    def __call__(self, attn: Any, hidden: Tensor, text: None, mask: None, rotary: tuple[Tensor, Tensor]) -> Tensor:
        # The norms span all heads, so they come before the exchange. Positions come after it, and stay whole.
        value = attn.to_v(hidden)
        query, key = attn.norm_q(attn.to_q(hidden)).type_as(value), attn.norm_k(attn.to_k(hidden)).type_as(value)
        joined = torch.stack([query, key, value], dim=2).unflatten(3, (attn.heads, -1)).transpose(2, 3).flatten(3)
        query, key, value = self._group.to_heads(joined, tokens=rotary[0].shape[1]).chunk(3, dim=3)
        attended = attend(rotate(query, *rotary), rotate(key, *rotary), value)
        return attn.to_out[0](self._group.to_tokens(attended, attn.heads).flatten(2))


class WanFamily(DiffusersFamily):
    transformer_class, pipeline_class, denoiser_class = WanTransformer3DModel, WanPipeline, WanDenoiser
    noise_schedule = FlowMatching()

    @property
    def stock_classes(self) -> tuple[str, str]:
        return "WanImageToVideoPipeline" if self._spec.image else "WanPipeline", "WanTransformer3DModel"

    def vae(self, device: torch.device, dtype: torch.dtype) -> WanVAE:
        return WanVAE(self._load(AutoencoderKLWan, "vae", dtype).to(device))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        return self._text_encoder(UMT5EncoderModel, device, dtype)

    def image_encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        processor = load_component(CLIPImageProcessorPil, self._components["image_processor"])
        return _ClipFeatures(processor, self._load(CLIPVisionModel, "image_encoder", dtype).to(device))

    def scheduler(self) -> Any:
        config = self._components["scheduler"].config
        return getattr(diffusers, config["_class_name"]).from_config(config)

    def _open_file(self, kind: Any, component: Component) -> WeightSource:
        return open_single_file(kind, component)


class _ClipFeatures:
    def __init__(self, processor: Any, model: Any) -> None:
        self._processor, self._model = processor, model

    @torch.no_grad()
    def encode(self, pixels_hwc: Tensor) -> Tensor:
        pixels = self._processor(images=Image.fromarray(pixels_hwc.numpy()), return_tensors="pt").pixel_values
        return self._model(pixels.to(self._model.device), output_hidden_states=True).hidden_states[-2][0]
