"""Open a located model as its family. This is where diffusers and transformers are first imported."""

import importlib

from pipeline_lib.console import prepare_bars
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.models.family import Family
from pipeline_lib.models.locate import BUILT_IN_FAMILIES, LocatedModel
from pipeline_lib.utils.environment import import_bitsandbytes_offline


def open_family(model: LocatedModel) -> Family:
    """Loads no weights until a component is asked for."""
    _prepare_libraries()
    try:
        family_class = model.spec.family_class()
    except ImportError as error:
        raise ReelmillError(
            f"the model family {model.spec.family} cannot be imported: {first_line(error)}. Install what it needs; "
            "`reelmill doctor` checks Reelmill's own libraries."
        ) from error
    return family_class(model)


def import_families() -> None:
    """Import all that the built-in families need, ahead of their use."""
    _prepare_libraries()
    for spec_class in BUILT_IN_FAMILIES.values():
        spec_class.family_class()
    importlib.import_module("peft")


def _prepare_libraries() -> None:
    import_bitsandbytes_offline()
    prepare_bars()  # before the libraries show any of theirs
