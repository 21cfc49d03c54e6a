"""`reelmill bench --part learn`: the steps, FLOPs and seconds that each recipe needs to reach one validation loss."""

__all__: list[str] = []
