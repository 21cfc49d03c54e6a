"""Wan's transformer, its sequence parallelism, and the family that loads its components."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from PIL import Image
from torch import Tensor, nn
from transformers import CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from pipeline_lib.models.attention import attend, rotate
from pipeline_lib.models.denoiser import Denoiser, with_gradient
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.family import ImageEncoder, TextEncoder
from pipeline_lib.models.inputs import ModelInputs, Prediction
from pipeline_lib.models.loading.components import Component
from pipeline_lib.models.loading.weights import WeightSource, load_component
from pipeline_lib.models.optimizations.compile import vary
from pipeline_lib.models.spec import PROMPT_EMBEDS
from pipeline_lib.models.text_encoder import TransformersTextEncoder
from pipeline_lib.models.wan.comfyui import open_single_file
from pipeline_lib.models.wan.vae import WanVAE

if TYPE_CHECKING:
    from pipeline_lib.models.locate import LocatedModel
    from pipeline_lib.parallel.ulysses import Ulysses


class WanDenoiser(Denoiser):
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        super().__init__(transformer, dtype)
        # Wan keeps this in fp32, which autocast would undo.
        embedder = transformer.condition_embedder.time_embedder
        embedder.forward = partial(_without_autocast, embedder.forward)

    def forward(self, inputs: ModelInputs) -> Prediction:
        config = self.transformer.config
        latents = inputs.latents
        if "image_latents" in inputs.conditions:
            latents = torch.cat([latents, inputs.conditions["image_latents"]], dim=1)
        features = inputs.conditions.get("image_features")
        if features is not None:
            features = features.to(self.dtype)
        text = inputs.text[PROMPT_EMBEDS].values.to(self.dtype)

        _, patch_height, patch_width = config.patch_size
        frame_tokens = latents.shape[3] // patch_height * (latents.shape[4] // patch_width)
        timestep = inputs.timestep
        if inputs.frame_mask is not None:  # Each token has a timestep then, which is 0 in a conditioning frame.
            timestep = (timestep[:, None] * ~inputs.frame_mask).repeat_interleave(frame_tokens, 1)
            if self.ulysses:
                timestep = self.ulysses.split(timestep)

        with self.autocast(latents.device, config.attention_head_dim, latents.shape[2] * frame_tokens):
            prediction = self.transformer(latents.to(self.dtype), timestep, text, features).sample
        return {"video": prediction.float()}

    def _install_ulysses(self, ulysses: "Ulysses") -> None:
        """Only self-attention needs the other devices' tokens. They are gathered where they are narrowest."""
        tokens = 0

        def count_tokens(module: nn.Module, inputs: object, rotary: tuple[Tensor, Tensor]) -> None:
            nonlocal tokens
            tokens = rotary[0].shape[1]

        self.transformer.rope.register_forward_hook(count_tokens)
        self.transformer.proj_out.register_forward_hook(lambda module, inputs, output: ulysses.gather(output, tokens))
        for block in self.blocks:
            block.attn1.set_processor(UlyssesAttnProcessor(ulysses))

    def _block_inputs(self, number: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.ulysses and number == 0:
            return self.ulysses.split(inputs[0]), *inputs[1:]
        return inputs

    def _mark_dynamic(self, hidden: Tensor, *others: Any) -> tuple[Any, ...]:
        text, time, rotary = others
        hidden = with_gradient(hidden)
        vary(hidden, 0, 1)
        vary(text, 0)
        vary(time, *range(time.ndim - 2))
        for table in rotary:
            vary(table, 1)
        return hidden, text, time, rotary


class WanFamily(DiffusersFamily):
    transformer_class = WanTransformer3DModel
    pipeline_class = WanPipeline
    denoiser_class = WanDenoiser

    def __init__(self, model: "LocatedModel") -> None:
        super().__init__(model)
        self.stock_classes = "WanImageToVideoPipeline" if self.spec.image else "WanPipeline", "WanTransformer3DModel"

    def vae(self, device: torch.device, dtype: torch.dtype) -> WanVAE:
        return WanVAE(self.load_component(AutoencoderKLWan, "vae", dtype).to(device))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        return TransformersTextEncoder(self, UMT5EncoderModel, device, dtype)

    def image_encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        processor = load_component(CLIPImageProcessorPil, self.components["image_processor"])
        return _ClipFeatures(processor, self.load_component(CLIPVisionModel, "image_encoder", dtype).to(device))

    def scheduler(self, steps: int, latent_shape: tuple[int, ...], device: torch.device) -> Any:
        return self.shifted_scheduler(steps, self.spec.shift, device)

    def shifted_scheduler(self, steps: int, shift: float, device: torch.device) -> Any:
        stock = self.stock_scheduler()
        name = "flow_shift" if "flow_shift" in stock.config else "shift"
        scheduler = type(stock).from_config(stock.config, **{name: shift})
        scheduler.set_timesteps(steps, device=device)
        scheduler.set_begin_index(0)
        return scheduler

    def _open_single_file(self, kind: Any, component: Component) -> WeightSource:
        return open_single_file(kind, component)


def _without_autocast(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return forward(features)


class UlyssesAttnProcessor:
    def __init__(self, ulysses: "Ulysses") -> None:
        self._ulysses = ulysses

    def __call__(self, attn: Any, hidden: Tensor, text: None, mask: None, rotary: tuple[Tensor, Tensor]) -> Tensor:
        # The norms span all heads, so they come before the exchange. Positions come after it, and stay whole.
        value = attn.to_v(hidden)
        query, key = attn.norm_q(attn.to_q(hidden)).type_as(value), attn.norm_k(attn.to_k(hidden)).type_as(value)
        joined = torch.stack([query, key, value], dim=2).unflatten(3, (attn.heads, -1)).transpose(2, 3).flatten(3)
        query, key, value = self._ulysses.to_heads(joined, tokens=rotary[0].shape[1]).chunk(3, dim=3)
        attended = attend(rotate(query, *rotary), rotate(key, *rotary), value)
        return attn.to_out[0](self._ulysses.to_tokens(attended, attn.heads).flatten(2))


class _ClipFeatures:
    def __init__(self, processor: Any, model: Any) -> None:
        self._processor, self._model = processor, model

    @torch.no_grad()
    def encode(self, pixels_hwc: Tensor) -> Tensor:
        pixels = self._processor(images=Image.fromarray(pixels_hwc.numpy()), return_tensors="pt").pixel_values
        return self._model(pixels.to(self._model.device), output_hidden_states=True).hidden_states[-2][0]
