"""LTX-2's transformer as the trainer calls it: with sound, in-context control and sequence parallelism."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_ltx2 import (
    LTX2AudioVideoAttnProcessor,
    apply_interleaved_rotary_emb,
    apply_split_rotary_emb,
)
from einops import rearrange
from torch import Tensor

from pipeline_lib.models.attention import attend
from pipeline_lib.models.denoiser import Denoiser, with_gradient
from pipeline_lib.models.inputs import ModelInputs, Prediction
from pipeline_lib.models.ltx2.spec import AUDIO_PROMPT_EMBEDS
from pipeline_lib.models.optimizations.compile import vary
from pipeline_lib.models.spec import PROMPT_EMBEDS

if TYPE_CHECKING:
    from pipeline_lib.parallel.ulysses import Ulysses

_SHAPES_KEPT = 64
# Places among a block's arguments.
_VIDEO_TIMESTEP = 4
_ROTARY_TABLES = range(12, 16)
_SELF_MASK, _AUDIO_TO_VIDEO_MASK, _VIDEO_TO_AUDIO_MASK = 18, 20, 21


class _Pass(NamedTuple):
    """What our attentions must know of a pass. It reaches them in the place of attention masks, which are not used."""

    hears: Tensor | None  # [B, 1, 1]: 0 for a sample without sound, and else 1
    sequence: Tensor | None  # under Ulysses: as long as the video's whole sequence, so that no graph holds that number


class LTX2Denoiser(Denoiser):
    """A sample without sound takes the same path as any other, but what its video would hear is multiplied by zero.

    That gives what diffusers' `isolate_modalities` gives, and gradients of exactly zero for the sound's weights. Unlike
    that flag it works within a batch, and leaves every rank gradients of the same weights, as FSDP needs.
    """

    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        super().__init__(transformer, dtype)
        self._pass = _Pass(None, None)
        for block in self.blocks:
            block.audio_to_video_attn.set_processor(_Hearing())

    def forward(self, inputs: ModelInputs) -> Prediction:
        assert inputs.audio is not None
        samples, _, *grid = inputs.latents.shape
        device = inputs.latents.device
        control = inputs.conditions.get("control")
        videos = [inputs.latents] if control is None else [inputs.latents, control]
        tokens = torch.cat([rearrange(each, "b c t h w -> b (t h w) c") for each in videos], dim=1).to(self.dtype)
        # A control has the positions of the video that it controls.
        places = _places(self.transformer.rope, tuple(grid), inputs.fps, device).repeat(samples, 1, len(videos), 1)

        timestep = inputs.timestep
        if inputs.frame_mask is not None or control is not None:  # Each token has a timestep then, 0 if it is clean.
            is_noisy = tokens.new_ones(samples, grid[0], dtype=torch.bool)
            if inputs.frame_mask is not None:
                is_noisy = ~inputs.frame_mask
            if control is not None:
                is_noisy = torch.cat([is_noisy, torch.zeros_like(is_noisy)], dim=1)
            timestep = (timestep[:, None] * is_noisy).repeat_interleave(grid[1] * grid[2], dim=1)

        length = tokens.shape[1]
        hears = None if inputs.has_audio is None else inputs.has_audio.view(-1, 1, 1).to(self.dtype)
        self._pass = _Pass(hears, tokens.new_empty(length) if self.ulysses else None)
        if self.ulysses:  # The sound and the text are short, so every rank has them whole.
            tokens = self.ulysses.split(tokens)
            places = self.ulysses.split(places.transpose(1, 2)).transpose(1, 2)
            timestep = self.ulysses.split(timestep) if timestep.ndim > 1 else timestep

        with self.autocast(device, self.transformer.config.attention_head_dim, length):
            video, audio = self.transformer(
                hidden_states=tokens,
                audio_hidden_states=inputs.audio.mT.to(self.dtype),
                encoder_hidden_states=inputs.text[PROMPT_EMBEDS].values.to(self.dtype),
                audio_encoder_hidden_states=inputs.text[AUDIO_PROMPT_EMBEDS].values.to(self.dtype),
                timestep=timestep,
                audio_timestep=inputs.timestep,
                sigma=inputs.timestep,
                video_coords=places,
                audio_num_frames=inputs.audio.shape[2],
                use_cross_timestep=True,  # as the pipelines have it
                return_dict=False,
            )
        if self.ulysses:
            video = self.ulysses.gather(video, length)
        video = rearrange(video[:, : length // len(videos)], "b (t h w) c -> b c t h w", t=grid[0], h=grid[1])
        return {"video": video.float(), "audio": audio.mT.float()}

    def _install_ulysses(self, ulysses: "Ulysses") -> None:
        """Only the two attentions that read the video need the other devices' tokens."""
        for block in self.transformer.transformer_blocks:
            block.attn1.set_processor(_UlyssesAttention(ulysses))
            block.video_to_audio_attn.set_processor(_UlyssesAttention(ulysses))

    def _block_inputs(self, number: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        changed = list(inputs)
        changed[_AUDIO_TO_VIDEO_MASK] = self._pass.hears
        changed[_SELF_MASK] = changed[_VIDEO_TO_AUDIO_MASK] = self._pass.sequence
        return tuple(changed)

    def _mark_dynamic(self, hidden: Tensor, *others: Any) -> tuple[Any, ...]:
        inputs = with_gradient(hidden), with_gradient(others[0]), *others[1:]
        for place, each in enumerate(inputs):
            if place in _ROTARY_TABLES:
                for table in each:
                    vary(table, 0, table.ndim - 2)
            elif isinstance(each, Tensor):
                vary(each, *((0, 1) if place in (0, 1, _VIDEO_TIMESTEP) else (0,)))
        return inputs


@functools.lru_cache(_SHAPES_KEPT)
def _places(rope: Any, grid: tuple[int, int, int], fps: float, device: torch.device) -> Tensor:
    """[1, 3, tokens, 2]: each token's bounds, in seconds and pixels. Made on a GPU, they would make the host wait."""
    places = rope.prepare_video_coords(1, *grid, torch.device("cpu"), fps=fps)
    return (places.pin_memory() if device.type == "cuda" else places).to(device, non_blocking=True)


class _Hearing(LTX2AudioVideoAttnProcessor):
    def __call__(
        self, attn: Any, video: Tensor, audio: Tensor, hears: Tensor | None, query_rotary: Any, key_rotary: Any
    ) -> Tensor:
        heard = super().__call__(attn, video, audio, None, query_rotary, key_rotary)
        return heard if hears is None else heard * hears


class _UlyssesAttention:
    """Over the video's tokens, of which each rank has a share. The queries are those tokens, or the whole sound."""

    def __init__(self, ulysses: "Ulysses") -> None:
        self._ulysses = ulysses

    def __call__(
        self,
        attn: Any,
        asking: Tensor,
        video: Tensor | None,
        sequence: Tensor,
        query_rotary: Any,
        key_rotary: Any,
        perturbation_mask: None = None,
        all_perturbed: bool | None = None,
    ) -> Tensor:
        rotate = apply_split_rotary_emb if attn.rope_type == "split" else apply_interleaved_rotary_emb
        answering = asking if video is None else video
        value = attn.to_v(answering)
        query = rotate(attn.norm_q(attn.to_q(asking)), query_rotary).type_as(value)
        key = rotate(attn.norm_k(attn.to_k(answering)), key_rotary or query_rotary).type_as(value)
        query, key, value = (each.unflatten(2, (attn.heads, -1)) for each in (query, key, value))
        tokens = sequence.shape[0]
        if video is None:
            whole = self._ulysses.to_heads(torch.cat([query, key, value], dim=3), tokens)
            attended = self._ulysses.to_tokens(attend(*whole.chunk(3, dim=3)), attn.heads)
        else:
            attended = attend(query, *self._ulysses.gather(torch.cat([key, value], dim=3), tokens).chunk(2, dim=3))
        if attn.to_gate_logits is not None:
            attended = attended * (2 * attn.to_gate_logits(asking).sigmoid())[..., None]
        return attn.to_out[0](attended.flatten(2))
