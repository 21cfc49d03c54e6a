"""Plumbing that knows nothing of videos or models."""

__all__: list[str] = []
