"""What `dvc repro` would do, found without doing it."""

__all__: list[str] = []
