"""edits.csv: the file as spreadsheets save it, what a row names, and what an edit costs."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.cli.main import main
from pipeline_lib.console import silenced
from pipeline_lib.dataset.edits import DROPPED, TRIMMED
from pipeline_lib.dataset.edits_file import Edit, EditsFile
from pipeline_lib.dataset.split import validation_split
from pipeline_lib.errors import ReelmillError
from pipeline_lib.footage import curate_footage, curate_project, measurer_of, scan_project
from pipeline_lib.media import probe, read_frames
from pipeline_lib.project import Project
from pipeline_lib.review.catalogue import Catalogue
from pipeline_lib.review.editing import EditedClips
from tests.support.footage import add_clip, add_scenes, pan, write_video
from tests.support.projects import SMALL, Workspace, load_project

SETTINGS = {"curate.enabled": True, "curate.holdout": 0, "runtime.workers": 1}
UNCUT = {"curate.split_scenes": False}


@pytest.fixture(scope="module")
def clips_after(tmp_path_factory):
    """film.mp4 is cut at 1 and 3 seconds, and ends at 4."""
    root = tmp_path_factory.mktemp("edits")
    add_scenes(root / "data/raw", "film.mp4", 0, caption="a film")
    add_scenes(root / "data/raw", "café/shot.mp4", 1, (36,), caption="a shot")
    write_video(root / "data/raw/frozen.mp4", pan(20, speed=0), 12).with_suffix(".txt").write_text("frozen")
    add_clip(root / "data/raw", "still.png", 3, size=(64, 64))
    files = scan_project(load_project(root, SETTINGS)).files

    def curated(text, settings=None):
        (root / "edits.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        project = load_project(root, SETTINGS | (settings or {}))
        return curate_project(project, files, measurer_of(project, retry=False))

    return curated


def spans(clips, path="film.mp4"):
    """The start, end, and caption or reason, of each clip of a file."""
    own = clips[clips["path"] == path].itertuples()
    return [(round(each.start, 2), round(each.end, 2), each.reason or each.captions[0]) for each in own]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (",,no,,", [(0, 1, DROPPED), (1, 3, DROPPED), (3, 4, DROPPED)]),
        (",,,new,", [(0, 1, "new"), (1, 3, "new"), (3, 4, "new")]),
        ("1,3,no,,", [(0, 1, "a film"), (1, 3, DROPPED), (3, 4, "a film")]),
        ("1,,,new,", [(0, 1, "a film"), (1, 3, "new"), (3, 4, "a film")]),
        (",1,,new,", [(0, 1, "new"), (1, 3, "a film"), (3, 4, "a film")]),
        ("0:01,99,,new,", [(0, 1, "a film"), (1, 3, "new"), (3, 4, "new")]),
        (
            "1.5,2.5,,,",
            [(0, 1, "a film"), (1, 1.5, TRIMMED), (1.5, 2.5, "a film"), (2.5, 3, TRIMMED), (3, 4, "a film")],
        ),
        ("1.5,2,no,,", [(0, 1, "a film"), (1, 1.5, "a film"), (1.5, 2, DROPPED), (2, 3, "a film"), (3, 4, "a film")]),
        ("1.08,3,no,,", [(0, 1, "a film"), (1, 1.08, TRIMMED), (1.08, 3, DROPPED), (3, 4, "a film")]),
        ("0.75,3,,new,", [(0, 1, "a film"), (0.75, 3, "new"), (3, 4, "a film")]),
        ("1,4,,new,yes", [(0, 1, "a film"), (1, 4, "new")]),
    ],
)
def test_a_row_changes_the_clips_that_it_names_and_no_others(clips_after, row, expected):
    before = clips_after("")
    after = clips_after(f"path,start,end,keep,caption,join\nfilm.mp4,{row}\n")
    assert spans(after) == expected
    others = [clips[clips["path"] != "film.mp4"].to_json(orient="values") for clips in (before[after.columns], after)]
    assert others[0] == others[1]
    own = after[after["path"] == "film.mp4"]
    assert np.allclose(own["first_frame"], 12 * own["start"]) and np.allclose(
        own["frames"], 12 * (own["end"] - own["start"])
    )


def test_rows_mean_the_same_under_other_cuts_and_without_curation(clips_after):
    text = "path,start,end,keep,caption\nfilm.mp4,1,3,,new\nfilm.mp4,3,4,no,\n"
    expected = [(0, 1, "a film"), (1, 3, "new"), (3, 4, DROPPED)]
    assert spans(clips_after("", {"curate.cut_threshold": 1e9})) == [(0, 4, "a film")]
    for settings in ({}, {"curate.cut_threshold": 1e9}, UNCUT):
        assert spans(clips_after(text, settings)) == expected
    assert spans(clips_after(text, {"curate.enabled": False})) == [(0, 1, TRIMMED), *expected[1:]]


def test_a_trim_takes_no_other_scene_once_the_threshold_is_raised(clips_after):
    text = "path,start,end,join\nfilm.mp4,1.5,2.5,yes\n"
    assert spans(clips_after(text, {"curate.cut_threshold": 1e9})) == spans(clips_after(text))
    assert [each[2] for each in spans(clips_after(text, UNCUT))] == [TRIMMED, "a film", TRIMMED]


def test_a_trim_leaves_a_clip_that_overlaps_its_own(tmp_path):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (48,))
    (tmp_path / "data/raw/rows.csv").write_text("path,start,end,text\na.mp4,0,3,first\na.mp4,1,4,second\n")
    (tmp_path / "edits.csv").write_text("path,start,end,join\na.mp4,0.5,3,yes\n")
    clips = curate_footage(load_project(tmp_path, SETTINGS))
    assert spans(clips, "a.mp4") == [(0, 0.5, TRIMMED), (0.5, 3, "first"), (1, 4, "second")]


def test_saving_keeps_a_spreadsheets_title_and_decimal_comma(tmp_path):
    (path := tmp_path / "edits.csv").write_text("My edits;;\npath;start;end\na.mp4;7,5;9\n")
    edits = EditsFile.read(path)
    replace(edits, rows=[*edits.rows, Edit.parse({"path": "b.mp4", "start": "9.680"})]).write(path)
    assert path.read_text("utf-8-sig") == "My edits;;\npath;start;end\na.mp4;7,5;9\nb.mp4;9,680;\n"


@given(st.lists(st.tuples(st.integers(0, 47), st.integers(1, 48), st.sampled_from(["", "yes", "no"])), max_size=4))
def test_every_frame_stays_listed_and_the_last_drop_holds(clips_after, rows):
    rows = [(first, min(48, first + length), keep) for first, length, keep in rows]
    lines = "".join(f"film.mp4,{first / 12:.3f},{stop / 12:.3f},{keep}\n" for first, stop, keep in rows)
    with silenced():
        clips = clips_after(f"path,start,end,keep\n{lines}")
    own = clips[clips["path"] == "film.mp4"]
    frames = [set(range(each.first_frame, each.first_frame + each.frames)) for each in own.itertuples()]
    assert set().union(*frames) == set(range(48))
    if rows and rows[-1][2] == "no":
        in_use = set().union(*(each for each, kept in zip(frames, own["kept"], strict=True) if kept))
        assert not in_use & set(range(*rows[-1][:2]))


def test_keep_split_and_crop_overrule_curation(clips_after):
    assert "static" in spans(clips_after(""), "frozen.mp4")[0][2]
    text = "path,keep,split,crop_left,crop_top\nfrozen.mp4,yes,,,\nstill.png,,validation,10,4\n"
    clips = clips_after(text).set_index("path")
    assert clips.loc["frozen.mp4", "kept"]
    assert clips.loc["still.png", ["split", "crop_left", "width", "height"]].tolist() == ["holdout", 10, 54, 60]


def test_rows_that_match_nothing_are_listed_by_line(clips_after, capsys):
    clips = clips_after("path,start,end,keep,captoin\ngone.mp4,,,no,\nfilm.mp4,7,9,no,\nstill.png,,,no,\n")
    said = capsys.readouterr().out
    assert "1 row applied" in said and "line 2, gone.mp4: no usable file" in said and "change nothing: captoin" in said
    assert "line 3, film.mp4: the file has no clip at these times" in said
    assert clips[clips["path"] == "film.mp4"]["kept"].all()


@pytest.mark.parametrize(
    "content",
    [
        'path,start,end,caption\ncafé/shot.mp4,0.5,2,"né, là"\n'.encode("utf-8-sig"),
        "Path;Start;End;Caption;;\r\n;;;;;\r\ncafé\\shot.mp4;0,5;2;né, là;;\r\n".encode("cp1252"),
        "My edits\t\t\t\npath\tstart\tend\tcaption\ndata/raw/cafe\u0301/shot.mp4\t0.5\t0:00:02\tné, là".encode(
            "utf-16"
        ),
    ],
)
def test_it_reads_what_spreadsheets_save(clips_after, content):
    assert spans(clips_after(content), "café/shot.mp4")[1] == (0.5, 2, "né, là")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,keep\na,no", "has no column named path"),
        ("path,keep\n\nfilm.mp4,maybe", "line 3: keep is 'maybe'. Write yes or no"),
        ("path,start,end\nfilm.mp4,3,2", "line 2: its end, 2, is not after its start"),
        ("path,start\nfilm.mp4,soon", "line 2: 'soon' is not a time"),
        ("path,caption\nfilm.mp4,a cat, asleep", "line 2: it has more cells than the header"),
        ('path,caption\nfilm.mp4,"open', "line 2: .*Check the quotes"),
        ("path,crop_left\nfilm.mp4,-3", "line 2: crop_left is '-3'"),
        ("path,crop_left\nfilm.mp4,128", "line 2: the crop leaves nothing of film.mp4, which is 128×72"),
        ("path,keep\n,no", "line 2: path is empty"),
    ],
)
def test_a_wrong_row_is_named(clips_after, text, message):
    with pytest.raises(ReelmillError, match=f"edits.csv.*{message}"):
        clips_after(text)


@given(st.text(st.sampled_from("=+-@'\",; \n\tàa1"), max_size=8).map(str.strip))
def test_any_text_comes_back_and_no_cell_is_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    EditsFile([Edit.parse({"path": "-a.mp4", "caption": text})]).write(path)
    [row] = EditsFile.read(path).rows
    assert (row.path, row.caption) == ("-a.mp4", text or None)
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@")) for cells in csv.reader(file) for cell in cells)


@given(st.lists(st.integers(0, 2**64 - 1), min_size=3, max_size=40, unique=True), st.integers(1, 4))
def test_the_cap_holds_and_a_new_file_takes_none_out_of_training(ids, most):
    ids = np.array(ids, np.uint64)
    (before, borrowed), (after, borrowed_after) = (validation_split(each, 0.4, 0, most) for each in (ids[:-1], ids))
    uncapped, _ = validation_split(ids, 0.4, 0)
    assert after.sum() == min(most, uncapped.sum())
    if not borrowed.any() and not borrowed_after.any():
        assert not (after[:-1] & ~before).any()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    table = {"buckets.table": [{"resolution": 48, "frames": 5}], "buckets.max_windows": 1}
    workspace = Workspace(tmp_path / "project", SMALL | SETTINGS | table)
    add_scenes(workspace.raw, "film.mp4", 0, caption="a film")
    add_scenes(workspace.raw, "bare.mp4", 1, (12,))
    monkeypatch.chdir(workspace.root)
    return workspace


def test_one_edit_encodes_one_clip_or_one_text(workspace):
    assert workspace.newly_encoded() == (3, 2)
    text = "path,start,end,keep,caption,split,crop_left\n"
    for row, cost in {
        "film.mp4,1,3,,a scene,,": (0, 1),
        "film.mp4,0,1,,,,20": (1, 0),
        "film.mp4,3.25,4,,,,": (1, 0),
        "film.mp4,0,1,,,validation,": (0, 0),
        "film.mp4,0,1,no,,,": (0, 0),
        "bare.mp4,,,,a film,,": (1, 0),
    }.items():
        text += f"{row}\n"
        (workspace.root / "edits.csv").write_text(text)
        assert workspace.newly_encoded() == cost, row
    samples = workspace.table("samples").sort_values(["path", "start"])
    assert samples["captions"].explode().tolist() == ["a film", "a scene", "a film"]


def test_regularization_data_gets_no_trigger_and_is_never_held_out(workspace):
    for seed in range(2, 6):
        add_scenes(workspace.root / "data/dogs", f"{seed}.mp4", seed, (12,), caption="a dog")
    workspace.set(
        {"data.source": ["data/raw", "data/dogs"], "data.regularization": "data/dogs", "data.trigger": "ohwx"}
    )
    workspace.set({"curate.holdout": 0.9})
    workspace.newly_encoded()
    latents = workspace.table("latents").explode("captions")
    assert set(zip(latents["source"], latents["captions"], strict=True)) == {
        ("data/raw", "ohwx, a film"),
        ("data/dogs", "a dog"),
    }
    assert set(latents["split"][latents["source"] == "data/dogs"]) == {"train"}
    workspace.set({"data.regularization": "data/cats"})
    with pytest.raises(SystemExit, match=r"data\.regularization: data/cats is not in data\.source"):
        workspace.run_stages("prepare")


def test_new_times_from_the_page_change_no_other_clip(workspace):
    def opened(settings):
        workspace.set(settings)
        project = Project.load(workspace.root / "params.yaml", workspace.root)
        return EditedClips(Catalogue(project, EditsFile()), project.edits_path, None)

    def film():
        return edited.of_file(("data/raw", "film.mp4"))

    def in_use():
        return [(each.clip["start"], each.clip["end"]) for each in film() if not each.reason]

    edited = opened({})
    edited.change([(film()[0], {"keep": "no"})])
    for place, times, message in [
        (0, (0.25, 1), "Keep it first"),
        (1, (3.25, 3.75), "must overlap"),
        (1, (1, 40), "ends at 4.00"),
        (1, (1, 3.25), "To join the two"),
        (1, (0, 3), "which you have edited"),
    ]:
        with pytest.raises(ReelmillError, match=message):
            edited.move_ends(film()[place], *times, {})
    assert edited.move_ends(film()[1], 1.5, 2.5, {}) == 0 and in_use() == [(1.5, 2.5), (3, 4)]
    assert edited.move_ends(film()[2], 1, 4, {}) == 1 and in_use() == [(1, 4)]

    (workspace.root / "edits.csv").unlink()
    edited = opened({"curate.cut_threshold": 1e9})
    edited.move_ends(film()[0], 1.5, 2.5, {})
    assert in_use() == [(1.5, 2.5)]


def test_stages_without_caption_are_not_said_to_use_the_new_features(workspace, capsys):
    (workspace.root / "stages/caption.py").unlink()
    (workspace.root / "edits.csv").write_text("a file of the user's own")
    main(["forecast", "--gpu-gib", "24"])
    assert "edits.csv has no effect" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"would ignore edits\.csv"):
        main(["review"])
    workspace.set({"caption.model": "org/model"})
    with pytest.raises(SystemExit, match="has no stage `caption`"):
        main(["status"])


def test_the_clips_are_written_out_as_they_are_cut_cropped_and_captioned(workspace, tmp_path):
    workspace.set({"data.trigger": "ohwx"})
    rows = "film.mp4,0,1,no,,,\nfilm.mp4,1.5,3,,a scene,,28\nfilm.mp4,3,4,,,validation,\n"
    (workspace.root / "edits.csv").write_text(f"path,start,end,keep,caption,split,crop_left\n{rows}")
    main(["clips", str(tmp_path / "out")])
    captions = {str(path.relative_to(tmp_path / "out")): path.read_text() for path in tmp_path.glob("out/*/*.txt")}
    assert captions == {"train/film-00001500.txt": "ohwx, a scene\n", "validation/film-00003000.txt": "ohwx, a film\n"}
    written = tmp_path / "out/train/film-00001500.mp4"
    assert (probe(written).frames, probe(written).duration) == (18, pytest.approx(1.5))
    times = np.arange(18) / 12
    source = read_frames(workspace.raw / "film.mp4", 1.5 + times)[:, :, 28:]
    assert np.abs(read_frames(written, times).astype(int) - source).mean() < 4
    for folder, message in {
        tmp_path / "out": "not an empty folder",
        workspace.raw / "out": "within data.source",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main(["clips", str(folder)])
