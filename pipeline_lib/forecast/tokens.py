"""Count captions' tokens with the model's own vocabulary. Where it can, without transformers, which imports torch."""

import html
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.scratch.spec import words_of

_AT_ONCE = 4096

Tokenize = Callable[[list[str]], Sequence[Sequence[object]]]


def token_counts(model: LocatedModel, captions: Sequence[str]) -> np.ndarray:
    """Before any is cut. Of a hub model, it fetches the tokenizer alone."""
    if "tokenizer" not in model.parts:
        return np.array([len(words_of(each)) for each in captions], np.int64)
    model.download(leave_out=model.parts.keys() - {"tokenizer"})
    folder, counts = model.parts["tokenizer"].folder, list[int]()
    try:
        tokenize = _open(folder)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        fix = model.parts["tokenizer"].refetch_advice
        raise ReelmillError(f"the tokenizer in {folder} cannot be loaded: {first_line(error)} {fix}") from error
    for first in range(0, len(captions), _AT_ONCE):
        some = captions[first : first + _AT_ONCE]
        counts += map(len, tokenize([each if model.spec.text_is_padded else _cleaned(each) for each in some]))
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


def _cleaned(caption: str) -> str:
    """As Wan's pipeline does."""
    if not caption.isascii() or "&" in caption:
        import ftfy

        caption = html.unescape(html.unescape(ftfy.fix_text(caption)))
    return " ".join(caption.split())
