"""A stored item is one tensor in safetensors form, in the dtype that it was computed in."""

from safetensors.torch import load, save
from torch import Tensor

from pipeline_lib.store.shelf import Shelf

_NAME = "value"


def to_bytes(tensor: Tensor) -> bytes:
    return save({_NAME: tensor.contiguous().cpu()})


def read_tensor(shelf: Shelf, key: str) -> Tensor:
    return load(shelf.read(key))[_NAME]
