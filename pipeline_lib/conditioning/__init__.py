"""What a sample is conditioned on in training."""
