"""Wan VACE: Wan 2.1 with further blocks that read a control video, a mask and reference images."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from pipeline_lib.models.cost import BatchShape, BlockMemory, ComputeMode
from pipeline_lib.models.loading.components import Components, ModelSource
from pipeline_lib.models.spec import BlockLinear, ControlInput, linears_of_blocks
from pipeline_lib.models.wan.spec import WanSpec

if TYPE_CHECKING:
    from pipeline_lib.models.family import Family

VACE_BLOCKS = "vace_blocks"


@dataclass(frozen=True, kw_only=True)
class VaceSpec(WanSpec):
    """`layers` counts both kinds of block. All VACE blocks run first, and each leaves a hint for one main block."""

    description = "Wan 2.1 VACE 1.3B and 14B, such as Wan-AI/Wan2.1-VACE-1.3B-diffusers"
    pipelines = ("WanVACEPipeline",)
    transformer_name = "WanVACETransformer3DModel"
    control = ControlInput.CHANNELS
    fewest_layers = 2

    vace_layers: int = 0

    @staticmethod
    def family_class() -> "type[Family]":
        from pipeline_lib.models.wan.vace import VaceFamily

        return VaceFamily

    @classmethod
    def read(cls, source: ModelSource) -> tuple[Self, Components]:
        spec, components = super().read(source)
        config = components["transformer"].config
        if spec.has_two_experts or spec.image:
            raise source.unsupported("is a VACE model of Wan 2.2 or of image-to-video")
        if config["vace_in_channels"] != 2 * len(spec.latents_mean) + spec.spatial_compression**2:
            raise source.unsupported(f"takes a control of {config['vace_in_channels']} channels")
        vace_layers = len(config["vace_layers"])
        return replace(
            spec, family=source.family, layers=spec.layers + vace_layers, vace_layers=vace_layers
        ), components

    def all_linears(self) -> list[BlockLinear]:
        width = self.width
        in_vace = (*self.block_linears(), BlockLinear("proj_out", "after_proj", width, width))
        return [
            *linears_of_blocks([BlockLinear("proj_in", "before_proj", width, width)], 1, VACE_BLOCKS, VACE_BLOCKS),
            *linears_of_blocks(in_vace, self.vace_layers, VACE_BLOCKS, VACE_BLOCKS),
            *linears_of_blocks(self.block_linears(), self.layers - self.vace_layers, "blocks", "blocks"),
        ]

    def block_memory(self, shape: BatchShape, mode: ComputeMode) -> BlockMemory:
        """The hints wait for their main blocks, and later their gradients wait for the VACE blocks."""
        block = super().block_memory(shape, mode)
        hints = self.vace_layers * block.input
        return block._replace(backward=block.backward + hints, inference=block.inference + hints)
