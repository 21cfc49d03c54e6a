"""A model family: what loads a model's components, sets up its scheduler, and exports what was trained."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from pipeline_lib.errors import ReelmillError, first_line, not_written
from pipeline_lib.fileio import follow_umask
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.loading.components import Component
from pipeline_lib.models.loading.weights import (
    WeightSource,
    assemble,
    empty_model,
    load_component,
    open_component,
    random_source,
)
from pipeline_lib.models.noise_schedule import FlowMatching, NoiseSchedule
from pipeline_lib.models.optimizations.policy import ON_DEVICE, WeightPlacement
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.spec import LoraSettings
from pipeline_lib.models.vae import VAE, AudioVAE

if TYPE_CHECKING:  # The benchmark's model parts run without pydantic.
    from pipeline_lib.models.locate import LocatedModel

EXPORT_FIX = "Export the model again."
_EXPORTED_WEIGHTS = "transformer/model.safetensors"
_DEPTH_KEYS = ("num_layers", "num_hidden_layers")


class TextEncoder(Protocol):
    def encode(self, caption: str) -> dict[str, Tensor]:
        """One tensor [tokens, dim] for each name in `ModelSpec.text_shapes`, without any padding of zeros."""

    def truncates(self, caption: str) -> bool:
        """Whether some of the caption is past the text length."""


class ImageEncoder(Protocol):
    def encode(self, pixels_hwc: Tensor) -> Tensor:
        """uint8 pixels -> features [tokens, dim]."""


class Family(ABC):
    """Each component is loaded when it is asked for.

    As it stands, this class trains all weights of a plain `nn.Module` by flow matching. `DiffusersFamily` adds LoRA,
    fp8 and block swap for diffusers' transformers.
    """

    denoiser_class: type[Denoiser] = Denoiser
    noise_schedule: NoiseSchedule = FlowMatching()
    stock_classes: tuple[str, str] | None = None
    """The names of the diffusers pipeline and transformer that run it, if there are such."""
    loader_name = "its family"
    """Of what `load_export` loads with, for messages."""

    def __init__(self, model: "LocatedModel") -> None:
        self.settings = model.settings
        self.spec = model.spec
        self.components = model.components
        self._random_layers: int | None = None

    @abstractmethod
    def vae(self, device: torch.device, dtype: torch.dtype) -> VAE: ...

    @abstractmethod
    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder: ...

    def image_encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        """Needed only where the spec has image features."""
        raise NotImplementedError(f"{self.spec.family} has no image encoder")

    def audio_vae(self, device: torch.device) -> AudioVAE:
        """Needed only where the spec has audio."""
        raise NotImplementedError(f"{self.spec.family} has no audio VAE")

    def prepare_image(self, pixels_hwc: np.ndarray) -> np.ndarray:
        """What the stock pipeline does to a user's first or last image, beyond resizing it."""
        return pixels_hwc

    def transformer(self) -> nn.Module:
        """The model before training, in fp32. It takes `ModelInputs`, and returns `{"video": prediction}`."""
        raise ReelmillError(f"{type(self).__name__} has no method transformer. Add one that builds the model.")

    def scheduler(self, steps: int, latent_shape: tuple[int, ...], device: torch.device) -> Any:
        """A new scheduler with its `timesteps` set, for latents of this [C, T, H, W]. It steps as diffusers' do."""
        return flow_scheduler(self.spec.shift, steps, device)

    def shifted_scheduler(self, steps: int, shift: float, device: torch.device) -> Any:
        """As `scheduler`, with the flow shift that the user has chosen."""
        return flow_scheduler(shift, steps, device)

    def denoiser(
        self,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraSettings | None,
        seed: int,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Denoiser:
        """The model before training. `dtype` is the compute dtype, and `seed` initialises any new weights.

        On the meta device, only its tensors' names and shapes count.
        """
        torch.manual_seed(seed)
        # Initialised on the CPU, since a GPU's generator gives other numbers.
        with torch.device("meta" if device.type == "meta" else "cpu"):
            transformer = self.transformer()
        return self.denoiser_class.for_training(transformer, device, dtype, lora)

    def other_expert(
        self, device: torch.device, dtype: torch.dtype, placement: WeightPlacement = ON_DEVICE
    ) -> Denoiser:
        """Needed only where the spec leaves some noise levels to another transformer."""
        raise NotImplementedError(f"{self.spec.family} has no second expert")

    def export(self, denoiser: Denoiser, lora: LoraSettings | None, folder: Path) -> None:
        path = folder / _EXPORTED_WEIGHTS
        path.parent.mkdir()
        try:
            save_model(denoiser.transformer, str(path), {"format": "pt"})
        except SafetensorError as error:
            raise not_written(path, error) from error
        follow_umask(path)

    def load_export(
        self,
        folder: Path,
        is_lora: bool,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        placement: WeightPlacement = ON_DEVICE,
    ) -> Denoiser:
        """Load what `export` wrote, as a user would. A LoRA's `folder` may be its file."""
        transformer = self.transformer()
        path = folder / _EXPORTED_WEIGHTS
        try:
            load_model(transformer, path)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise ReelmillError(f"{path} cannot be loaded: {first_line(error)} {EXPORT_FIX}") from error
        return self.denoiser_class(transformer.requires_grad_(False), dtype).to(device).eval()

    def merge_lora(self, folder: Path, target: Path) -> None:
        """Write `target/transformer`: the base model with the LoRA of the export `folder` added in."""
        raise NotImplementedError(f"{self.spec.family} has no LoRA")

    def with_random_weights(self, layers: int) -> Self:
        """A copy for timing: it reads no weights, and each of its models has at most this many layers."""
        other = copy.copy(self)
        other.spec = replace(self.spec, layers=min(layers, self.spec.layers))
        other._random_layers = layers
        return other

    def load_component(self, kind: Any, name: str, dtype: torch.dtype) -> Any:
        """The component of this name, frozen and on the CPU. `kind` is a class of diffusers or transformers."""
        component = self.components[name]
        if component.file or self._random_layers:
            return assemble(self._weight_source(kind, component, CPU), dtype, CPU)
        return load_component(kind, component, dtype=dtype)

    def _weight_source(self, kind: Any, component: Component, device: torch.device) -> WeightSource:
        if device.type == "meta":
            return random_source(kind, component.config, device)
        if self._random_layers:
            config = component.config.get("text_config") or component.config
            return random_source(kind, self._shallower(config, self._random_layers), device)
        if component.needs_bin:
            weights = load_component(kind, component).state_dict()
            return WeightSource(empty_model(kind, component.config), lambda name: (weights[name], None))
        if component.file:
            return self._open_single_file(kind, component)
        return open_component(kind, component)

    def _shallower(self, config: dict[str, Any], layers: int) -> dict[str, Any]:
        """The config of a component with at most this many layers."""
        return config | {key: min(config[key], layers) for key in _DEPTH_KEYS if key in config}

    def _open_single_file(self, kind: Any, component: Component) -> WeightSource:
        raise NotImplementedError(f"{self.spec.family} has no single files")


def flow_scheduler(shift: float, steps: int, device: torch.device, stochastic: bool = False) -> Any:
    """diffusers' Euler scheduler for flow matching, ready for its first step."""
    from diffusers import FlowMatchEulerDiscreteScheduler  # Here, since it takes seconds to import.

    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift, stochastic_sampling=stochastic)
    scheduler.set_timesteps(steps, device=device)
    scheduler.set_begin_index(0)
    return scheduler
