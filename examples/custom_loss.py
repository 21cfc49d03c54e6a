"""A loss of your own. Copy this file beside params.yaml, and set there:

train:
  loss: custom_loss:pseudo_huber
custom:
  delta: 0.1
"""

from typing import Any

from torch import Tensor


def pseudo_huber(model: Any, batch: Any, custom: dict[str, Any]) -> Tensor:
    """Quadratic for errors below `custom.delta` and linear above it, so that outliers count for less."""
    delta = custom["delta"]
    errors = model(batch.inputs)["video"] - batch.target["video"]
    return batch.mean(2 * delta * ((errors.square() + delta**2).sqrt() - delta))
