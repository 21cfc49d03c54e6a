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
from pipeline_lib.models.assembly import Source, assemble, empty_model, random_source
from pipeline_lib.models.denoiser import BlockDenoiser
from pipeline_lib.models.frugality import ON_DEVICE, Residence
from pipeline_lib.models.loading import load_folder, load_part, open_folder, open_part
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.lora_files import COMFY_FILE, LORA_FILE, write_lora
from pipeline_lib.models.parts import Part
from pipeline_lib.models.protocols import CPU, Adapter, Denoiser, ImageEncoder, Predict
from pipeline_lib.models.text import ModelTextEncoder

_DEPTHS = ("num_layers", "num_hidden_layers")
_EXPORT_FIX = "Export the model again."


class DiffusersFamily:
    """Each part is loaded when it is asked for."""

    transformer_class: Any
    pipeline_class: Any  # any that loads its LoRAs
    denoiser_class: type[BlockDenoiser]

    def __init__(self, model: LocatedModel) -> None:
        self._settings, self._spec, self._parts = model.settings, model.spec, model.parts
        self._blank_layers: int | None = None

    def blank(self, layers: int) -> Self:
        other = copy.copy(self)
        other._blank_layers = layers
        return other

    def image_encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        raise LookupError(f"{self._spec.family} has no image encoder")

    def other_expert(self, device: torch.device, dtype: torch.dtype, residence: Residence = ON_DEVICE) -> Predict:
        return self._predictor(self._transformer("other_expert", dtype, device, residence), device, dtype)

    def denoiser(
        self,
        device: torch.device,
        dtype: torch.dtype,
        lora: Adapter | None,
        seed: int,
        residence: Residence = ON_DEVICE,
    ) -> Denoiser:
        transformer = self._transformer("transformer", dtype if lora else torch.float32, device, residence)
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
        residence: Residence = ON_DEVICE,
    ) -> Predict:
        if is_lora:
            return self._predictor(self._with_lora(folder, dtype, device, residence).transformer, device, dtype)
        kind, folder = self.transformer_class, folder / "transformer"
        if residence == ON_DEVICE:
            transformer = load_folder(kind, folder, _EXPORT_FIX, dtype=dtype)
        else:
            source = open_folder(kind, folder, read_json(folder / "config.json"), _EXPORT_FIX)
            transformer = assemble(source, dtype, device, residence)
        return self._predictor(transformer, device, dtype)

    def merge(self, folder: Path, target: Path) -> None:
        pipeline = self._with_lora(folder, torch.float32, CPU, ON_DEVICE)
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
        _save(pipeline.transformer, target)

    def _load(self, kind: Any, name: str, dtype: torch.dtype) -> Any:
        part = self._parts[name]
        if part.file or self._blank_layers:
            return assemble(self._source(kind, part, CPU), dtype, CPU)
        return load_part(kind, part, dtype=dtype)

    def _transformer(self, name: str, dtype: torch.dtype, device: torch.device, residence: Residence) -> Any:
        return assemble(self._source(self.transformer_class, self._parts[name], device), dtype, device, residence)

    def _source(self, kind: Any, part: Part, device: torch.device) -> Source:
        if device.type == "meta":
            return random_source(kind, part.config, device)
        if self._blank_layers:
            config = part.config.get("text_config") or part.config
            depths = {key: min(config[key], self._blank_layers) for key in _DEPTHS if key in config}
            return random_source(kind, config | depths, device)
        if part.needs_bin:
            weights = load_part(kind, part).state_dict()
            return Source(empty_model(kind, part.config), lambda name: (weights[name], None))
        return self._open_file(kind, part) if part.file else open_part(kind, part)

    def _open_file(self, kind: Any, part: Part) -> Source:
        raise LookupError(f"{self._spec.family} has no single files")

    def _text_encoder(self, kind: Any, device: torch.device, dtype: torch.dtype) -> ModelTextEncoder:
        tokenizer, model = load_part(AutoTokenizer, self._parts["tokenizer"]), self._load(kind, "text_encoder", dtype)
        return ModelTextEncoder(tokenizer, model.to(device), self._spec.text_length, self._spec.text_is_padded)

    def _predictor(self, transformer: Any, device: torch.device, dtype: torch.dtype) -> Predict:
        return self.denoiser_class.predictor_class(transformer, dtype).to(device)

    def _with_lora(self, folder: Path, dtype: torch.dtype, device: torch.device, residence: Residence) -> Any:
        """A pipeline of the transformer alone."""
        absent = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
        pipeline = self.pipeline_class(transformer=self._transformer("transformer", dtype, device, residence), **absent)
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
