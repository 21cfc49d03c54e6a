"""Held-out loss before and after training, and samples."""
