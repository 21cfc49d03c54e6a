"""The typed form of `params.yaml`."""

from pipeline_lib.config.load import ParamsError, load_params
from pipeline_lib.config.schema import Params

__all__ = ["Params", "ParamsError", "load_params"]
