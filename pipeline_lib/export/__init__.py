"""Export a trained model for diffusers and ComfyUI, and verify that the export is the model that was trained."""

from pipeline_lib.export.verification import probe_inputs as probe_inputs
from pipeline_lib.export.verification import verify as verify
from pipeline_lib.export.write import export

__all__ = ["export"]
