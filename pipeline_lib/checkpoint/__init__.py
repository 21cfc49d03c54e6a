"""The formats of checkpoints and weights, and how they are read. `training/checkpointer.py` saves a run's."""

__all__: list[str] = []
