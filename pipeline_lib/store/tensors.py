"""A cached item is in safetensors form, in the dtype that it was computed in."""

from collections.abc import Mapping

from safetensors.torch import load, save
from torch import Tensor

from pipeline_lib.store.pack_store import PackStore

_MAIN = "value"  # the stored name of an item's main tensor


def to_bytes(tensor: Tensor) -> bytes:
    return save({_MAIN: tensor.contiguous().cpu()})


def read_tensor(packs: PackStore, key: str) -> Tensor:
    return load(packs.read(key))[_MAIN]


def named_to_bytes(tensors: Mapping[str, Tensor], main: str) -> bytes:
    """Several tensors as one item. The one named `main`, if there is one, is stored as a lone tensor is."""
    copies = {name: each.contiguous().to("cpu", copy=True) for name, each in tensors.items()}  # They may be views.
    return save({_MAIN if name == main else name: each for name, each in copies.items()})


def read_named(packs: PackStore, key: str, main: str | None) -> dict[str, Tensor]:
    """The inverse of `named_to_bytes`."""
    return {main if main and name == _MAIN else name: each for name, each in load(packs.read(key)).items()}
