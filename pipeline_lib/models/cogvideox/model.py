"""CogVideoX's transformer, its sequence parallelism and noise schedule, and the family that loads its components."""

import functools
import math
from functools import cached_property
from typing import Any, ClassVar

import diffusers
import torch
from diffusers import AutoencoderKLCogVideoX, CogVideoXDPMScheduler, CogVideoXPipeline, CogVideoXTransformer3DModel
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor
from transformers import T5EncoderModel

from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.attention import attend, rotate
from pipeline_lib.models.cogvideox.vae import CogVideoXVAE
from pipeline_lib.models.denoiser import BlockDenoiser, Predictor, with_gradient
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.optimizations.compile import vary
from pipeline_lib.models.protocols import SequenceGroup, TextEncoder

_OFS = 2.0  # a strength of motion, which the image-to-video pipeline of 1.5 always sets to this
_SHAPES_KEPT = 8


class CogVideoXPredictor(Predictor):
    def forward(self, noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        config, (frames, height, width) = self.transformer.config, noisy.shape[2:]
        patch, patch_frames = config.patch_size, config.patch_size_t
        grid = frames // (patch_frames or 1), height // patch, width // patch
        rotary = None
        if config.use_rotary_positional_embeddings:
            base = None if patch_frames else (config.sample_height // patch, config.sample_width // patch)
            rotary = _rotary_tables(config.attention_head_dim, grid, base, noisy.device)
        ofs = noisy.new_full((1,), _OFS) if config.ofs_embed_dim else None
        with self.computing(noisy.device, math.prod(grid) + text.shape[1]):
            hidden, text = noisy.transpose(1, 2).to(self.dtype), text.to(self.dtype)
            prediction = self.transformer(hidden, text, timestep, ofs=ofs, image_rotary_emb=rotary).sample
        return prediction.transpose(1, 2).float()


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


class CogVideoXDenoiser(BlockDenoiser):
    predictor_class, blocks_name, stock_block = CogVideoXPredictor, "transformer_blocks", CogVideoXBlock.forward
    # That fusion fails on the gradients of the norms' weights, where both the batch and the joined tokens vary.
    inductor_options: ClassVar[dict[str, Any]] = {"triton.mix_order_reduction": False}

    def enable_sequence_parallel(self, group: SequenceGroup) -> None:
        super().enable_sequence_parallel(group)
        self._attention, self._tokens = UlyssesAttnProcessor(group), 0
        for block in self.transformer.transformer_blocks:
            block.attn1.set_processor(self._attention)
        # Where they are narrowest.
        self.transformer.proj_out.register_forward_hook(lambda _, __, output: group.gather(output, self._tokens))

    def _block_inputs(self, is_first: bool, *arguments: Any, **named: Any) -> tuple[Any, ...]:
        hidden, text, rotary = named["hidden_states"], named["encoder_hidden_states"], named["image_rotary_emb"]
        group = self._predictor.group
        if group and is_first:
            self._tokens, self._attention.text_length = hidden.shape[1], text.shape[1]
            hidden, text = group.split(hidden), group.split(text)
        elif is_first:  # They are slices of one tensor, whose strides would cost another compile.
            hidden, text = (each.clone(memory_format=torch.contiguous_format) for each in (hidden, text))
        if group and rotary is None:
            rotary = hidden.new_ones(self._tokens, 1), hidden.new_zeros(self._tokens, 1)  # which turn nothing
        return hidden, text, named["temb"], rotary

    def _for_one_graph(self, *inputs: Any) -> tuple[Any, ...]:
        hidden, text, time, rotary = with_gradient(inputs[0]), with_gradient(inputs[1]), *inputs[2:]
        vary(hidden, 0, 1)
        for per_sample in (text, time, *(rotary or ())):
            vary(per_sample, 0)
        return hidden, text, time, rotary


class UlyssesAttnProcessor:
    """One for all blocks. The rotary tables, which stay whole, tell how many tokens the video has."""

    def __init__(self, group: SequenceGroup) -> None:
        self._group = group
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
        return self._group.to_heads(joined, tokens).chunk(3, dim=3)

    def _shared(self, attn: Any, attended: Tensor) -> Tensor:
        return attn.to_out[0](self._group.to_tokens(attended, attn.heads).flatten(2))


class VPrediction:
    """Sigma is a place in the schedule. The usual loss on x0, weighted by 1 / (1 − ᾱ), equals that on v."""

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
    """Either of the stock schedulers, called like Wan's."""

    def __init__(self, stock: Any) -> None:
        self._stock, self.config = stock, stock.config
        self._estimate: Tensor | None = None
        self._timestep: Tensor | None = None

    def set_timesteps(self, steps: int, device: torch.device) -> None:
        if steps > (most := self.config.num_train_timesteps):
            raise ReelmillError(
                f"this model has {most} timesteps, so it cannot sample in {steps} steps. Ask for fewer."
            )
        self._stock.set_timesteps(steps, device=device)
        self.timesteps = self._stock.timesteps

    def set_begin_index(self, index: int) -> None:
        """The stock ones keep no index."""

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


class CogVideoXFamily(DiffusersFamily):
    transformer_class, pipeline_class = CogVideoXTransformer3DModel, CogVideoXPipeline
    denoiser_class = CogVideoXDenoiser

    @property
    def stock_classes(self) -> tuple[str, str]:
        pipeline = "CogVideoXImageToVideoPipeline" if self._spec.image else "CogVideoXPipeline"
        return pipeline, "CogVideoXTransformer3DModel"

    @cached_property
    def noise_schedule(self) -> VPrediction:
        return VPrediction(self._stock_scheduler().alphas_cumprod)

    def vae(self, device: torch.device, dtype: torch.dtype) -> CogVideoXVAE:
        return CogVideoXVAE(self._load(AutoencoderKLCogVideoX, "vae", dtype).to(device))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        return self._text_encoder(T5EncoderModel, device, dtype)

    def scheduler(self) -> Scheduler:
        return Scheduler(self._stock_scheduler())

    def _stock_scheduler(self) -> Any:
        config = self._components["scheduler"].config
        return getattr(diffusers, config["_class_name"]).from_config(config)
