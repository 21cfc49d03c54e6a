"""Wan 2.1 and 2.2, from a text or a first image."""

__all__: list[str] = []
