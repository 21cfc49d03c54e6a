"""Transformers with fresh weights, over any VAE and text encoder or the built-in ones."""

TEMPORAL_COMPRESSION = 4  # of the built-in VAEs
SPATIAL_COMPRESSION = 8

# What `builtin-16` keeps of a block: the frequencies in time, y and x of its brightness, and of two colour axes.
LUMA_WAVES = (
    *((0, 0, 0), (1, 0, 0), (2, 0, 0)),
    *((0, 1, 0), (1, 1, 0), (2, 1, 0), (0, 0, 1), (1, 0, 1), (2, 0, 1)),
    *((0, 1, 1), (0, 2, 0), (0, 0, 2)),
)
CHROMA_WAVES = ((0, 0, 0), (1, 0, 0))

__all__: list[str] = []
