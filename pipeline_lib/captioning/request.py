"""What a captioning model is shown and asked, and what counts as an answer."""

import math
import re
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline_lib.config.schema import Caption
from pipeline_lib.dataset.probe import Scanned
from pipeline_lib.dataset.text_encoding import clean_caption
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.store.pack import PackWriter
from pipeline_lib.utils.hashing import digest
from pipeline_lib.utils.ray_tasks import Workers
from pipeline_lib.window import ON_SHOW, Window

# They say what to write, and not what to leave out: a small model answers "Do not describe…" with those very words.
_VIDEO = (
    "These images are frames of one video, in order. In one paragraph of up to {words} words, describe the video: "
    "{style}. Keep to what is visible, tell events in their order and in the present tense, and begin directly with "
    "the description."
)
_IMAGE = (
    "In one paragraph of up to {words} words, describe this image: {style}. Keep to what is visible, use the present "
    "tense, and begin directly with the description."
)
_THOUGHTS = re.compile(r"\A.*</think>", re.DOTALL)
_PREAMBLE = re.compile(r"\A((Sure|Certainly|Of course)[!,.] )?Here(.s| is) (a|the) [^:.\n]{0,80}:\s*", re.IGNORECASE)
_REFUSAL = re.compile(
    r"(As an AI\b|Unfortunately,? I\b|"
    r"I'?m sorry|I am sorry|Sorry,|I apologi[sz]e|I (can'?t|cannot|can not|won'?t)\b|I('m| am) (unable|not able))",
    re.IGNORECASE,
)


def prompt_for(settings: Caption, spec: ModelSpec, is_image: bool) -> str:
    if settings.prompt != "auto":
        return settings.prompt
    return (_IMAGE if is_image else _VIDEO).format(words=spec.caption_words, style=spec.caption_style)


def frames_shown(clip: Any, settings: Caption) -> int:
    """For a row of the clips table. A video has at least two, or nothing would move."""
    wanted = max(2, round((clip.end - clip.start) * settings.fps))
    return int(min(wanted, settings.max_images, clip.frames))


def window_of(clip: Any, settings: Caption) -> Window:
    """Frames from the middle of equal parts of a clip. They are not cropped, so that a new crop keeps its caption."""
    height = clip.height + clip.crop_top + clip.crop_bottom
    width = clip.width + clip.crop_left + clip.crop_right
    scale = min(1, settings.resolution / math.sqrt(height * width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    frames = frames_shown(clip, settings)
    step = (clip.end - clip.start) / frames
    return Window("seconds", clip.start + step / 2, step, frames, *size, until=ON_SHOW, corrections=clip.corrections)


def failure_key(key: str, settings: Caption) -> str:
    """A failure has a key of its own, so that a higher caption.max_tokens asks again only where it could help."""
    return digest(key, settings.max_tokens)


@dataclass(frozen=True)
class Answer:
    """A caption, or why there is none."""

    text: str
    failed: bool = False

    @classmethod
    def of(cls, text: str, was_cut_off: bool) -> Self:
        """From what a model wrote."""
        if was_cut_off:
            return cls(
                "the model's answer was cut off; raise caption.max_tokens, or write it in edits.csv", failed=True
            )
        text = clean_caption(_THOUGHTS.sub("", text.encode(errors="replace").decode()))
        text = _PREAMBLE.sub("", text)
        if not text:
            return cls("the model's answer was empty; write its caption in edits.csv", failed=True)
        if _REFUSAL.match(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")):
            return cls.refusal(text)
        return cls(" ".join(text.split()))  # One line, since data.caption_per_line would make several of more.

    @classmethod
    def refusal(cls, words: str) -> Self:
        return cls(f"the model refused: {words[:200]}; write its caption in edits.csv", failed=True)


@dataclass(frozen=True)
class CaptionJob:
    key: str
    file: Scanned
    window: Window
    prompt: str

    def store(self, answer: Answer, writer: PackWriter, settings: Caption) -> None:
        key = failure_key(self.key, settings) if answer.failed else self.key
        writer.add(key, answer.text.encode(errors="replace"), failed=answer.failed)


def decoded(
    jobs: Sequence[CaptionJob], workers: Workers
) -> Generator[tuple[CaptionJob, np.ndarray | Answer], None, None]:
    """As each is ready: a job with its frames, or with the reason why it has none."""
    from pipeline_lib.extraction.decode import decode_all  # Where all is stored, no decoder is needed.

    with closing(decode_all([(job.file, job.window) for job in jobs], workers)) as results:
        for number, frames in results:
            yield jobs[number], Answer(frames, failed=True) if isinstance(frames, str) else frames
