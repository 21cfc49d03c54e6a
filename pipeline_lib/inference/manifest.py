"""`reelmill.json`: what `reelmill generate` must know of an export."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from pipeline_lib.conditioning.cached import trained_masks
from pipeline_lib.conditioning.control import NONE, trained_controls
from pipeline_lib.config.schema import Guidance, Model, Params, Positive, Rate
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.fileio import check_format, read_json, write_json
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.locate import LocatedModel

FORMAT_VERSION = 1
_FILE = "reelmill.json"
_INCLUDED = "."  # in the place of a name: the export's own copy


class InferenceDefaults(BaseModel):
    """None is the model's own."""

    negative_prompt: str = ""
    guidance: Guidance | None = None
    guidance_2: Guidance | None = None
    shift: Rate | None = None

    @classmethod
    def of(cls, params: Params) -> "InferenceDefaults":
        if not params.export.inference_defaults:
            return cls()
        settings = params.evaluate
        return cls(
            negative_prompt=settings.negative_prompt,
            guidance=None if settings.guidance == "auto" else settings.guidance,
            guidance_2=settings.guidance_2,
            shift=None if settings.shift == "auto" else settings.shift,
        )


class ExportManifest(BaseModel):
    model: Model
    base: str  # the digest of the transformer that it was trained from
    is_lora: bool
    shapes: Annotated[list[tuple[Positive, Positive, Positive]], Field(min_length=1)]
    """The frames, height and width that were trained on: videos first, and then the most used."""
    fps: Rate
    masks: list[str]
    trigger: str
    inference: InferenceDefaults = InferenceDefaults()
    controls: list[str] = [NONE]  # the kinds that were trained

    @classmethod
    def of(
        cls, params: Params, located: LocatedModel, identity: ModelIdentity, data: dict[str, Any] | None
    ) -> "ExportManifest":
        spec = located.spec
        model = params.model.model_copy(update={"revision": located.commit, "expert": located.settings.expert})
        if not located.is_pretrained:
            included: dict[str, str] = {
                role: _INCLUDED for role in ("vae", "text_encoder") if role in located.components
            }
            model = model.model_copy(update={"scratch": model.scratch.model_copy(update=included)})
        planned = [
            (row.frames, *size)
            for row in params.buckets.table
            for size in spec.grid.sizes(row.resolution, params.buckets.aspect_ratios)
        ]
        shapes = [tuple(shape[:3]) for shape in data["shapes"]] if data else planned
        return cls(
            model=model,
            base=identity["transformer"],
            is_lora=params.train.adapter is not None,
            shapes=sorted(shapes, key=lambda shape: shape[0] == 1),
            fps=params.buckets.fps,
            masks=list(trained_masks(params).probabilities),
            trigger=params.data.trigger.strip(),
            inference=InferenceDefaults.of(params),
            controls=list(trained_controls(params)),
        )

    def write(self, folder: Path) -> None:
        write_json(folder / _FILE, {"format_version": FORMAT_VERSION} | self.model_dump(mode="json"))

    @classmethod
    def read(cls, folder: Path) -> "ExportManifest":
        if not (path := folder / _FILE).is_file():
            cause = f"has no {_FILE}" if folder.is_dir() else "is not a folder"
            raise ReelmillError(f"{folder} {cause}. Run `dvc repro export`, or give an export's folder as --model.")
        fields = read_json(path)
        check_format(path, isinstance(fields, dict) and fields.get("format_version"), FORMAT_VERSION)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise ReelmillError(f"{path} is damaged ({first_line(error)}). Export the model again.") from error
