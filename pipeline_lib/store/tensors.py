"""A stored item is one tensor in safetensors form, in the dtype that it was computed in."""

from safetensors.torch import load, save
from torch import Tensor

from pipeline_lib.store.pack_store import PackStore

_NAME = "value"


def to_bytes(tensor: Tensor) -> bytes:
    return save({_NAME: tensor.contiguous().cpu()})


def read_tensor(shelf: PackStore, key: str) -> Tensor:
    return load(shelf.read(key))[_NAME]
