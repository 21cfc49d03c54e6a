"""Speed and VRAM: compiling, gradient checkpointing, offload, fp8 and attention back ends."""

__all__: list[str] = []
