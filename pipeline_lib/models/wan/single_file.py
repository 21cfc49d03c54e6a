"""Read a part of Wan from one of ComfyUI's files.

diffusers' own loader would ignore the scales of an fp8 file, and so give a model that runs but is wrong.
"""

from typing import Any

from torch import Tensor

from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.assembly import Source, empty_model
from pipeline_lib.models.header import Header
from pipeline_lib.models.loading import read_weight
from pipeline_lib.models.parts import Part
from pipeline_lib.models.wan.comfy_files import SCALES, keys_of_part
from pipeline_lib.models.wan.comfy_names import keys_in_file

_UNUSED = ("scaled_fp8", "scale_input", "input_scale", "comfy_quant", "norm_added_q.weight")


def open_single_file(kind: Any, part: Part) -> Source:
    assert part.file
    path, config, shapes = part.file, part.config, Header.read(part.file).shapes
    model, from_diffusers = empty_model(kind, config), hasattr(kind, "from_config")
    wanted = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    weights = {
        name: key
        for name, key in keys_of_part(part.role, shapes).items()
        if not name.endswith((*SCALES, *_UNUSED)) and not name.startswith("model_type.")
    }
    keys = keys_in_file(part.role, config, wanted, weights)
    for name, shape in wanted.items():
        if name not in keys:
            raise _misfit(part, f"lacks {name}")
        if shapes[keys[name]] != shape:
            raise _misfit(part, f"has a {keys[name]} of {list(shapes[keys[name]])}, not {list(shape)}")
    # An encoder's file may hold its tokenizer or a projection too.
    if from_diffusers and (others := set(weights.values()) - set(keys.values())):
        raise _misfit(part, f"has {min(others)}, for which that model has no place")

    def read(name: str) -> tuple[Tensor, Tensor | None]:
        stem = keys[name].removesuffix("weight")
        scale = next((read_weight(path, stem + each) for each in SCALES if stem + each in shapes), None)
        return read_weight(path, keys[name]), scale

    return Source(model, read, keys.__getitem__)


def _misfit(part: Part, cause: str) -> ReelmillError:
    fix = f"Give {part.key} a file of that model, or model.name the model that this is a file of."
    return ReelmillError(f"{part.file} is not the {part.role} of {part.repository.name}: it {cause}. {fix}")
