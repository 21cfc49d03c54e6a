"""Load a part of a diffusers folder, all of it or not at all."""

from pathlib import Path
from typing import Any

import diffusers
import transformers
from safetensors import SafetensorError

from pipeline_lib.errors import ReelmillError, first_line


def load_part(kind: Any, folder: Path, **options: Any) -> Any:
    """The libraries only warn of a missing tensor, and leave it random; here that is an error."""
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    fix = "Fetch the model again (model.name)."
    try:
        if kind is transformers.AutoTokenizer:
            return kind.from_pretrained(folder, local_files_only=True)
        part, found = kind.from_pretrained(
            folder, local_files_only=True, use_safetensors=True, output_loading_info=True, **options
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ReelmillError(f"{folder} cannot be loaded: {first_line(error)} {fix}") from error
    if missing := sorted(found["missing_keys"]):
        raise ReelmillError(f"{folder} lacks {len(missing)} of its tensors, such as {missing[0]}. {fix}")
    return part.requires_grad_(False).eval()
