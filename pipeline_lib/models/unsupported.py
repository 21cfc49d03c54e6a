"""The refusal of a checkpoint, with the list of those that work."""

from pipeline_lib.errors import KeyProblem
from pipeline_lib.models.loading.hub import Repository

_SUPPORTED = (
    "scratch; Wan 2.1 (T2V 1.3B and 14B, I2V 14B) and 2.2 (TI2V 5B, T2V and I2V A14B), such as "
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers; CogVideoX 2B, 5B, 5B-I2V, 1.5-5B and 1.5-5B-I2V, such as zai-org/CogVideoX-2b"
)


def unsupported(repository: Repository, cause: str) -> KeyProblem:
    return KeyProblem(repository.key, f"{repository.name} {cause}. Supported: {_SUPPORTED}")
