"""Wan VACE's transformer, and its family. All its other components are Wan 2.1's."""

from typing import TYPE_CHECKING, Any

from diffusers import WanVACEPipeline, WanVACETransformer3DModel
from torch import Tensor

from pipeline_lib.models.denoiser import with_gradient
from pipeline_lib.models.inputs import ModelInputs, Prediction
from pipeline_lib.models.optimizations.compile import vary
from pipeline_lib.models.spec import PROMPT_EMBEDS
from pipeline_lib.models.wan.model import WanDenoiser, WanFamily

if TYPE_CHECKING:
    from pipeline_lib.models.locate import LocatedModel

_CONTROL = 2  # its place among a VACE block's arguments


class VaceDenoiser(WanDenoiser):
    """Its VACE blocks come first. Each is given the video's tokens, which only the first reads, and the control's."""

    def forward(self, inputs: ModelInputs) -> Prediction:
        config = self.transformer.config
        latents = inputs.latents.to(self.dtype)
        control = inputs.conditions["control"].to(self.dtype)
        text = inputs.text[PROMPT_EMBEDS].values.to(self.dtype)
        tokens = latents[0, 0].numel() // (config.patch_size[1] * config.patch_size[2])
        with self.autocast(latents.device, config.attention_head_dim, tokens):
            prediction = self.transformer(latents, inputs.timestep, text, control_hidden_states=control).sample
        return {"video": prediction.float()}

    @property
    def _first_main_block(self) -> int:
        return len(self.transformer.vace_blocks)

    def _block_inputs(self, number: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        changed = list(inputs)
        if self.ulysses and number in (0, self._first_main_block):
            changed[0] = self.ulysses.split(inputs[0])
        if self.ulysses and number == 0:
            changed[_CONTROL] = self.ulysses.split(inputs[_CONTROL])
        return tuple(changed)

    def _input_to_offload(self, number: int, inputs: tuple[Any, ...]) -> Tensor | None:
        """Not the video's first tokens, which several blocks share."""
        if number == self._first_main_block:
            return None
        return inputs[_CONTROL if number < self._first_main_block else 0]

    def _mark_dynamic(self, hidden: Tensor, *others: Any) -> tuple[Any, ...]:
        if len(others) == 3:  # a main block
            return super()._mark_dynamic(hidden, *others)
        text, control, time, rotary = others
        control, text, time, rotary = super()._mark_dynamic(with_gradient(control), text, time, rotary)
        vary(hidden, 0, 1)
        return hidden, text, control, time, rotary


class VaceFamily(WanFamily):
    transformer_class = WanVACETransformer3DModel
    pipeline_class = WanVACEPipeline
    denoiser_class = VaceDenoiser

    def __init__(self, model: "LocatedModel") -> None:
        super().__init__(model)
        self.stock_classes = "WanVACEPipeline", "WanVACETransformer3DModel"

    def _shallower(self, config: dict[str, Any], layers: int) -> dict[str, Any]:
        """Both kinds of block together make up `layers`, in about their usual proportion."""
        if "vace_layers" not in config:
            return super()._shallower(config, layers)
        whole = config["num_layers"] + len(config["vace_layers"])
        if layers >= whole:
            return config
        vace_layers = max(1, layers * len(config["vace_layers"]) // whole)
        return config | {"num_layers": layers - vace_layers, "vace_layers": list(range(vace_layers))}
