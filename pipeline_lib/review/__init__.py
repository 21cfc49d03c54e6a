"""Looking at the clips before training: the review page, and the clips as files."""

__all__: list[str] = []
