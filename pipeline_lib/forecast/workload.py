"""The work of a run: the videos to encode, the captions and their tokens, and the passes of training."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline_lib.conditioning.cached import CachedConditions
from pipeline_lib.conditioning.cached_inputs import CachedInputs, EncodedWindow
from pipeline_lib.conditioning.captions import training_captions
from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import Params
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.scratch.spec import words_of
from pipeline_lib.sampling.steps import Position, StepStream
from pipeline_lib.tables import SAMPLES, LazyTable, Rows, completed, lazy
from pipeline_lib.utils.hashing import digest

Shape = tuple[int, int, int]
"""Frames, height and width."""

_SHAPE = ["frames", "height", "width"]
_WINDOWS_DRAWN = 16  # to find how many degraded copies a window has
_STEPS_DRAWN = 400
_MOST_CAPTIONS = 10**6


@dataclass(frozen=True)
class Captions:
    distinct: int
    read: list[str]  # all of them, or a uniform random subset
    tokens: np.ndarray  # of each that was read

    @property
    def each_stands_for(self) -> float:
        return self.distinct / len(self.read)


class Workload:
    def __init__(self, params: Params, model: LocatedModel, samples: Rows, most_captions: int = _MOST_CAPTIONS) -> None:
        self.params = params
        self.model = model
        self.samples = completed(lazy(samples), SAMPLES)
        self._most_captions = most_captions
        self.rows = self.samples.filter(self.samples.has("split", "train"))
        self.stream = StepStream(self.rows, model.spec.flops, params.seed)

    @cached_property
    def windows(self) -> Counter[Shape]:
        return Counter({(f, h, w): number for (f, h, w), number in self._distinct.counts(*_SHAPE).items()})

    @cached_property
    def _distinct(self) -> LazyTable:
        return self.samples.distinct(*_SHAPE, "sha256", "start", "extra_inputs")

    @cached_property
    def videos(self) -> dict[Shape, float]:
        """How many of each go through the VAE: the windows, and what masks, images and controls add."""
        spec = self.model.spec
        videos = dict[Shape, float](self.windows)
        conditions = CachedConditions(self.params, spec, "")
        for (frames, height, width), number in self.windows.items():
            for condition in (each for draw in range(_WINDOWS_DRAWN) for each in conditions.of(digest(draw), frames)):
                for length, times in ((frames, condition.kind.is_video), (1, condition.kind.images(spec, frames))):
                    shape = length, height, width
                    videos[shape] = videos.get(shape, 0) + times * number / _WINDOWS_DRAWN
        inputs = CachedInputs(self.params, spec, lambda height, width: "", "")
        for (frames, height, width), rows in (
            self._distinct.read(_SHAPE).groupby(_SHAPE).indices.items() if inputs else ()
        ):
            drawn = self._distinct.take(rows[:_WINDOWS_DRAWN])["extra_inputs"]
            windows = (EncodedWindow(digest(draw), frames, height, width, text) for draw, text in enumerate(drawn))
            kinds = {each.key: each.kind for window in windows for each in inputs.of(window)}.values()
            for length, times in (
                (frames, sum(kind.is_video for kind in kinds)),
                (1, sum(kind.images(spec, frames) for kind in kinds)),
            ):
                shape = int(length), int(height), int(width)
                videos[shape] = videos.get(shape, 0) + times * len(rows) / len(drawn)
        return {shape: number for shape, number in videos.items() if number}

    @cached_property
    def captions(self) -> Captions:
        total = len(self.samples)
        drawn = min(total, self._most_captions)
        rows = self.samples.take(np.sort(np.random.default_rng(0).choice(total, drawn, replace=False)))
        written = [each for row in rows.arrow(["captions"])["captions"].to_pylist() for each in row]
        read = list(dict.fromkeys(training_captions(list(dict.fromkeys(written)), self.params.data)))
        # A caption that was seen more than once is likely to be one of a few.
        once = sum(number == 1 for number in Counter(written).values()) * len(read) / len(set(written))
        distinct = len(read) + round(once * (total - drawn) / drawn)
        return Captions(distinct, read, token_counts(self.model, read))

    def steps(self, groups: int) -> list[list[list[BatchShape]]]:
        """For the first steps of each phase, in proportion: the batch shapes that each data-parallel group runs."""
        params = self.params
        shapes = self.stream.buckets[_SHAPE].to_numpy()

        def passes(rows: np.ndarray) -> list[BatchShape]:
            size = shapes[self.stream.epochs.buckets[rows[0]]].tolist()
            return [BatchShape(len(each), *size) for each in params.runtime.split_into_passes(rows, len(rows))]

        drawn = min(1, _STEPS_DRAWN / params.train.steps)
        steps = (
            step
            for phase in phases_of(params)
            for step in islice(
                self.stream.of(phase).steps(params.train.batches_per_step, Position()), round(drawn * phase.steps)
            )
        )
        return [
            [[each for micro in share for each in passes(micro.rows)] for share in step.shares(groups)]
            for step in steps
        ]


_AT_ONCE = 4096

Tokenize = Callable[[list[str]], Sequence[Sequence[object]]]


def token_counts(model: LocatedModel, captions: Sequence[str]) -> np.ndarray:
    """Each caption's tokens, before truncation. Of a hub model, only the tokenizer is downloaded."""
    if "tokenizer" not in model.components:
        return np.array([len(words_of(each)) for each in captions], np.int64)
    model.download(leave_out=model.components.keys() - {"tokenizer"})
    folder = model.components["tokenizer"].folder
    counts: list[int] = []
    try:
        tokenize = _open(folder)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        fix = model.components["tokenizer"].refetch_advice
        raise ReelmillError(f"the tokenizer in {folder} cannot be loaded: {first_line(error)} {fix}") from error
    for first in range(0, len(captions), _AT_ONCE):
        some = captions[first : first + _AT_ONCE]
        counts += map(len, tokenize([model.spec.clean_prompt(each) for each in some]))
    return np.array(counts, np.int64)


def _open(folder: Path) -> Tokenize:
    if (folder / "tokenizer.json").is_file():
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return lambda texts: [each.ids for each in tokenizer.encode_batch(texts)]
    if (folder / "spiece.model").is_file():
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(str(folder / "spiece.model"))
        return lambda texts: pieces.encode(texts, add_eos=True)
    from transformers import AutoTokenizer

    older = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    return lambda texts: older(texts).input_ids
