"""A small DiT that Reelmill trains as `model.name: tiny_dit`."""
