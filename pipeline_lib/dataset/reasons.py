"""Why a file is rejected or a clip dropped. A reason is stored as text, and the codes here give it a meaning."""

from enum import Enum

import pandas as pd


class ReasonCode(Enum):
    """The kinds of reason that code acts on. Each value is the text that such a reason starts with."""

    MISSING_FILE = "there is no such file"
    NO_CAPTION = "it has no caption"
    BAD_CAPTION = "its caption"
    MASK_FILE = "it is named as the mask"
    NO_CONTROL = "it has no control video or mask (train.control.file)"
    BAD_INPUT = "an extra input does not fit"
    SPARE_INPUT = "it is named as a control, mask or reference image, and no clip uses it (train.control)"
    FILTERED = "it does not meet"
    NOT_CAPTIONED = "not captioned (caption.model)"
    UNDECODABLE = "undecodable (runtime.retry_failed)"
    TRANSITION = "transition (curate.drop_transitions)"
    SLIVER = "too short between cuts (curate.min_seconds)"

    def reason(self, rest: str) -> str:
        """A reason with this code, which goes on with `rest`."""
        return self.value + rest


NO_CAPTION = ReasonCode.NO_CAPTION.reason(
    "; write one in a .txt file of its name or a manifest, or set caption.model or data.default_caption"
)
NO_CONTROL = ReasonCode.NO_CONTROL.reason(
    "; put one of its name in a folder `control` beside it, name one in a manifest, or set that key to 0"
)
SPARE_INPUT = ReasonCode.SPARE_INPUT.reason("; give it its clip's name. A caption makes it footage")
MASK_FILE = ReasonCode.MASK_FILE.reason(" of a file beside it; a caption makes it an image")


def has_code(reasons: pd.Series, *codes: ReasonCode) -> pd.Series:
    """Whether each reason has one of the codes."""
    return reasons.str.startswith(tuple(code.value for code in codes))


def may_decode(reasons: pd.Series) -> pd.Series:
    """Whether each file was rejected only for what goes with it, such as its caption or the lack of one."""
    captions = ReasonCode.NO_CAPTION, ReasonCode.BAD_CAPTION, ReasonCode.MASK_FILE
    return has_code(
        reasons, *captions, ReasonCode.NO_CONTROL, ReasonCode.BAD_INPUT, ReasonCode.SPARE_INPUT, ReasonCode.FILTERED
    )


def causes_of(reasons: pd.Series) -> pd.Series:
    """Each reason without the figures and the advice that follow it, for counting."""
    return reasons.str.replace(r"(?s)[:;].*", "", regex=True)
