"""What the stages up to `extract` would write, made in a temporary folder. Nothing is encoded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline_lib.captioning.stored import PendingCaptions, with_expected_captions
from pipeline_lib.config.load import flattened
from pipeline_lib.dataset.changes import TABLE
from pipeline_lib.fileio import read_json, write_json
from pipeline_lib.footage import curate_project, measurer_of, plan_project, scan_project
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.stamps import DERIVED_KEYS, STAGE_KEYS, stamp_of
from pipeline_lib.status.stages import Expected
from pipeline_lib.tables import CLIPS, FILES, LATENTS, SAMPLES, LazyTable, open_table, spilled, write_table
from pipeline_lib.utils.dvc_files import LockedStage, local_copy
from pipeline_lib.utils.hashing import file_md5

_CLIPS = "data/clips.parquet"
_CAPTIONED = "data/captioned.parquet"
_SAMPLES = "data/samples.parquet"
_LATENTS = "data/latents.parquet"
_MAX_PIXELS = 10**9  # that are decoded for curation, which takes a few seconds
_MAX_KEYS = 4


class DryRun:
    """A method for each stage. Each records in `expected` the MD5 that the stage's outputs would have."""

    def __init__(self, project: Project, lock: Mapping[str, LockedStage], scratch: Path) -> None:
        self._project = project
        self._lock = lock
        self._scratch = scratch
        self.expected: dict[str, Expected] = {}
        self.uncurated = 0  # files that are counted as one whole clip each, since curating them would take long
        self.captions = PendingCaptions()

    @property
    def is_exact(self) -> bool:
        """Whether the tables so far are those that the stages would write."""
        return not (self.uncurated or self.captions.clips)

    def prepare(self) -> None:
        for stage in STAGE_KEYS:
            name = f"data/stamps/{stage}.json"
            stamp = stamp_of(self._project, self._project.root / "stages", stage)
            write_json(self._scratch / name, stamp)
            change = "its params or code have changed"
            md5 = self._lock[stage].deps.get(name) if stage in self._lock else None
            if md5 and (before := local_copy(self._project.root, name, md5)):
                change = _stamp_change(read_json(before), stamp)
            self._expect(name, change)

    def scan(self) -> LazyTable:
        scan = scan_project(self._project)
        self._expect_table(TABLE, scan.table, FILES, "the footage has changed")
        self._expect_json("outputs/scan.json", scan.summary(), "the footage has changed")
        return scan.table

    def curate(self, files: LazyTable) -> LazyTable:
        if (clips := self._locked_table("curate", _CLIPS, CLIPS)) is not None:
            return clips
        project = self._project
        measurer = measurer_of(project, retry=False)
        is_unmeasured = np.zeros(len(files), bool)
        if project.params.curate.enabled:
            is_unmeasured = files.has("status", "ok") & measurer.lacks(files)
        unmeasured = files.filter(is_unmeasured)
        distinct = unmeasured.distinct("sha256").read(["frames", "height", "width"])
        if distinct.prod(axis=1).sum() <= _MAX_PIXELS:
            clips = curate_project(project, files, measurer)
            self._expect_table(_CLIPS, clips, CLIPS, "the clips have changed")
            return clips
        self.uncurated = len(distinct)
        measured = files.filter(~is_unmeasured)
        parts = [curate_project(project, unmeasured, None)]
        if measured.has("status", "ok").any():
            parts.append(curate_project(project, measured, measurer))
        return spilled((batch for part in parts for batch in part.arrow_batches(CLIPS.names)), CLIPS)

    def caption(self, clips: LazyTable) -> LazyTable:
        if (captioned := self._locked_table("caption", _CAPTIONED, CLIPS)) is not None:
            return captioned
        captioned, self.captions = with_expected_captions(self._project, clips)
        if self.is_exact:
            self._expect_table(_CAPTIONED, captioned, CLIPS, "the clips or their captions have changed")
        return captioned

    def plan(self, clips: LazyTable) -> LazyTable:
        if (samples := self._locked_table("plan", _SAMPLES, SAMPLES)) is not None:
            self._keep("plan", "outputs/plan.json")
            return samples
        plan = plan_project(self._project, clips)
        if self.is_exact:
            self._expect_table(_SAMPLES, plan.table, SAMPLES, "the samples have changed")
            self._expect_json("outputs/plan.json", plan.summary(), "the samples have changed")
        return plan.table

    def extract(self, latents: LazyTable, identity: ModelIdentity) -> None:
        identity.write(self._scratch / "data/model.json")
        self._expect("data/model.json", "the model's files have changed")
        if self.is_exact:
            self._expect_table(_LATENTS, latents, LATENTS, "the latents table has changed")

    def _locked_table(self, stage: str, name: str, schema: pa.Schema) -> LazyTable | None:
        """A stage's table as dvc.lock records it, if DVC would skip the stage."""
        locked = self._lock.get(stage, LockedStage({}, {}))
        is_skipped = all(path in self.expected and self.expected[path].md5 == md5 for path, md5 in locked.deps.items())
        if is_skipped and name in locked.outs and (path := local_copy(self._project.root, name, locked.outs[name])):
            self._keep(stage, name)
            return open_table(path, schema)
        return None

    def _keep(self, stage: str, name: str) -> None:
        self.expected[name] = Expected(self._lock[stage].outs.get(name, ""), f"{name} has changed")

    def _expect_table(self, name: str, rows: LazyTable, schema: pa.Schema, change: str) -> None:
        write_table(self._scratch / name, rows, schema)
        self._expect(name, change)

    def _expect_json(self, name: str, content: Any, change: str) -> None:
        write_json(self._scratch / name, content)
        self._expect(name, change)

    def _expect(self, name: str, change: str) -> None:
        self.expected[name] = Expected(file_md5(self._scratch / name), change)


def _stamp_change(before: dict[str, Any], now: dict[str, Any]) -> str:
    old = flattened(before["params"])
    new = flattened(now["params"])
    keys = [key for key in new if old.get(key, new[key]) != new[key]]
    names = list(dict.fromkeys(DERIVED_KEYS.get(key.partition(".")[0], key) for key in keys))
    if len(names) > _MAX_KEYS:
        names[_MAX_KEYS:] = [f"{len(names) - _MAX_KEYS} more"]
    if before["code"] != now["code"]:
        names.append("its code")
    return f"{', '.join(names) or 'its params'} changed"
