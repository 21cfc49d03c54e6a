"""A family whose transformer is a class of diffusers: loaded a tensor at a time, adapted by LoRA, and exported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError
from torch import Tensor

from pipeline_lib.errors import ReelmillError, first_line, not_written
from pipeline_lib.fileio import follow_umask, read_json
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.family import EXPORT_FIX, Family
from pipeline_lib.models.loading.weights import assemble, load_folder, open_folder
from pipeline_lib.models.lora.save import COMFY_FILE, LORA_FILE, write_lora
from pipeline_lib.models.optimizations.policy import ON_DEVICE, WeightPlacement
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.spec import LoraSettings


class DiffusersFamily(Family):
    transformer_class: Any
    pipeline_class: Any  # any that loads its LoRAs
    loader_name = "stock diffusers"

    def denoiser(
        self,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraSettings | None,
        seed: int,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Denoiser:
        if "transformer" not in self.components:
            return super().denoiser(device, dtype, lora, seed)
        transformer = self._load_transformer("transformer", dtype if lora else torch.float32, device, placement)
        torch.manual_seed(seed)
        return self.denoiser_class.for_training(transformer, device, dtype, lora)

    def other_expert(
        self, device: torch.device, dtype: torch.dtype, placement: WeightPlacement = ON_DEVICE
    ) -> Denoiser:
        transformer = self._load_transformer("other_expert", dtype, device, placement)
        return self.denoiser_class(transformer, dtype).to(device)

    def export(self, denoiser: Denoiser, lora: LoraSettings | None, folder: Path) -> None:
        if lora:
            write_lora(denoiser.trainable(), lora, self.spec, folder / LORA_FILE, folder / COMFY_FILE)
        else:
            _save(denoiser.transformer, folder)

    def load_export(
        self,
        folder: Path,
        is_lora: bool,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Denoiser:
        weights = folder / "transformer"
        if is_lora:
            transformer = self._pipeline_with_lora(folder, dtype, device, placement).transformer
        elif placement == ON_DEVICE:
            transformer = load_folder(self.transformer_class, weights, EXPORT_FIX, dtype=dtype)
        else:
            source = open_folder(self.transformer_class, weights, read_json(weights / "config.json"), EXPORT_FIX)
            transformer = assemble(source, dtype, device, placement)
        return self.denoiser_class(transformer, dtype).to(device)

    def merge_lora(self, folder: Path, target: Path) -> None:
        pipeline = self._pipeline_with_lora(folder, torch.float32, CPU, ON_DEVICE)
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
        _save(pipeline.transformer, target)

    def pipeline_latents(self, latents: Tensor, dtype: torch.dtype) -> Tensor:
        """From our order of axes to that of a stock pipeline which computes in `dtype`, and back."""
        return latents

    def stock_embedding(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        """What the stock pipeline gives its transformer for this prompt. This and the next two are for comparisons."""
        return pipeline.encode_prompt(prompt, max_sequence_length=self.spec.text_length, device=device)[0]

    def stock_latent(self, pipeline: Any, video: Tensor) -> Tensor:
        """The mean of the stock VAE's posterior, on the scale of this family's `vae`."""
        return pipeline.vae.encode(video).latent_dist.mean

    def stock_sample(self, pipeline: Any, noise: Mapping[str, Tensor], options: dict[str, Any]) -> dict[str, Tensor]:
        """The normalised latents that the stock pipeline makes of this noise, both by the names of a prediction.

        `options` are arguments of its call. A control is given as `video`, and a first image as `image`.
        """
        latents = self.pipeline_latents(noise["video"], pipeline.dtype)
        return {
            "video": self.pipeline_latents(
                pipeline(latents=latents, output_type="latent", **options).frames, torch.float32
            )
        }

    def stock_scheduler(self) -> Any:
        """A new one of the checkpoint's own class and config."""
        config = self.components["scheduler"].config
        return getattr(diffusers, config["_class_name"]).from_config(config)

    def _load_transformer(self, name: str, dtype: torch.dtype, device: torch.device, placement: WeightPlacement) -> Any:
        source = self._weight_source(self.transformer_class, self.components[name], device)
        return assemble(source, dtype, device, placement)

    def _pipeline_with_lora(
        self, folder: Path, dtype: torch.dtype, device: torch.device, placement: WeightPlacement
    ) -> Any:
        """A pipeline of the transformer alone."""
        components = dict.fromkeys(self.pipeline_class._get_signature_keys(self.pipeline_class)[0])
        components["transformer"] = self._load_transformer("transformer", dtype, device, placement)
        pipeline = self.pipeline_class(**components)
        file = folder if folder.is_file() else folder / LORA_FILE
        try:
            pipeline.load_lora_weights(file.parent, weight_name=file.name, local_files_only=True, use_safetensors=True)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            cause = f"{file} cannot be loaded into {self.settings.name}: {first_line(error)}"
            raise ReelmillError(f"{cause} Check the base model, or export it again.") from error
        return pipeline


def _save(transformer: Any, folder: Path) -> None:
    transformer.register_to_config(_name_or_path="")  # It holds this machine's path.
    try:
        transformer.save_pretrained(folder / "transformer")
    except SafetensorError as error:
        raise not_written(folder / "transformer", error) from error
    for path in (folder / "transformer").glob("*.safetensors"):
        follow_umask(path)
