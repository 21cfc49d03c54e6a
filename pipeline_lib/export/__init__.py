"""Write a trained model for stock tools, and prove that they load the model that was trained."""

from pipeline_lib.export.verification import probe_inputs as probe_inputs
from pipeline_lib.export.verification import verify as verify
from pipeline_lib.export.write import export

__all__ = ["export"]
