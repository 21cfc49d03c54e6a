"""Which validation videos are generated: those of the prompts, and those of each mask and control that was trained."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from pipeline_lib.conditioning.cached import trained_masks, usual_mask
from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.conditioning.control import NONE, trained_controls, usual_control
from pipeline_lib.conditioning.masks import IDENTITY
from pipeline_lib.config.schema import DEMO, Evaluate, Params
from pipeline_lib.dataset import demo
from pipeline_lib.fileio import safe_name
from pipeline_lib.models.constraints import needs_a_clip
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.tables import LazyTable, Rows, largest_buckets
from pipeline_lib.window import Window

_AUTOMATIC_PROMPTS = 4


@dataclass(frozen=True)
class ConditioningClip:
    """What a video's conditioning frames and control come from."""

    source: str
    path: str
    window: Window
    encoded: EncodedWindow
    caption: str
    batch_size: int
    held_out: bool


@dataclass(frozen=True)
class VideoRequest:
    prompt: str
    take: int
    name: str
    shape: tuple[int, int, int]  # frames, height, width
    batch_size: int
    clip: ConditioningClip | None = None
    mask: str = IDENTITY
    control: str = NONE  # its kind
    folder: str = "samples"

    @classmethod
    def on(cls, clip: ConditioningClip, prompt: str, take: int, name: str, mask: str, control: str) -> "VideoRequest":
        shape = clip.window.frames, clip.window.height, clip.window.width
        return cls(prompt, take, name, shape, clip.batch_size, clip, mask, control)

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Equal for requests that can go through the model together."""
        references = len(self.clip.encoded.inputs.references) if self.clip else 0
        return self.shape, self.batch_size, self.control == NONE, references

    @property
    def files(self) -> dict[str, str]:
        return {kind: f"{self.folder}/{self.name}.{kind}" for kind in ("mp4", "gif")}

    @property
    def entry(self) -> dict[str, Any]:
        """This video's entry in the index of generated videos."""
        if not self.clip:
            return {"prompt": self.prompt, **self.files}
        conditioning = {"mask": self.mask, "clip": self.clip.path, "held_out": self.clip.held_out}
        if self.control != NONE:
            conditioning["control"] = self.control
        return {"prompt": self.prompt, **conditioning, **self.files}


class _Candidates(NamedTuple):
    trained: LazyTable
    validation: LazyTable
    clips: LazyTable  # those to take conditioning frames and controls from


def automatic_settings(params: Params, spec: ModelSpec, latents: Rows) -> dict[str, Any]:
    """The keys of `evaluate` that are left to the footage, with the values that this footage gives them."""
    settings = params.evaluate
    candidates = _candidates(params, spec, latents)
    found: dict[str, Any] = {}
    if settings.prompts == "auto":
        found["prompts"] = _prompts(params, spec, candidates)
    if not needs_a_clip(params, spec):
        usual = zip(("frames", "height", "width"), _fullest_bucket(candidates.trained), strict=False)
        found |= {key: value for key, value in usual if getattr(settings, key) is None}
    return found


def _prompts(params: Params, spec: ModelSpec, candidates: _Candidates) -> list[str]:
    """What `evaluate.prompts` stands for."""
    if params.evaluate.prompts != "auto":
        return list(dict.fromkeys(params.evaluate.prompts))
    if needs_a_clip(params, spec):
        return [clip.caption for clip in _clips(candidates.clips, _AUTOMATIC_PROMPTS)]
    return _automatic_prompts(candidates.validation, candidates.trained)


def requests_for(params: Params, spec: ModelSpec, latents: Rows) -> list[VideoRequest]:
    """Those of the prompts, and then a few clips with each other mask and each other control that is trained."""
    settings = params.evaluate
    if not settings.samples_per_prompt:
        return []
    candidates = _candidates(params, spec, latents)
    prompts = _prompts(params, spec, candidates)
    plain_mask = usual_mask(params)
    control = usual_control(params)
    if needs_a_clip(params, spec):
        mask = "image_head" if spec.image else plain_mask
        shown = {(mask, control), (IDENTITY, control)}
        requests = [
            VideoRequest.on(clip, prompt, take, f"{number:02}-{safe_name(prompt)}-{take}", mask, control)
            for number, (prompt, clip) in enumerate(zip(prompts, cycle(_clips(candidates.clips, len(prompts)))))
            for take in range(settings.samples_per_prompt)
        ]
    else:
        shown = {(IDENTITY, NONE)}
        requests = _from_text(settings, prompts, candidates.trained)

    tasks = {(mask, control): mask for mask in trained_masks(params).probabilities}
    tasks |= {(plain_mask, kind): kind for kind in trained_controls(params) if kind != NONE}
    return requests + [
        VideoRequest.on(clip, clip.caption, 0, f"{name}-{number:02}-{safe_name(clip.caption)}", *task)
        for task, name in tasks.items()
        if task not in shown
        for number, clip in enumerate(_clips(candidates.clips, settings.clips_per_mask))
    ]


def spread(requests: list[VideoRequest], most: int) -> list[VideoRequest]:
    """At most `most` of the requests, in their order. Different prompts are chosen before second takes."""
    chosen = set(sorted(requests, key=lambda request: request.take)[:most])
    return [request for request in requests if request in chosen]


def _candidates(params: Params, spec: ModelSpec, latents: Rows) -> _Candidates:
    trained = largest_buckets(latents, "train")
    is_regularization = trained.has("source", *params.data.regularization)
    if not is_regularization.all():
        trained = trained.filter(~is_regularization)
    validation = largest_buckets(latents, "holdout")
    # What training never saw shows the most. An image can have a control, but no conditioning frame.
    choices = [_videos(validation), _videos(trained)]
    if spec.control:
        choices += [validation, trained]
    return _Candidates(trained, validation, next((each for each in choices if len(each)), choices[0]))


def _from_text(settings: Evaluate, prompts: list[str], trained: LazyTable) -> list[VideoRequest]:
    usual = _fullest_bucket(trained)
    shape = (settings.frames or usual[0], settings.height or usual[1], settings.width or usual[2])
    batch_size = usual[3] if shape == usual[:3] else 1
    return [
        VideoRequest(prompt, take, f"{number:02}-{safe_name(prompt)}-{take}", shape, batch_size)
        for number, prompt in enumerate(prompts)
        for take in range(settings.samples_per_prompt)
    ]


def _videos(rows: LazyTable) -> LazyTable:
    return rows.filter(rows["frames"] > 1)


def _clips(table: LazyTable, most: int) -> list[ConditioningClip]:
    """Clips of different files, sorted by shape. Ids are hashes, so the first few are a fair choice."""
    rows = table.distinct("sha256").head(most).read().sort_values(["frames", "height", "width"], kind="stable")
    return [
        ConditioningClip(
            row.source,
            row.path,
            Window.of(row),
            EncodedWindow.of(row),
            row.captions[0],
            row.batch_size,
            row.split != "train",
        )
        for row in rows.itertuples()
    ]


def _automatic_prompts(*tables: LazyTable) -> list[str]:
    if all(rows.has("source", DEMO).all() for rows in tables):
        return list(demo.PROMPTS)
    prompts: dict[str, None] = {}
    for batch in (batch for rows in tables for batch in rows.batches(["captions"])):
        prompts |= dict.fromkeys(batch["captions"].explode().drop_duplicates()[:_AUTOMATIC_PROMPTS])
        if len(prompts) >= _AUTOMATIC_PROMPTS:
            break
    return list(prompts)[:_AUTOMATIC_PROMPTS]


def _fullest_bucket(rows: LazyTable) -> tuple[int, ...]:
    """Frames, height, width and batch size; of a video bucket, if there is one."""
    videos = _videos(rows)
    sizes = (videos if len(videos) else rows).counts("frames", "height", "width", "batch_size")
    return tuple(map(int, sizes.idxmax()))
