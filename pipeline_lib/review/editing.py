"""What a person does on the review page, as rows of `edits.csv`. Each change is saved at once, and can be undone."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pipeline_lib.dataset.edits import DROPPED, NO_CLIP_THERE, TRIMMED, Clip, FileName, rows_by_file, spellings_of
from pipeline_lib.dataset.edits_file import Edit, EditsFile, comparable_path
from pipeline_lib.dataset.reasons import ReasonCode
from pipeline_lib.errors import ReelmillError
from pipeline_lib.review.catalogue import Catalogue, Shown
from pipeline_lib.tables import CLIPS
from pipeline_lib.utils.hashing import signature

Cells = Mapping[str, str]
_RowChange = tuple[Edit | None, Edit | None]
"""A row and what takes its place. Without the first, a row is added; without the second, one is deleted."""

_MOST_UNDONE = 200
_ROUNDING_S = 0.006  # of a time that is typed with two decimals
_NO_SCENES = (TRIMMED, ReasonCode.TRANSITION.value, ReasonCode.SLIVER.value)


class EditedClips:
    """The clips under `edits.csv` as it is on disk. Only one thread at a time may use it."""

    def __init__(self, catalogue: Catalogue, path: Path, encoding: str | None) -> None:
        self._catalogue = catalogue
        self._path = path
        self._encoding = encoding
        self._edits = EditsFile()
        self._signature: str | None = None
        self._rows: dict[FileName, list[Edit]] = {}
        self._fileless: list[tuple[Edit, str]] = []
        self._clipless: dict[FileName, list[Edit]] = {}
        self._shown: dict[FileName, list[Shown]] = {name: [] for name in catalogue.unedited}
        self._by_id: dict[str, Shown] = {}
        self._by_path: dict[str, list[FileName]] = {}
        for name in catalogue.unedited:
            for spelling in spellings_of(name):
                self._by_path.setdefault(spelling, []).append(name)
        self._past: list[EditsFile] = []
        self._future: list[EditsFile] = []
        self._adopt(self._read(), also=catalogue.unedited)

    @property
    def clips(self) -> list[Shown]:
        return [*(each for clips in self._shown.values() for each in clips), *self._catalogue.rejected]

    @property
    def can_undo(self) -> bool:
        return bool(self._past)

    @property
    def can_redo(self) -> bool:
        return bool(self._future)

    @property
    def unmatched(self) -> list[tuple[Edit, str]]:
        clipless = [(row, NO_CLIP_THERE) for rows in self._clipless.values() for row in rows]
        return self._fileless + clipless

    def find(self, clip_id: str) -> Shown:
        if clip_id not in self._by_id:
            raise ReelmillError("That clip has changed meanwhile, and nothing was saved. Reload the page.")
        return self._by_id[clip_id]

    def of_file(self, name: FileName) -> list[Shown]:
        return self._shown[name]

    def follow_file(self) -> None:
        """Take in what another program has saved. Undoing would then discard that, so the history ends."""
        if self._file_signature() != self._signature:
            self._adopt(self._read())
            self._past.clear()
            self._future.clear()

    def change(self, wishes: Iterable[tuple[Shown, Cells]]) -> None:
        """Give each clip these cells, as one step to undo."""
        rows_of: dict[FileName, list[Edit]] = {}
        changes = []
        for shown, cells in wishes:
            rows = rows_of.get(shown.file, self._rows.get(shown.file, []))
            changes.append(self._simplest_change(shown, cells, rows))
            rows_of[shown.file] = _changed(rows, changes[-1:])
        self._commit(changes)

    def move_ends(self, shown: Shown, start: float, end: float, cells: Cells) -> int:
        """Give a clip other times, with these cells. Returns how many whole clips it took in; it changes no other."""
        joined = self._taken_in(shown, start, end)
        cells = {**cells, "start": f"{start:.3f}", "end": f"{end:.3f}", "join": "yes"}
        own = self._own_row(shown)
        changes: list[_RowChange] = [(own, _parsed({**(own.cells if own else self._naming(shown)), **cells}))]
        rows = _changed(self._rows.get(shown.file, []), changes)
        after, _ = self._catalogue.editor.apply(self._catalogue.unedited[shown.file], rows)
        in_use = {(each["start"], each["end"]): each for each in after if each["kept"]}
        for other in self._shown[shown.file]:
            is_bystander = other is not shown and other.clip["kept"] and not any(other is each for each in joined)
            if is_bystander and in_use.pop((other.clip["start"], other.clip["end"]), None) is None:
                raise ReelmillError(f"Not saved: these times would also change the clip {_times_of(other.clip)}.")
        # Beyond a scene change that curation passed over, the rest would stay in use. Here it was seen, and cut off.
        for piece in in_use.values():
            if not any(row is changes[0][1] for row in piece["edits"]):
                times = {side: f"{piece[side]:.3f}" for side in ("start", "end")}
                changes.append((None, _parsed(self._naming(shown) | times | {"keep": "no"})))
        self._commit(changes)
        return len(joined)

    def _taken_in(self, shown: Shown, start: float, end: float) -> list[Shown]:
        """The other clips that new times would join to this one. Raises if the times look like a slip."""
        clip = shown.clip
        duration = self._catalogue.editor.duration_of(clip)
        if clip["is_image"] or clip["reason"] in (DROPPED, TRIMMED):
            raise ReelmillError("Not saved: only a video that is kept can get other times. Keep it first (k).")
        if end > duration + _ROUNDING_S:
            raise ReelmillError(f"Not saved: the file ends at {duration:.2f} s.")
        if min(end, clip["end"]) - max(start, clip["start"]) <= _ROUNDING_S:
            raise ReelmillError(f"Not saved: the new times must overlap the clip's own, {_times_of(clip)}.")
        joined = []
        for other in self._shown[shown.file]:
            theirs = other.clip
            is_reached = _overlap(theirs, start, end) > max(_ROUNDING_S, _overlap(theirs, clip["start"], clip["end"]))
            if other is shown or not is_reached or theirs["reason"].startswith(_NO_SCENES):
                continue
            if theirs.get("edits"):
                raise ReelmillError(
                    f"Not saved: that reaches into the clip {_times_of(theirs)}, which you have edited."
                )
            if _overlap(theirs, start, end) < theirs["end"] - theirs["start"] - _ROUNDING_S:
                cause = f"that reaches into the clip {_times_of(theirs)}"
                raise ReelmillError(f"Not saved: {cause}. To join the two, take in all of it.")
            joined.append(other)
        return joined

    def reset(self, shown: Shown) -> None:
        """Delete the rows that name only this clip."""
        own = [row for row in shown.clip.get("edits", ()) if self._names_only(row, shown)]
        if not own and shown.clip.get("edits"):
            raise ReelmillError("Its rows in edits.csv name other clips too. Change them in the file.")
        self._commit([(row, None) for row in own])

    def undo(self) -> None:
        self._travel(self._past, self._future)

    def redo(self) -> None:
        self._travel(self._future, self._past)

    def _simplest_change(self, shown: Shown, cells: Cells, rows: list[Edit]) -> _RowChange:
        """A new row always does it. But the clip's own row is changed, or deleted, where that comes to the same."""
        if shown.clip["reason"] == TRIMMED:  # A row for its times would bring it back.
            cells = {"keep": "no", **cells}
        added = _parsed(self._naming(shown) | dict(cells))
        own = self._own_row(shown)
        candidates: list[_RowChange] = [(None, None)]
        if own:
            has_notes = any(own.cells.get(name) for name in self._edits.own_columns)
            candidates += [] if has_notes else [(own, None)]
            candidates += [
                (own, _parsed({**own.cells, **dict.fromkeys(cells, "")})),
                (own, _parsed({**own.cells, **cells})),
            ]
        wanted = self._outcome(shown.file, _changed(rows, [(None, added)]))
        simpler = (each for each in candidates if self._outcome(shown.file, _changed(rows, [each])) == wanted)
        return next(simpler, (None, added))

    def _naming(self, shown: Shown) -> dict[str, str]:
        """The cells that name this clip and no other."""
        source, path = shown.file
        cells = {"path": path}
        if len(self._by_path[comparable_path(path)]) > 1:
            cells["source"] = source
        if not shown.clip["is_image"]:
            cells |= {side: f"{shown.clip[side]:.3f}" for side in ("start", "end")}
        return cells

    def _own_row(self, shown: Shown) -> Edit | None:
        """The last row that names the clip, if it names no other."""
        edits = shown.clip.get("edits", ())
        return edits[-1] if edits and self._names_only(edits[-1], shown) else None

    def _names_only(self, row: Edit, shown: Shown) -> bool:
        others = (each for each in self._shown[shown.file] if each is not shown)
        return not any(row is theirs for each in others for theirs in each.clip.get("edits", ()))

    def _outcome(self, name: FileName, rows: Sequence[Edit]) -> list[list[object]]:
        clips, _ = self._catalogue.editor.apply(self._catalogue.unedited[name], rows)
        return [[clip[column] for column in CLIPS.names] for clip in clips]

    def _commit(self, changes: list[_RowChange]) -> None:
        if any(old or new for old, new in changes):
            before = self._edits
            self._save(replace(before, rows=_changed(before.rows, changes)))
            self._past = [*self._past[1 - _MOST_UNDONE :], before]
            self._future.clear()

    def _travel(self, origin: list[EditsFile], destination: list[EditsFile]) -> None:
        if origin:
            before = self._edits
            self._save(origin[-1])
            origin.pop()
            destination.append(before)

    def _save(self, edits: EditsFile) -> None:
        """What cannot be applied is not written, and what cannot be written is not shown."""
        before = self._edits
        self._adopt(edits)
        try:
            edits.write(self._path)
        except OSError as error:
            self._adopt(before)
            cause = f"{self._path} cannot be written ({error.strerror})"
            raise ReelmillError(f"{cause}. Close it in other programs, or free some space.") from error
        self._signature = self._file_signature()

    def _read(self) -> EditsFile:
        self._signature = None  # A file that is wrong is read again, and is never written over.
        before = self._file_signature()
        edits = EditsFile.read(self._path, self._encoding)
        self._signature = before
        return edits

    def _file_signature(self) -> str:
        return signature(self._path) if self._path.exists() else ""

    def _adopt(self, edits: EditsFile, also: Collection[FileName] = ()) -> None:
        """Show these edits. Only the files whose rows differ are edited again, and those in `also`."""
        before = {id(row): row for row in self._edits.rows}
        after = {id(row): row for row in edits.rows}
        paths = {(before.get(key) or after[key]).path for key in before.keys() ^ after.keys()}
        differing = {name for path in paths for name in self._by_path.get(path, ())}
        paths |= {spelling for name in differing for spelling in spellings_of(name)}
        named = {name for path in paths for name in self._by_path.get(path, ())}
        rows_of, fileless = rows_by_file((row for row in edits.rows if row.path in paths), named)
        clips: list[Clip] = []
        clipless: dict[FileName, list[Edit]] = {}
        for name in {*differing, *also}:
            own = self._catalogue.unedited[name]
            clipless[name] = []
            if name in rows_of:
                try:
                    own, clipless[name] = self._catalogue.editor.apply(own, rows_of[name])
                except ReelmillError:
                    self._signature = None
                    raise
            clips += own
        shown = self._catalogue.show(clips)

        self._edits = edits
        self._rows |= {name: rows_of.get(name, []) for name in differing}
        self._fileless = [each for each in self._fileless if each[0].path not in paths] + fileless
        self._clipless = {name: rows for name, rows in (self._clipless | clipless).items() if rows}
        for name in clipless:
            for old in self._shown[name]:
                self._by_id.pop(old.id, None)
            self._shown[name] = []
        for each in shown:
            self._shown[each.file].append(each)
            self._by_id[each.id] = each


def _overlap(clip: Clip, start: float, end: float) -> float:
    return float(min(clip["end"], end) - max(clip["start"], start))


def _times_of(clip: Clip) -> str:
    return f"from {clip['start']:.2f} to {clip['end']:.2f} s"


def _changed(rows: Sequence[Edit], changes: Sequence[_RowChange]) -> list[Edit]:
    replacements = {id(old): new for old, new in changes if old}
    kept = (replacements.get(id(row), row) for row in rows)
    return [*filter(None, kept), *(new for old, new in changes if new and not old)]


def _parsed(cells: Cells) -> Edit:
    try:
        return Edit.parse(cells, decimal_comma=True)
    except ValueError as error:
        raise ReelmillError(f"Not saved: {error}.") from error
