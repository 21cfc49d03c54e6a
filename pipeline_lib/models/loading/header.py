"""What a .safetensors file holds, read without torch."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pipeline_lib.errors import ReelmillError


@dataclass(frozen=True)
class Header:
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]  # as safetensors spells them, such as F8_E4M3
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Header":
        if not path.is_file():
            raise ReelmillError(f"there is no file {path}. Give the path of a .safetensors file")
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                shapes = {name: tuple(each.get_shape()) for name, each in slices.items()}
                return cls(shapes, {name: each.get_dtype() for name, each in slices.items()}, file.metadata() or {})
        except (SafetensorError, OSError) as error:
            cause = f"{path} is not a whole .safetensors file ({error})"
            raise ReelmillError(f"{cause}. Fetch it again; GGUF and pickled files are not read") from error
