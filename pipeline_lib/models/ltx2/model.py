"""The family that loads LTX-2's components."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from diffusers import (
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    LTX2ImageToVideoPipeline,
    LTX2InContextPipeline,
    LTX2Pipeline,
    LTX2TextConnectors,
    LTX2VideoTransformer3DModel,
)
from diffusers.pipelines.ltx2 import utils, vocoder
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition
from einops import rearrange
from torch import Tensor

from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.family import TextEncoder
from pipeline_lib.models.loading.weights import assemble, load_component, open_folder, random_source
from pipeline_lib.models.ltx2.audio import LTX2AudioVAE
from pipeline_lib.models.ltx2.denoiser import LTX2Denoiser
from pipeline_lib.models.ltx2.spec import LTX2Spec
from pipeline_lib.models.ltx2.text import GemmaEncoder, language_model_name
from pipeline_lib.models.ltx2.vae import LTX2VAE

if TYPE_CHECKING:
    from pipeline_lib.models.locate import LocatedModel

# With these the pipelines guide as Reelmill does, by CFG alone.
_PLAIN_GUIDANCE = {
    f"{stream}{name}": off
    for stream in ("", "audio_")
    for name, off in (("stg_scale", 0), ("modality_scale", 1), ("guidance_rescale", 0))
}


class LTX2Family(DiffusersFamily):
    transformer_class = LTX2VideoTransformer3DModel
    pipeline_class = LTX2Pipeline
    denoiser_class = LTX2Denoiser
    spec: LTX2Spec

    def __init__(self, model: "LocatedModel") -> None:
        super().__init__(model)
        pipeline = LTX2InContextPipeline if self.spec.has_control_tokens else LTX2Pipeline
        self.stock_classes = pipeline.__name__, "LTX2VideoTransformer3DModel"

    def vae(self, device: torch.device, dtype: torch.dtype) -> LTX2VAE:
        return LTX2VAE(self.load_component(AutoencoderKLLTX2Video, "vae", dtype).to(device))

    def audio_vae(self, device: torch.device) -> LTX2AudioVAE:
        kind = getattr(vocoder, self.components["vocoder"].config["_class_name"])
        vae = self.load_component(AutoencoderKLLTX2Audio, "audio_vae", torch.float32).to(device)
        return LTX2AudioVAE(vae, partial(self.load_component, kind, "vocoder", torch.float32))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        component = self.components["text_encoder"]
        config = component.config["text_config"]
        kind = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
        if self._random_layers:
            config = self._shallower(config, self._random_layers)
            gemma = random_source(kind, config, device)
            states = {"text_proj_in_factor": config["num_hidden_layers"] + 1}
            connectors = random_source(LTX2TextConnectors, self.components["connectors"].config | states, device)
        else:
            gemma = open_folder(kind, component.folder, config, component.refetch_advice, "model", language_model_name)
            connectors = self._weight_source(LTX2TextConnectors, self.components["connectors"], device)
        tokenizer = load_component(transformers.AutoTokenizer, self.components["tokenizer"])
        return GemmaEncoder(self.spec, tokenizer, gemma, assemble(connectors, dtype, device))

    def prepare_image(self, pixels_hwc: np.ndarray) -> np.ndarray:
        """The model learnt from frames of compressed videos, and tends to keep a flawless image still."""
        is_gemma_4 = self.components["text_encoder"].config["model_type"].startswith("gemma4")
        return utils.apply_image_conditioning_crf(
            pixels_hwc, utils.LTX2_5_IMAGE_CRF if is_gemma_4 else utils.DEFAULT_IMAGE_CRF
        )

    def scheduler(self, steps: int, latent_shape: tuple[int, ...], device: torch.device) -> Any:
        return self._scheduler(steps, self.spec.log_shift(int(np.prod(latent_shape[1:]))), device)

    def shifted_scheduler(self, steps: int, shift: float, device: torch.device) -> Any:
        return self._scheduler(steps, float(np.log(shift)), device)

    def stock_embedding(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        states, mask, _, _ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, device=device)
        return pipeline.connectors(states, mask)[0]

    def stock_latent(self, pipeline: Any, video: Tensor) -> Tensor:
        vae = pipeline.vae
        latent = super().stock_latent(pipeline, video)
        return pipeline._normalize_latents(latent, vae.latents_mean, vae.latents_std, vae.config.scaling_factor)

    def stock_sample(self, pipeline: Any, noise: Mapping[str, Tensor], options: dict[str, Any]) -> dict[str, Tensor]:
        """The pipelines normalise the latents that they are given, and denormalise those that they return."""
        vae = pipeline.vae
        audio_vae = pipeline.audio_vae
        mean = vae.latents_mean.view(-1, 1, 1, 1).to(noise["video"])
        std = vae.latents_std.view(-1, 1, 1, 1).to(noise["video"]) / vae.config.scaling_factor
        audio_mean, audio_std = (each[:, None].to(mean) for each in (audio_vae.latents_mean, audio_vae.latents_std))

        options = _PLAIN_GUIDANCE | {"frame_rate": self.spec.fps, "noise_scale": 0.0} | options
        if options.get("guidance_scale") == 1:
            options["audio_guidance_scale"] = 1
        kind = LTX2ImageToVideoPipeline if "image" in options else LTX2Pipeline
        if "video" in options:
            kind = LTX2InContextPipeline
            options["reference_conditions"] = [LTX2ReferenceCondition(options.pop("video"))]
            if "image" in options:
                options["conditions"] = [LTX2VideoCondition(options.pop("image"), crf=options.pop("image_crf", None))]
        pipeline = kind.from_pipe(pipeline, dtype=pipeline.dtype) if type(pipeline) is not kind else pipeline
        pipeline.set_progress_bar_config(disable=True)
        audio = rearrange(
            noise["audio"] * audio_std + audio_mean, "b (c m) t -> b c t m", c=audio_vae.config.latent_channels
        )
        output = pipeline(latents=noise["video"] * std + mean, audio_latents=audio, output_type="latent", **options)
        audio = rearrange(output.audio, "b c t m -> b (c m) t")
        return {"video": (output.frames - mean) / std, "audio": (audio - audio_mean) / audio_std}

    def _scheduler(self, steps: int, log_shift: float, device: torch.device) -> Any:
        scheduler = self.stock_scheduler()
        if steps == 1:  # Stretching one step to end at `shift_terminal` would divide by zero.
            scheduler.register_to_config(shift_terminal=None)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), device=device, mu=log_shift)
        scheduler.set_begin_index(0)
        return scheduler

    def _shallower(self, config: dict[str, Any], layers: int) -> dict[str, Any]:
        """Gemma's config has entries for each layer, which it fills in again."""
        kept = {key: value for key, value in config.items() if key not in ("layer_types", "per_layer_config")}
        return super()._shallower(kept, layers)
