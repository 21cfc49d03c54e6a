"""What is to be encoded, and how it is shared among processes."""

import heapq
from dataclasses import dataclass, field

from pipeline_lib.conditioning.cached import CachedCondition
from pipeline_lib.conditioning.control import FILE
from pipeline_lib.dataset.extra_inputs import ExtraInput, ExtraInputs
from pipeline_lib.dataset.probe import Scanned
from pipeline_lib.store import Store
from pipeline_lib.window import Window


@dataclass(frozen=True)
class ClipJob:
    key: str
    file: Scanned
    window: Window
    conditions: tuple[CachedCondition, ...] = ()
    has_latent: bool = False  # so that only its conditioning latents are to be encoded
    inputs: ExtraInputs = field(default_factory=ExtraInputs)
    input_files: dict[str, Scanned] = field(default_factory=dict)  # by their paths

    def inputs_of(self, condition: CachedCondition) -> list[ExtraInput]:
        """The files that this condition is made from, beside the clip's own."""
        if condition.control and condition.control.kind == FILE:
            return list(filter(None, [self.inputs.control, self.inputs.mask]))
        return [condition.extra] if condition.extra else []

    @property
    def pixels(self) -> int:
        """About as many as go through the VAE."""
        videos = sum(condition.kind.is_video for condition in self.conditions) + (not self.has_latent)
        return max(1, videos * self.window.frames) * self.window.height * self.window.width


@dataclass
class ExtractionWork:
    """One process's work."""

    clips: list[ClipJob] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # key -> caption


def missing_texts(keys: dict[str, str], store: Store) -> dict[str, str]:
    """From caption -> key to key -> caption, for those that the store lacks."""
    held, _ = store.text.lookup(list(keys.values()))
    return {key: caption for (caption, key), there in zip(keys.items(), held, strict=True) if not there}


def divide(work: ExtractionWork, processes: int) -> list[ExtractionWork]:
    """The most expensive clip left goes to the least loaded process. Each then takes its clips file by file."""
    shares = [ExtractionWork() for _ in range(processes)]
    loads = [(0, rank) for rank in range(processes)]
    for clip in sorted(work.clips, key=lambda clip: -clip.pixels):
        load, rank = loads[0]
        shares[rank].clips.append(clip)
        heapq.heapreplace(loads, (load + clip.pixels, rank))
    for number, key in enumerate(sorted(work.texts, key=lambda key: -len(work.texts[key]))):
        shares[number % processes].texts[key] = work.texts[key]
    for share in shares:
        share.clips.sort(key=lambda clip: (clip.file.path, clip.window.start))
    return shares
