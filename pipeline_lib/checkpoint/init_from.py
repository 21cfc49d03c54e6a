"""What `train.init_from` points at, found and checked without reading a tensor."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline_lib.checkpoint.folders import META, Checkpoint, Checkpoints
from pipeline_lib.config.load import flattened
from pipeline_lib.config.schema import Params, Train
from pipeline_lib.errors import Problem, ReelmillError
from pipeline_lib.fileio import user_path
from pipeline_lib.store.store import Store
from pipeline_lib.utils.hashing import digest

_KINDS = "Give a run's key or folder, one of its checkpoints, a copy of outputs/train/weights, or a LoRA file"
_EXPERTS = ("high_noise", "low_noise")
_OWN_WEIGHTS = re.compile(r"\d{5}-of-\d{5}\.safetensors")


@dataclass(frozen=True)
class InitSource:
    folder: Path
    checkpoint: Checkpoint | None  # None for a folder of weights
    lora_file: Path | None = None  # in that folder, as any trainer exports one
    low_noise: "InitSource | None" = None  # where this is the high-noise one of a pair of LoRA files

    @classmethod
    def find(cls, name: str, root: Path, store: Store) -> "InitSource":
        folder = user_path(name, root)
        if not folder.exists() and (store.runs / name).is_dir():
            folder = store.runs / name
        outputs = root.resolve() / "outputs"
        if folder.resolve().is_relative_to(outputs) and not folder.resolve().is_relative_to(outputs / "exports"):
            raise ReelmillError(
                f"{name} lies in outputs/, which DVC clears before it trains. Copy it elsewhere, or give the run's "
                f"key, which `train` prints and which names its folder in {store.runs}"
            )
        if folder.is_file():
            own = _OWN_WEIGHTS.fullmatch(folder.name)
            return cls(folder.parent, None, None if own else folder)
        if not folder.is_dir():
            raise ReelmillError(
                f"there is no folder or file {folder}, and no such run in {store.runs}. {_KINDS}. Another machine's "
                "run comes with `reelmill store push --runs` there and `reelmill store pull --runs` here"
            )
        if all((folder / each).is_dir() for each in _EXPERTS):
            high, low = (cls.find(str(folder / each), root, store) for each in _EXPERTS)
            if high.lora_file and low.lora_file:
                return replace(high, low_noise=low)
        checkpoints = Checkpoints(folder)
        if steps := checkpoints.steps():
            folder = checkpoints.folder_of(steps[0])
        if steps or (folder / META).exists():
            if not (checkpoint := Checkpoint.read(folder)):
                raise ReelmillError(f"{folder} is damaged. Give another of that run's checkpoints")
            if checkpoint.weights_only:
                return cls(folder / checkpoint.weights_only, None)
            return cls(folder, checkpoint)
        files = list(cls(folder, None)._weight_files())
        if not files:
            raise ReelmillError(f"{folder} holds neither a checkpoint nor trained weights. {_KINDS}")
        if (folder / "raw").is_dir() or any(_OWN_WEIGHTS.fullmatch(path.name) for path in files):
            return cls(folder, None)
        if len(files) > 1:
            raise ReelmillError(f"{folder} holds several .safetensors files. Give one, such as {min(files)}")
        return cls(folder, None, files[0])

    def of_expert(self, name: str) -> "InitSource":
        return self.low_noise if self.low_noise and name == _EXPERTS[1] else self

    def pairing_problems(self, expert: str) -> Iterator[Problem]:
        """Each expert needs a LoRA file of its own. `expert` is model.expert."""
        if expert == "both" and self.lora_file and not self.low_noise:
            fix = "Give a folder with each one's file in high_noise/ and low_noise/, as an export has them"
            yield Problem(("train", "init_from"), f"it is one LoRA file, and model.expert is both. {fix}")
        elif expert != "both" and self.low_noise:
            cause = "it has a LoRA for each expert, and model.expert is not both"
            yield Problem(("train", "init_from"), f"{cause}. Give its folder high_noise or low_noise")

    def first_step(self, train: Train) -> int:
        """The steps that a run which starts from this counts as done."""
        return self.checkpoint.step if self.checkpoint and train.init_step else 0

    @property
    def has_ema(self) -> bool:
        if self.checkpoint and "shapes" in self.checkpoint.meta:
            return any(key.startswith("ema/") for key in self.checkpoint.meta["shapes"])
        return not self.lora_file and (self.folder / "ema").is_dir()

    def digest(self, store: Store) -> str:
        """The hash of its content, wherever that lies."""
        if self.checkpoint:
            return digest(self.checkpoint.meta["files"])
        if self.low_noise:
            return digest(replace(self, low_noise=None).digest(store), self.low_noise.digest(store))
        cache = store.file_cache("weights", self.folder)
        if self.lora_file:
            files = [self.lora_file, *filter(None, [peft_config_of(self.lora_file)])]
            return digest(list(cache.hashes(files, self.folder).values()))
        hashes = cache.hashes(list(self._weight_files()), self.folder)
        return digest({path.relative_to(self.folder).as_posix(): each for path, each in hashes.items()})

    def _weight_files(self) -> Iterator[Path]:
        for pattern in ("raw/", "ema/") if (self.folder / "raw").is_dir() else ("",):
            yield from self.folder.glob(f"{pattern}[!.]*.safetensors")


def peft_config_of(lora_file: Path) -> Path | None:
    """peft keeps the alpha in a file of its own."""
    config = lora_file.with_name("adapter_config.json")
    return config if lora_file.name == "adapter_model.safetensors" and config.is_file() else None


# Another name may mean the same bytes, and the first weights are replaced.
_MAY_DIFFER = ("model.scratch.vae", "model.scratch.text_encoder", "model.scratch.init")


def mismatches(
    params: Params, earlier: Mapping[str, Any] | None, has_ema: bool, is_pretrained: bool
) -> Iterator[Problem]:
    """`earlier` is a checkpoint's settings. A folder of weights has none, and is checked as it loads."""
    train = params.train
    now = flattened(params.model_dump(mode="json"))
    if train.init_ema and not has_ema:
        yield Problem(("train", "init_ema"), "train.init_from has no EMA. Nearest valid: false")
    if earlier is None:
        message = "train.init_from holds weights alone. Give it the run's key or a checkpoint. Nearest valid: false"
        for key in ("init_optimizer", "init_step"):
            if getattr(train, key):
                yield Problem(("train", key), message)
        return
    was_both = earlier.get("model.expert") == "both"
    if was_both != (params.model.expert == "both"):
        cause = f"the run of train.init_from trained {'both experts' if was_both else 'one transformer'}"
        fix = f"Start from its exported LoRA instead. Nearest valid: {earlier.get('model.expert', 'auto')}"
        yield Problem(("model", "expert"), f"{cause}. {fix}")
    # Weights mean something else under another alpha or number of heads, even where their shapes fit.
    shared = ["train.method"]
    if train.adapter:
        shared.append("train.lora.")
    if not is_pretrained:
        shared.append("model.scratch.")
    if train.init_optimizer:
        name = train.optimizer.name
        was = earlier["train.optimizer.name"]
        if not train.optimizer.can_take_state_of(was):
            message = f"{name} cannot take over the state of {was}, which train.init_from used. Nearest valid: false"
            yield Problem(("train", "init_optimizer"), message)
        elif name == "prodigy":
            shared += ["train.optimizer.prodigy.slice_p", "train.optimizer.prodigy.d0"]
    for key, value in earlier.items():
        if (
            key not in _MAY_DIFFER
            and key.startswith(tuple(shared))
            and _unordered(now.get(key, value)) != _unordered(value)
        ):
            message = f"must be as in the run of train.init_from. Nearest valid: {json.dumps(value)}"
            yield Problem(tuple(key.split(".")), message)


def _unordered(value: Any) -> Any:
    return set(value) if isinstance(value, list) else value
