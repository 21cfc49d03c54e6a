"""What the families share: a diffusers transformer that is loaded, trained and exported."""

import copy
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from transformers import AutoTokenizer

from pipeline_lib.config.schema import Lora
from pipeline_lib.errors import ReelmillError, first_line, not_written
from pipeline_lib.fileio import follow_umask, read_json
from pipeline_lib.models.denoiser import BlockDenoiser
from pipeline_lib.models.loading.components import Component
from pipeline_lib.models.loading.weights import (
    WeightSource,
    assemble,
    empty_model,
    load_component,
    load_folder,
    open_component,
    open_folder,
    random_source,
)
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.lora.files import COMFY_FILE, LORA_FILE, write_lora
from pipeline_lib.models.optimizations.policy import ON_DEVICE, WeightPlacement
from pipeline_lib.models.protocols import CPU, Denoiser, ImageEncoder, LoraSettings, Predict
from pipeline_lib.models.text_encoder import ModelTextEncoder

_DEPTHS = ("num_layers", "num_hidden_layers")
_EXPORT_FIX = "Export the model again."


class DiffusersFamily:
    """Each part is loaded when it is asked for."""

    transformer_class: Any
    pipeline_class: Any  # any that loads its LoRAs
    denoiser_class: type[BlockDenoiser]

    def __init__(self, model: LocatedModel) -> None:
        self._settings, self._spec, self._components = model.settings, model.spec, model.components
        self._blank_layers: int | None = None

    def with_random_weights(self, layers: int) -> Self:
        other = copy.copy(self)
        other._blank_layers = layers
        return other

    def image_encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        raise LookupError(f"{self._spec.family} has no image encoder")

    def other_expert(self, device: torch.device, dtype: torch.dtype, placement: WeightPlacement = ON_DEVICE) -> Predict:
        return self._predictor(self._transformer("other_expert", dtype, device, placement), device, dtype)

    def denoiser(
        self,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraSettings | None,
        seed: int,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Denoiser:
        transformer = self._transformer("transformer", dtype if lora else torch.float32, device, placement)
        torch.manual_seed(seed)
        return self.denoiser_class(transformer, device, dtype, lora)

    def export(self, denoiser: Denoiser, lora: Lora | None, folder: Path) -> None:
        assert isinstance(denoiser, BlockDenoiser)
        if lora:
            write_lora(denoiser.trainable(), lora, self._spec, folder / LORA_FILE, folder / COMFY_FILE)
        else:
            _save(denoiser.transformer, folder)

    def load_export(
        self,
        folder: Path,
        is_lora: bool,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Predict:
        if is_lora:
            return self._predictor(self._with_lora(folder, dtype, device, placement).transformer, device, dtype)
        kind, folder = self.transformer_class, folder / "transformer"
        if placement == ON_DEVICE:
            transformer = load_folder(kind, folder, _EXPORT_FIX, dtype=dtype)
        else:
            source = open_folder(kind, folder, read_json(folder / "config.json"), _EXPORT_FIX)
            transformer = assemble(source, dtype, device, placement)
        return self._predictor(transformer, device, dtype)

    def merge(self, folder: Path, target: Path) -> None:
        pipeline = self._with_lora(folder, torch.float32, CPU, ON_DEVICE)
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
        _save(pipeline.transformer, target)

    def _load(self, kind: Any, name: str, dtype: torch.dtype) -> Any:
        component = self._components[name]
        if component.file or self._blank_layers:
            return assemble(self._source(kind, component, CPU), dtype, CPU)
        return load_component(kind, component, dtype=dtype)

    def _transformer(self, name: str, dtype: torch.dtype, device: torch.device, placement: WeightPlacement) -> Any:
        return assemble(self._source(self.transformer_class, self._components[name], device), dtype, device, placement)

    def _source(self, kind: Any, component: Component, device: torch.device) -> WeightSource:
        if device.type == "meta":
            return random_source(kind, component.config, device)
        if self._blank_layers:
            config = component.config.get("text_config") or component.config
            depths = {key: min(config[key], self._blank_layers) for key in _DEPTHS if key in config}
            return random_source(kind, config | depths, device)
        if component.needs_bin:
            weights = load_component(kind, component).state_dict()
            return WeightSource(empty_model(kind, component.config), lambda name: (weights[name], None))
        return self._open_file(kind, component) if component.file else open_component(kind, component)

    def _open_file(self, kind: Any, component: Component) -> WeightSource:
        raise LookupError(f"{self._spec.family} has no single files")

    def _text_encoder(self, kind: Any, device: torch.device, dtype: torch.dtype) -> ModelTextEncoder:
        tokenizer, model = (
            load_component(AutoTokenizer, self._components["tokenizer"]),
            self._load(kind, "text_encoder", dtype),
        )
        return ModelTextEncoder(tokenizer, model.to(device), self._spec.text_length, self._spec.text_is_padded)

    def _predictor(self, transformer: Any, device: torch.device, dtype: torch.dtype) -> Predict:
        return self.denoiser_class.predictor_class(transformer, dtype).to(device)

    def _with_lora(self, folder: Path, dtype: torch.dtype, device: torch.device, placement: WeightPlacement) -> Any:
        """A pipeline of the transformer alone."""
        absent = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
        pipeline = self.pipeline_class(transformer=self._transformer("transformer", dtype, device, placement), **absent)
        file = folder if folder.is_file() else folder / LORA_FILE
        try:
            pipeline.load_lora_weights(file.parent, weight_name=file.name, local_files_only=True, use_safetensors=True)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            cause = f"{file} cannot be loaded into {self._settings.name}: {first_line(error)}"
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
