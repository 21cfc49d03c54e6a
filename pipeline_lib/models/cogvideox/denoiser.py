"""`CogVideoXTransformer3DModel` as a `Denoiser`."""

import functools
import math
from typing import Any, ClassVar

import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor

from pipeline_lib.models.cogvideox.sequence import SharedAttention
from pipeline_lib.models.compiling import vary
from pipeline_lib.models.denoiser import BlockDenoiser, Predictor, with_gradient
from pipeline_lib.models.protocols import SequenceGroup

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

    def share_tokens(self, group: SequenceGroup) -> None:
        super().share_tokens(group)
        self._attention, self._tokens = SharedAttention(group), 0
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
