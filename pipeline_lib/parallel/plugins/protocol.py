"""What the training loop asks of a plugin."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor


class Plugin(Protocol):
    @property
    def predict(self) -> Callable[..., Tensor]: ...

    def one_pass(self, last: bool) -> AbstractContextManager[object]:
        """Around a forward and backward pass. After a step's last, gradients are the mean over ranks."""

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks."""
