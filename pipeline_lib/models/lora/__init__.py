"""LoRA files: ours, and other trainers'."""

__all__: list[str] = []
