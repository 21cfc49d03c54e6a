"""`reelmill bench --proof`: all that a GPU should show, written to one folder."""

__all__: list[str] = []
