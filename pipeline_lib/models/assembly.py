"""Fill an empty model a tensor at a time, each straight to its place, so that no whole copy is ever in RAM."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from pipeline_lib.models.fp8 import Fp8Linear, from_fp8, to_fp8
from pipeline_lib.models.frugality import ON_DEVICE, Residence
from pipeline_lib.models.stowing import BlockSwapper

_BLOCKS = ("blocks", "transformer_blocks")


@dataclass(frozen=True)
class Source:
    model: Any  # whose weights are on the meta device
    read: Callable[[str], tuple[Tensor, Tensor | None]]
    """A weight's name -> its values, and their scale if they have one: one number, or one for each row."""
    identity: Callable[[str], Hashable] = str
    """Equal for weights that are tied."""


def empty_model(kind: Any, config: dict[str, Any]) -> Any:
    """Of a class of diffusers or transformers."""
    with init_empty_weights():
        return kind.from_config(config) if hasattr(kind, "from_config") else kind(kind.config_class.from_dict(config))


def random_source(kind: Any, config: dict[str, Any], device: torch.device) -> Source:
    """For timing. The same each time."""
    model = empty_model(kind, config)
    shapes = {name: (number, each.shape) for number, (name, each) in enumerate(model.state_dict().items())}

    def read(name: str) -> tuple[Tensor, None]:
        seed, shape = shapes[name]
        noise = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))
        if name.endswith("gamma") or len(shape) == 1:
            return noise.mul_(0.05).add_(not name.endswith("bias")), None
        return noise.mul_((3 * noise[0].numel()) ** -0.5), None

    return Source(model, read)


def assemble(source: Source, dtype: torch.dtype, device: torch.device, residence: Residence = ON_DEVICE) -> Any:
    """Frozen, and in the dtypes that `from_pretrained` gives. On the meta device, nothing is read."""
    model, blocks = source.model, _blocks_of(source.model)
    heavy = _heavy_layers(model) if residence != ON_DEVICE else {}
    if residence.fp8 and not residence.on_disk:
        for name in heavy:
            model.set_submodule(name, Fp8Linear(model.get_submodule(name), dtype))
    model.requires_grad_(False).eval()
    if device.type == "meta":
        return model.to(device)

    swapped = _evenly_spread(range(len(blocks)), residence.swapped)
    exact = set((model._keep_in_fp32_modules or ()) if hasattr(model, "from_config") else ())
    placed: dict[Hashable, Tensor] = {}
    for name, empty in model.state_dict(keep_vars=True).items():
        holder, _, own_name = name.rpartition(".")
        layer, is_heavy = model.get_submodule(holder), holder in heavy and own_name == "weight"
        if is_heavy and residence.on_disk:
            _read_at_each_use(layer, partial(source.read, name), dtype, residence.fp8)
            continue
        if (key := source.identity(name)) not in placed:
            values, scale = (each if each is None else each.to(device) for each in source.read(name))
            assert values is not None
            if is_heavy and residence.fp8:
                placed[key], layer.scale = to_fp8(values, scale)
            else:
                placed[key] = _scaled(values, scale).to(
                    torch.float32 if exact & {*name.split(".")} else dtype, copy=True
                )
        is_weight = isinstance(empty, nn.Parameter)
        setattr(layer, own_name, nn.Parameter(placed[key], requires_grad=False) if is_weight else placed[key])
        if is_heavy and heavy[holder] in swapped:
            _swapper_of(model).stow(heavy[holder], placed[key])
    return nn.Module.to(model, device)  # for the buffers that are in no file


def swap_blocks(model: Any, number: int) -> None:
    """Have this many of an assembled model's blocks wait on the host, with those that do already."""
    swapper = _swapper_of(model)
    on_device = [block for block in range(len(_blocks_of(model))) if block not in swapper.swapped]
    chosen = _evenly_spread(on_device, number - len(swapper.swapped))
    for name, block in _heavy_layers(model).items():
        if block in chosen:
            swapper.stow(block, model.get_submodule(name).weight)


def _swapper_of(model: Any) -> BlockSwapper:
    if "block_swapper" not in vars(model):
        model.block_swapper = BlockSwapper(list(_blocks_of(model).values()))
    return model.block_swapper


def _evenly_spread(blocks: Sequence[int], number: int) -> set[int]:
    return {blocks[place * len(blocks) // number] for place in range(number)}


def _heavy_layers(model: Any) -> dict[str, int]:
    """The base model's linear layers that hold nearly all of its blocks' weights, each with its block's number."""
    return {
        f"{prefix}.{name}": number
        for number, (prefix, block) in enumerate(_blocks_of(model).items())
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and "norm" not in name and "lora_" not in name
    }


def _blocks_of(model: Any) -> dict[str, nn.Module]:
    return {f"{name}.{number}": block for name in _BLOCKS for number, block in enumerate(getattr(model, name, ()))}


def _scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight.float() * scale.float().view(-1, *[1] * (weight.ndim - 1))


def _read_at_each_use(layer: Any, read: Callable[[], Any], dtype: torch.dtype, fp8: bool) -> None:
    nothing = torch.zeros((), dtype=dtype).expand(layer.weight.shape)

    def fill(*_: object) -> None:
        layer.weight.data = from_fp8(*to_fp8(*read()), dtype) if fp8 else _scaled(*read()).to(dtype)

    def empty(*_: object) -> None:
        layer.weight.data = nothing

    layer.weight = nn.Parameter(nothing, requires_grad=False)
    layer.register_forward_pre_hook(fill)
    layer.register_forward_hook(empty)
