"""LTX-2.0, 2.3 and 2.5, which generate video and sound together."""

__all__: list[str] = []
