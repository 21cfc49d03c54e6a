"""Time the tuned paths beside stock diffusers in one run, with random weights."""
