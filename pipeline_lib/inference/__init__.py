"""Generate videos, for validation and for `reelmill generate`."""

__all__: list[str] = []
