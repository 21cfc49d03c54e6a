"""Load a component's weights, all or none. An empty model is filled a tensor at a time, each straight to its device."""

import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.fileio import read_json
from pipeline_lib.models.blocks import block_linears, find_blocks
from pipeline_lib.models.loading.components import Component, Header
from pipeline_lib.models.optimizations.fp8 import Fp8Linear, from_fp8, to_fp8
from pipeline_lib.models.optimizations.offload import evenly_spread, swapper_of
from pipeline_lib.models.optimizations.policy import ON_DEVICE, WeightPlacement


@dataclass(frozen=True)
class WeightSource:
    model: Any  # whose weights are on the meta device
    read: Callable[[str], tuple[Tensor, Tensor | None]]
    """A weight's name -> its values, and their scale if they have one: one number, or one for each row."""
    identity: Callable[[str], Hashable] = str
    """Equal for weights that are tied."""


def empty_model(kind: Any, config: dict[str, Any]) -> Any:
    """A model of a diffusers or transformers class, with its weights on the meta device."""
    from accelerate import init_empty_weights  # Here, since a process that only starts workers loads no model.

    with init_empty_weights():
        return kind.from_config(config) if hasattr(kind, "from_config") else kind(kind.config_class.from_dict(config))


def random_source(kind: Any, config: dict[str, Any], device: torch.device) -> WeightSource:
    """Random weights for timing, the same each time."""
    model = empty_model(kind, config)
    shapes = {name: (number, each.shape) for number, (name, each) in enumerate(model.state_dict().items())}

    def read(name: str) -> tuple[Tensor, None]:
        seed, shape = shapes[name]
        noise = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))
        if name.endswith("gamma") or len(shape) == 1:
            return noise.mul_(0.05).add_(0 if name.endswith("bias") else 1), None
        return noise.mul_((3 * noise[0].numel()) ** -0.5), None

    return WeightSource(model, read)


def assemble(
    source: WeightSource, dtype: torch.dtype, device: torch.device, placement: WeightPlacement = ON_DEVICE
) -> Any:
    """Load the model, frozen and in the dtypes that `from_pretrained` gives. On the meta device, nothing is read."""
    model = source.model
    blocks = find_blocks(model)
    heavy = block_linears(model) if placement != ON_DEVICE else {}
    if placement.fp8 and not placement.on_disk:
        for name in heavy:
            model.set_submodule(name, Fp8Linear(model.get_submodule(name), dtype))
    model.requires_grad_(False).eval()
    if device.type == "meta":
        return model.to(device)

    swapped = evenly_spread(range(len(blocks)), placement.swapped)
    kept_in_fp32: set[str] = set()
    if hasattr(model, "from_config"):
        kept_in_fp32 = set(model._keep_in_fp32_modules or ())
    placed: dict[Hashable, Tensor] = {}
    for name, empty in model.state_dict(keep_vars=True).items():
        holder, _, own_name = name.rpartition(".")
        layer = model.get_submodule(holder)
        is_heavy = holder in heavy and own_name == "weight"
        if is_heavy and placement.on_disk:
            _read_at_each_use(layer, partial(source.read, name), dtype, placement.fp8)
            continue
        if (key := source.identity(name)) not in placed:
            values, scale = source.read(name)
            values = values.to(device)
            if scale is not None:
                scale = scale.to(device)
            if is_heavy and placement.fp8:
                placed[key], layer.scale = to_fp8(values, scale)
            else:
                own_dtype = torch.float32 if kept_in_fp32 & set(name.split(".")) else dtype
                placed[key] = _scaled(values, scale).to(own_dtype, copy=True)
        is_weight = isinstance(empty, nn.Parameter)
        setattr(layer, own_name, nn.Parameter(placed[key], requires_grad=False) if is_weight else placed[key])
        if is_heavy and heavy[holder] in swapped:
            swapper_of(model).offload(heavy[holder], placed[key])
    return nn.Module.to(model, device)  # for the buffers that are in no file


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


def load_component(kind: Any, component: Component, **options: Any) -> Any:
    fix = component.refetch_advice
    if component.has_weights:
        return load_folder(kind, component.folder, fix, use_safetensors=not component.needs_bin, **options)
    try:
        return kind.from_pretrained(component.folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ReelmillError(
            f"the {component.role} in {component.folder} cannot be loaded: {first_line(error)} {fix}"
        ) from error


def load_folder(kind: Any, folder: Path, fix: str, use_safetensors: bool = True, **options: Any) -> Any:
    """`from_pretrained`, but a missing tensor is an error. The libraries only warn of one, and leave it random."""
    import diffusers
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    try:
        model, found = kind.from_pretrained(
            folder, local_files_only=True, use_safetensors=use_safetensors, output_loading_info=True, **options
        )
    except Exception as error:
        if not use_safetensors:  # A .bin file is a pickle, of which torch reads only tensors. It may hold anything.
            raise ReelmillError(f"{folder} cannot be loaded: {_why_not_bin(error)} {fix}") from error
        if isinstance(error, OSError | ValueError | RuntimeError | SafetensorError):
            raise ReelmillError(f"{folder} cannot be loaded: {first_line(error)} {fix}") from error
        raise
    if missing := sorted(found["missing_keys"]):
        raise ReelmillError(f"{folder} lacks {len(missing)} of its tensors, such as {missing[0]}. {fix}")
    return model.requires_grad_(False).eval()


def _why_not_bin(error: BaseException) -> str:
    """Why a .bin file did not load. Not in torch's words if it refused the file: those advise loading it unsafely."""
    if isinstance(error, pickle.UnpicklingError):
        return "its .bin file is damaged, or holds objects that could run code. None was run."
    if error.__context__:  # diffusers says only that it was unable to.
        return _why_not_bin(error.__context__)
    return f"its .bin file cannot be read as its weights ({first_line(error)})."


def open_component(kind: Any, component: Component) -> WeightSource:
    return open_folder(kind, component.folder, component.config, component.refetch_advice)


def open_folder(
    kind: Any,
    folder: Path,
    config: dict[str, Any],
    fix: str,
    stem: str = "diffusion_pytorch_model",
    name_of: Callable[[str], str] = str,
) -> WeightSource:
    """The weights in safetensors files, checked against their config. `name_of` gives the model's name for a key."""
    model = empty_model(kind, config)
    index = folder / f"{stem}.safetensors.index.json"
    try:
        names = sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else [f"{stem}.safetensors"]
        headers = {folder / name: Header.read(folder / name) for name in names}
    except (ReelmillError, KeyError, TypeError, AttributeError) as error:
        raise ReelmillError(f"{folder} cannot be loaded: {first_line(error).partition('. ')[0]}. {fix}") from error
    places = {name_of(key): (path, key) for path, header in headers.items() for key in header.shapes}
    found = {name: headers[path].shapes[key] for name, (path, key) in places.items()}
    wanted = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    if missing := sorted(wanted.keys() - found.keys()):
        raise ReelmillError(f"{folder} lacks {len(missing)} of its tensors, such as {missing[0]}. {fix}")
    if other := next((name for name, shape in wanted.items() if found[name] != shape), None):
        raise ReelmillError(f"{folder} cannot be loaded: its {other} is not of the size in its config. {fix}")
    return WeightSource(model, lambda name: (read_weight(*places[name]), None))


def read_weight(path: Path, key: str) -> Tensor:
    """Read one tensor without mmap, whose pages would all count as this process's memory."""
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(key)
