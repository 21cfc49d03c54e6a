"""A Wan-architecture transformer with fresh weights, over a built-in codec and text encoder."""
