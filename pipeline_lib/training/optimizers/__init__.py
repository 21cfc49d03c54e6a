"""The trainer's optimizers. Each works on one rank's shards of the weights, and never makes the host wait."""

__all__: list[str] = []
