"""Open a located model as its family."""

from collections.abc import Callable

from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.protocols import Family
from pipeline_lib.models.scratch.family import ScratchFamily
from pipeline_lib.models.wan.family import WanFamily

_FAMILIES: dict[str, Callable[[LocatedModel], Family]] = {"scratch": ScratchFamily, "wan": WanFamily}


def open_family(model: LocatedModel) -> Family:
    """Loads no weights until a part is asked for."""
    return _FAMILIES[model.spec.family](model)
