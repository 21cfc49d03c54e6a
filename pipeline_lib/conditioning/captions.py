"""Caption dropout, which teaches the unconditional prediction that guidance needs."""

from pipeline_lib.randomness import Draws, Purpose


def drops_caption(draws: Draws, probability: float) -> bool:
    return bool(draws.rng(Purpose.CAPTION_DROPOUT).random() < probability)
