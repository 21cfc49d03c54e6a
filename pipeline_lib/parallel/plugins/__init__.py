"""Ways to train one model on several devices: DDP, FSDP2 and ZeRO. `base.py` has what they share."""

__all__: list[str] = []
