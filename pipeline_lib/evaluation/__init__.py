"""Validation loss before and after training, and samples."""

__all__: list[str] = []
