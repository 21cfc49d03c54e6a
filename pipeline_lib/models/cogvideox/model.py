"""CogVideoX's transformer, its sequence parallelism and noise schedule, and the family that loads its components."""

import functools
import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from diffusers import AutoencoderKLCogVideoX, CogVideoXDPMScheduler, CogVideoXPipeline, CogVideoXTransformer3DModel
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor
from transformers import T5EncoderModel

from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.attention import attend, rotate
from pipeline_lib.models.cogvideox.vae import CogVideoXVAE
from pipeline_lib.models.denoiser import Denoiser, with_gradient
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.family import TextEncoder
from pipeline_lib.models.inputs import ModelInputs, Prediction
from pipeline_lib.models.optimizations.compile import vary
from pipeline_lib.models.spec import PROMPT_EMBEDS
from pipeline_lib.models.text_encoder import TransformersTextEncoder

if TYPE_CHECKING:
    from pipeline_lib.models.locate import LocatedModel
    from pipeline_lib.parallel.ulysses import Ulysses

_OFS = 2.0  # a strength of motion, which the image-to-video pipeline of 1.5 always sets to this
_SHAPES_KEPT = 8


class CogVideoXDenoiser(Denoiser):
    """It has no per-frame timesteps, so conditioning frames differ from the others only in being clean."""

    # That fusion fails on the gradients of the norms' weights, where both the batch and the joined tokens vary.
    inductor_options: ClassVar[dict[str, Any]] = {"triton.mix_order_reduction": False}

    def forward(self, inputs: ModelInputs) -> Prediction:
        config = self.transformer.config
        latents = inputs.latents
        if "image_latents" in inputs.conditions:
            latents = torch.cat([latents, inputs.conditions["image_latents"]], dim=1)
        text = inputs.text[PROMPT_EMBEDS].values.to(self.dtype)

        frames, height, width = latents.shape[2:]
        patch = config.patch_size
        grid = frames // (config.patch_size_t or 1), height // patch, width // patch
        rotary = None
        if config.use_rotary_positional_embeddings:
            base = None if config.patch_size_t else (config.sample_height // patch, config.sample_width // patch)
            rotary = _rotary_tables(config.attention_head_dim, grid, base, latents.device)
        ofs = latents.new_full((1,), _OFS) if config.ofs_embed_dim else None

        with self.autocast(latents.device, config.attention_head_dim, math.prod(grid) + text.shape[1]):
            latents_btchw = latents.transpose(1, 2).to(self.dtype)
            prediction = self.transformer(latents_btchw, text, inputs.timestep, ofs=ofs, image_rotary_emb=rotary).sample
        return {"video": prediction.transpose(1, 2).float()}

    def _install_ulysses(self, ulysses: "Ulysses") -> None:
        """Both the video's tokens and the text's are split. The video's are gathered where they are narrowest."""
        self._processor = UlyssesAttnProcessor(ulysses)
        self._tokens = 0
        for block in self.transformer.transformer_blocks:
            block.attn1.set_processor(self._processor)
        self.transformer.proj_out.register_forward_hook(lambda _, __, output: ulysses.gather(output, self._tokens))

    def _block_inputs(self, number: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, text, time, rotary = inputs[:4]
        if self.ulysses and number == 0:
            self._tokens = hidden.shape[1]
            self._processor.text_length = text.shape[1]
            hidden = self.ulysses.split(hidden)
            text = self.ulysses.split(text)
        elif number == 0:  # They are slices of one tensor, whose strides would cost another compile.
            hidden = hidden.clone(memory_format=torch.contiguous_format)
            text = text.clone(memory_format=torch.contiguous_format)
        if self.ulysses and rotary is None:
            rotary = hidden.new_ones(self._tokens, 1), hidden.new_zeros(self._tokens, 1)  # which turn nothing
        return hidden, text, time, rotary

    def _mark_dynamic(self, hidden: Tensor, *others: Any) -> tuple[Any, ...]:
        text, time, rotary = others
        hidden = with_gradient(hidden)
        text = with_gradient(text)
        vary(hidden, 0, 1)
        for each in (text, time, *(rotary or ())):
            vary(each, 0)
        return hidden, text, time, rotary


class CogVideoXFamily(DiffusersFamily):
    transformer_class = CogVideoXTransformer3DModel
    pipeline_class = CogVideoXPipeline
    denoiser_class = CogVideoXDenoiser

    def __init__(self, model: "LocatedModel") -> None:
        super().__init__(model)
        pipeline = "CogVideoXImageToVideoPipeline" if self.spec.image else "CogVideoXPipeline"
        self.stock_classes = pipeline, "CogVideoXTransformer3DModel"
        self.noise_schedule = VPrediction(self.stock_scheduler().alphas_cumprod)

    def vae(self, device: torch.device, dtype: torch.dtype) -> CogVideoXVAE:
        return CogVideoXVAE(self.load_component(AutoencoderKLCogVideoX, "vae", dtype).to(device))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        return TransformersTextEncoder(self, T5EncoderModel, device, dtype)

    def scheduler(self, steps: int, latent_shape: tuple[int, ...], device: torch.device) -> Any:
        return Scheduler(self.stock_scheduler(), steps, device)

    def pipeline_latents(self, latents: Tensor, dtype: torch.dtype) -> Tensor:
        return latents.transpose(1, 2).to(dtype)


@functools.lru_cache(_SHAPES_KEPT)
def _rotary_tables(
    head_dim: int, grid: tuple[int, int, int], base: tuple[int, int] | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """5B stretches every picture's positions over those of its `base` size; 1.5 counts them from the corner."""
    frames, size = grid[0], grid[1:]
    if base is None:
        return get_3d_rotary_pos_embed(head_dim, None, size, frames, grid_type="slice", max_size=size, device=device)
    region = get_resize_crop_region_for_grid(size, base[1], base[0])
    return get_3d_rotary_pos_embed(head_dim, region, size, frames, device=device)


class UlyssesAttnProcessor:
    """One for all blocks. The rotary tables, which stay whole, tell how many tokens the video has."""

    def __init__(self, ulysses: "Ulysses") -> None:
        self._ulysses = ulysses
        self.text_length = 0

    def __call__(
        self, attn: Any, hidden: Tensor, encoder_hidden_states: Tensor, attention_mask: None, image_rotary_emb: Any
    ) -> tuple[Tensor, Tensor]:
        length, (cos, sin) = self.text_length, (table[:, None] for table in image_rotary_emb)
        text, video = self._whole(attn, encoder_hidden_states, length), self._whole(attn, hidden, len(cos))
        query, key, value = (
            torch.cat([of_text, rotate(of_video, cos, sin) if turns else of_video], dim=1)
            for of_text, of_video, turns in zip(text, video, (True, True, False), strict=True)
        )
        attended = attend(query, key, value)
        return self._shared(attn, attended[:, length:]), self._shared(attn, attended[:, :length])

    def _whole(self, attn: Any, part: Tensor, tokens: int) -> tuple[Tensor, ...]:
        """The queries, keys and values of every token, for this device's heads."""
        query, key, value = (layer(part).unflatten(2, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v))
        joined = torch.cat([attn.norm_q(query).type_as(value), attn.norm_k(key).type_as(value), value], dim=3)
        return self._ulysses.to_heads(joined, tokens).chunk(3, dim=3)

    def _shared(self, attn: Any, attended: Tensor) -> Tensor:
        return attn.to_out[0](self._ulysses.to_tokens(attended, attn.heads).flatten(2))


class VPrediction:
    """x = √ᾱ·clean + √(1 − ᾱ)·noise at whole timesteps, with the velocity as the target.

    Sigma is a place in the schedule. The usual loss on x0, weighted by 1 / (1 − ᾱ), equals that on v.
    """

    def __init__(self, alphas_cumprod: Tensor) -> None:
        self._shares = torch.stack([alphas_cumprod, 1 - alphas_cumprod]).sqrt().float()

    def noisy(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        of_clean, of_noise = self._at(sigma)
        return of_clean * clean + of_noise * noise

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        of_clean, of_noise = self._at(sigma)
        return of_clean * noise - of_noise * clean

    def timestep(self, sigma: Tensor) -> Tensor:
        steps = self._shares.shape[1]
        return (sigma * steps).long().clamp(max=steps - 1)

    def _at(self, sigma: Tensor) -> Tensor:
        self._shares = self._shares.to(sigma.device)
        return self._shares[:, self.timestep(sigma), None, None, None, None]


class Scheduler:
    """Either of the stock schedulers, stepped like Wan's."""

    def __init__(self, stock: Any, steps: int, device: torch.device) -> None:
        if steps > (most := stock.config.num_train_timesteps):
            raise ReelmillError(
                f"this model has {most} timesteps, so it cannot denoise in {steps} steps. Ask for fewer."
            )
        stock.set_timesteps(steps, device=device)
        self.timesteps = stock.timesteps
        self._stock = stock
        self._estimate: Tensor | None = None
        self._timestep: Tensor | None = None

    def step(self, prediction: Tensor, timestep: Tensor, latents: Tensor, generator: Any = None) -> tuple[Tensor]:
        # In the pipeline's order of axes, so that a generator gives the same noise as there.
        prediction, latents = prediction.transpose(1, 2), latents.transpose(1, 2)
        if isinstance(self._stock, CogVideoXDPMScheduler):
            arguments = prediction, self._estimate, timestep, self._timestep, latents
            latents, self._estimate = self._stock.step(*arguments, generator=generator, return_dict=False)
            self._timestep = timestep
        else:
            latents = self._stock.step(prediction, timestep, latents).prev_sample
        return (latents.transpose(1, 2),)
