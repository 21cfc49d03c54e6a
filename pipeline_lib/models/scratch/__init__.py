"""Transformers with fresh weights, over any VAE and text encoder or the built-in ones."""

TEMPORAL_COMPRESSION = 4  # of the built-in VAE
SPATIAL_COMPRESSION = 8

__all__: list[str] = []
