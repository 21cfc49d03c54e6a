"""What is to be encoded, and how it is shared among processes."""

import heapq
from dataclasses import dataclass, field

from pipeline_lib.conditioning.cached import CachedCondition, CachedConditions, ConditionKind
from pipeline_lib.dataset.probe import Scanned
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.store.keys import text_key
from pipeline_lib.utils.hashing import digest
from pipeline_lib.window import Window


@dataclass(frozen=True)
class ClipJob:
    key: str
    file: Scanned
    window: Window
    extras: tuple[CachedCondition, ...] = ()
    has_latent: bool = False  # so that only the extras are to be encoded

    @property
    def pixels(self) -> int:
        """About as many as go through the VAE."""
        videos = sum(extra.kind in (ConditionKind.PADDED, ConditionKind.DEGRADED) for extra in self.extras) + (
            not self.has_latent
        )
        return max(1, videos * self.window.frames) * self.window.height * self.window.width


@dataclass
class ExtractionWork:
    """One process's work."""

    clips: list[ClipJob] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # key -> caption


def caption_keys(captions: set[str], project: Project, identity: ModelIdentity) -> dict[str, str]:
    spec, precision = project.model.spec, project.params.extract.precision
    padded = ["padded"] * spec.text_is_padded
    encoder = digest(identity.text_encoder, identity.tokenizer, spec.text_length, precision, *padded)
    return {caption: text_key(caption, encoder) for caption in sorted(captions)}


def extras_of(project: Project, identity: ModelIdentity) -> CachedConditions:
    return CachedConditions(
        project.params, project.model.spec, digest(identity.image_encoder, identity.image_processor)
    )


def missing_texts(keys: dict[str, str], project: Project) -> dict[str, str]:
    """From caption -> key to key -> caption, for those that the store lacks."""
    held, _ = project.store.text.lookup(list(keys.values()))
    return {key: caption for (caption, key), there in zip(keys.items(), held, strict=True) if not there}


def divide(work: ExtractionWork, processes: int) -> list[ExtractionWork]:
    """The dearest clip left goes to the least loaded process. Each then takes its clips file by file."""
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
