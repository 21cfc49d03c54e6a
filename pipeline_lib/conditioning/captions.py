"""The captions that a clip is trained with, and the one that it gets in an epoch."""

import re
from collections.abc import Iterable

from pipeline_lib.config.schema import Data
from pipeline_lib.randomness import Draws, Purpose


def training_captions(captions: Iterable[str], settings: Data, source: str | None = None) -> list[str]:
    if settings.caption_per_line:
        lines = [line.strip() for caption in captions for line in caption.split("\n")]
        captions = [line for line in lines if line] or [""]
    trigger = "" if source in settings.regularization else settings.trigger.strip()
    return [_with_trigger(each, trigger) for each in captions]


def _with_trigger(caption: str, trigger: str) -> str:
    if has_trigger(caption, trigger):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def has_trigger(text: str, trigger: str) -> bool:
    """Whether the trigger is there as a whole word, in the same letter case: a text encoder tells Cat from cat."""
    return not trigger or bool(re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", text))


def draw_caption(draws: Draws, captions: int, dropout: float) -> int | None:
    """The index of this epoch's caption, or None for caption dropout, which teaches what CFG needs."""
    if draws.rng(Purpose.CAPTION_DROPOUT).random() < dropout:
        return None
    return int(draws.rng(Purpose.CAPTION).integers(captions)) if captions > 1 else 0
