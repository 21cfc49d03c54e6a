"""`reelmill doctor`, `check` and `store`."""

__all__: list[str] = []
