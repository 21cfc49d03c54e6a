"""Find a model's files, on this machine or on the hub, and load its weights."""

__all__: list[str] = []
