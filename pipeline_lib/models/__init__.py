"""Model families. `spec`, `locate`, `constraints` and `identity` need no torch; `registry` opens the rest.

The public names are those that a family in another package is written with; see docs/extending.md.
"""

from typing import TYPE_CHECKING

from pipeline_lib.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from pipeline_lib.models.cost import BlockMemory
    from pipeline_lib.models.family import Family
    from pipeline_lib.models.inputs import ModelInputs
    from pipeline_lib.models.scratch.model import ScratchFamily
    from pipeline_lib.models.scratch.spec import ScratchSpec
    from pipeline_lib.models.spec import ModelSpec
    from pipeline_lib.models.vae import VAE

__all__ = ["VAE", "BlockMemory", "Family", "ModelInputs", "ModelSpec", "ScratchFamily", "ScratchSpec"]
__getattr__ = lazy_exports(
    __name__,
    VAE="vae",
    BlockMemory="cost",
    Family="family",
    ModelInputs="inputs",
    ModelSpec="spec",
    ScratchFamily="scratch.model",
    ScratchSpec="scratch.spec",
)
