"""Load a part of a model from its folder, all of it or not at all."""

import pickle
from pathlib import Path
from typing import Any

import diffusers
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.fileio import read_json
from pipeline_lib.models.assembly import Source, empty_model
from pipeline_lib.models.header import Header
from pipeline_lib.models.parts import Part

_WEIGHTS = "diffusion_pytorch_model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_WITHOUT_WEIGHTS = ("tokenizer", "image_processor")


def load_part(kind: Any, part: Part, **options: Any) -> Any:
    fix = part.refetch_advice
    if part.role not in _WITHOUT_WEIGHTS:
        return load_folder(kind, part.folder, fix, use_safetensors=not part.needs_bin, **options)
    try:
        return kind.from_pretrained(part.folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ReelmillError(f"the {part.role} in {part.folder} cannot be loaded: {first_line(error)} {fix}") from error


def load_folder(kind: Any, folder: Path, fix: str, use_safetensors: bool = True, **options: Any) -> Any:
    """The libraries only warn of a missing tensor, and leave it random; here that is an error."""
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
    """Not in torch's words if it refused the file, since those advise loading it unsafely."""
    if isinstance(error, pickle.UnpicklingError):
        return "its .bin file is damaged, or holds objects that could run code. None was run."
    if error.__context__:  # diffusers says only that it was unable to.
        return _why_not_bin(error.__context__)
    return f"its .bin file cannot be read as its weights ({first_line(error)})."


def open_part(kind: Any, part: Part) -> Source:
    return open_folder(kind, part.folder, part.config, part.refetch_advice)


def open_folder(kind: Any, folder: Path, config: dict[str, Any], fix: str) -> Source:
    """Of a diffusers model in safetensors files."""
    model, index = empty_model(kind, config), folder / _INDEX
    try:
        names = sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else [_WEIGHTS]
        headers = {folder / name: Header.read(folder / name) for name in names}
    except (ReelmillError, KeyError, TypeError, AttributeError) as error:
        raise ReelmillError(f"{folder} cannot be loaded: {first_line(error).partition('. ')[0]}. {fix}") from error
    found = {name: (path, shape) for path, header in headers.items() for name, shape in header.shapes.items()}
    wanted = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    if missing := sorted(wanted.keys() - found.keys()):
        raise ReelmillError(f"{folder} lacks {len(missing)} of its tensors, such as {missing[0]}. {fix}")
    if other := next((name for name, shape in wanted.items() if found[name][1] != shape), None):
        raise ReelmillError(f"{folder} cannot be loaded: its {other} is not of the size in its config. {fix}")
    return Source(model, lambda name: (read_weight(found[name][0], name), None))


def read_weight(path: Path, key: str) -> Tensor:
    """Not through a map of the file, whose pages would all count as this process's memory."""
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(key)
