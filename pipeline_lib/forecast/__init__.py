"""Estimate a run's disk, RAM, VRAM, hours and truncated captions, before any weights are read."""

__all__: list[str] = []
