"""Datasets whose videos are not one file and one row: parts, clips that are cut already, frames, and Parquet cells."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline_lib.config.schema import Columns, Data
from pipeline_lib.dataset.scan import scan_sources
from pipeline_lib.extraction.extract import extract
from pipeline_lib.media.read import read_all, read_window
from pipeline_lib.store import Store
from pipeline_lib.utils import input_limits
from pipeline_lib.window import Window
from tests.support.footage import clock_frames, frame_numbers, write_video
from tests.support.projects import load_project, planned_samples


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "data/raw").mkdir(parents=True)
    return tmp_path / "data/raw"


def scanned(raw, manifest="", **data):
    return scan_sources({"raw": raw / manifest}, Store(raw.parent / "store"), Data(**data), 1, [])


def spans(result):
    rows = result.files.fillna({"start": -1, "end": -1}).itertuples()
    return [(row.path, row.reason or (row.start, row.end)) for row in rows]


def write_frames(folder, count, name="{}.png"):
    folder.mkdir(parents=True)
    for number, frame in enumerate(clock_frames(count)):
        Image.fromarray(frame).save(folder / name.format(number))


def test_a_clip_that_is_as_long_as_its_span_is_used_whole(raw):
    rows = {
        "a": [(0.75, 3.75)],
        "b": [(130, 133.1)],
        "trimmed": [(0.2, 3.05)],
        "short": [(0, 3), (3, 6)],
        "x": [(9, 19)],
    }
    for name in rows:
        write_video(raw / f"{name}.mp4", clock_frames(24))
    lines = [f"{name},{start},{end},a clock\n" for name, times in rows.items() for start, end in times]
    (raw / "meta.csv").write_text("path,start,end,text\n" + "".join(lines))
    past = "its row's times lie past its end; give them in seconds"
    assert spans(scanned(raw)) == [
        ("a.mp4", (-1, -1)),
        ("b.mp4", (-1, -1)),
        ("short.mp4", (0, 3)),
        ("short.mp4", past),
        ("trimmed.mp4", (0.2, 3)),
        ("x.mp4", past),
    ]
    (raw / "meta.csv").write_text("path,from,to,text\nb,130,133,a clock\n")
    assert spans(scanned(raw, "meta.csv", columns=Columns(start="from", end="to"))) == [("b.mp4", (-1, -1))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([{"path": "a.mp4", "cap": [f"shot {n}"], "cut": [16 * n, 16 * n + 16]} for n in (0, 1)])),
        ("a.csv", 'path,cap,cut\na.mp4,shot 0,"[0, 16]"\na.mp4,shot 1,"[16, 32]"\n'),
        ("a.csv", "path,cap,start_frame,end_frame\na.mp4,shot 0,0,16\na.mp4,shot 1,16.0,32\n"),
    ],
)
def test_spans_in_frames_give_each_shot_its_caption(name, text, raw):
    write_video(raw / "a.mp4", clock_frames(32))
    (raw / f"list-{name}").write_text(text)
    result = scanned(raw)
    assert spans(result) == [("a.mp4", (0, 2)), ("a.mp4", (2, 4))]
    assert list(map(list, result.files["captions"])) == [["shot 0"], ["shot 1"]]
    assert result.notes["doubts"] == result.notes["uncovered_times"] == []


def test_spans_in_frames_follow_a_variable_rate_and_are_read_once(raw, monkeypatch):
    write_video(raw / "a.mp4", clock_frames(32), ticks=[*range(16), *range(16, 64, 3)])
    write_video(raw / "cut.mp4", clock_frames(8))
    (raw / "list.csv").write_text("path,text,start_frame,end_frame\na,x,0,16\na,y,16,24\ncut,z,600,660\n")
    right = [("a.mp4", (0, 2)), ("a.mp4", (2, 5)), ("cut.mp4", (-1, -1))]
    result = scanned(raw)
    assert spans(result) == right
    assert [each["path"] for each in result.notes["already_cut"]] == ["cut.mp4"]
    monkeypatch.delattr("pipeline_lib.dataset.spans.on_workers")
    assert spans(scanned(raw)) == right


def test_a_cut_that_is_no_pair_of_frames_is_named_among_the_doubts(raw):
    write_video(raw / "a.mp4", clock_frames(8))
    (raw / "list.csv").write_text("path,text,cut\na.mp4,a clock,hard\n")
    result = scanned(raw)
    assert spans(result) == [("a.mp4", (-1, -1))]
    assert "without their cut" in result.notes["doubts"][0]["reason"]


def test_the_time_that_no_row_covers_is_listed(raw, capsys):
    rows = {"a": [(1.2, 3), (2, 2.5), (4, 5)], "also whole": [(1, 2), ("", "")], "covered": [(0, 3), (3.1, 6)]}
    for name in [*rows, "unlisted"]:
        write_video(raw / f"{name}.mp4", clock_frames(48))
    lines = [f"{name},{start},{end},a clock\n" for name, times in rows.items() for start, end in times]
    (raw / "list.csv").write_text("path,start,end,text\n" + "".join(lines))
    times = "0.00 to 1.20 s, 3.00 to 4.00 s, 5.00 to 6.00 s"
    assert scanned(raw, default_caption="x").notes["uncovered_times"] == [
        {"source": "raw", "path": "a.mp4", "reason": times}
    ]
    assert f"a.mp4: {times}" in capsys.readouterr().out


@pytest.mark.parametrize("named_by", ["walk.txt", "metadata.jsonl", "data.source"])
def test_a_folder_of_frames_is_one_video(named_by, raw):
    write_frames(raw / "walk", 12, "take1_{}.png")
    if named_by == "walk.txt":
        (raw / "walk.txt").write_text("a walk")
    else:
        (raw / "metadata.jsonl").write_text('{"video_path": "walk/", "caption": "a walk"}')
    manifest = "metadata.jsonl" * (named_by == "data.source")
    result = scanned(raw, manifest, default_caption="a still")
    [row] = result.files.itertuples()
    assert (row.path, row.is_image, row.frames, list(row.captions)) == ("walk", False, 12, ["a walk"])
    assert result.notes["captions_without_a_file"] == []
    assert frame_numbers(read_all(raw / "walk")) == list(range(12))

    frame = raw / "walk/take1_3.png"
    was = frame.stat()
    Image.fromarray(clock_frames(20)[-1]).save(frame)
    os.utime(frame, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert scanned(raw, manifest).files["sha256"][0] != row.sha256


def test_pictures_stay_stills_unless_their_folder_is_a_captioned_sequence(raw):
    stills = ["captioned", "in a manifest", "listed", "named", "plain"]
    for name in [*stills, "sizes"]:
        write_frames(raw / name, 2)
    for name in ("captioned", "captioned/0", "in a manifest", "named", "sizes"):
        (raw / f"{name}.txt").write_text("a caption")
    (raw / "listed.txt").write_text("0\n1\n")
    (raw / "named/1.png").rename(raw / "named/cat.png")
    Image.new("RGB", (32, 32)).save(raw / "sizes/1.png")
    (raw / "list.csv").write_text("path,text\nin a manifest/0.png,a clock\n")
    files = scanned(raw, default_caption="x").files.set_index("path")
    assert sorted({path.partition("/")[0] for path in files.index[files["is_image"]]}) == stills
    assert files.index[~files["is_image"]].tolist() == ["sizes"]
    assert "1.png: its size is not the first's" in files["reason"]["sizes"]


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        ("0 1 3", ""),
        ("0 0_mask 1", "differ in more than a number"),
        ("cam1_0 cam1_1 cam2_0", "differ in more than one number"),
        ("0 1 60", "after number 1 are missing"),
    ],
)
def test_a_folder_that_is_not_one_run_of_frames_is_refused(names, reason, raw):
    write_frames(raw / "frames/walk", 3, "x{}.png")
    for number, name in enumerate(names.split()):
        (raw / f"frames/walk/x{number}.png").rename(raw / f"frames/walk/{name}.png")
    write_video(raw / "z.mp4", clock_frames(2))
    (raw / "list.csv").write_text("path,text\nwalk,a walk\nz,a clock\n")
    row = scanned(raw).files.iloc[0]
    assert (row.path, row.status) == ("frames/walk", "rejected" if reason else "ok")
    assert reason in row.reason


@pytest.mark.parametrize(("settings", "taken"), [({"buckets.fps": 8}, 1), ({"buckets.frame_interval": 2}, 2)])
def test_a_window_takes_a_folders_frames_in_turn(settings, taken, raw, tmp_path):
    write_frames(raw / "walk", 12)
    (raw / "walk.txt").write_text("a walk")
    table = {"buckets.table": [{"resolution": 32, "frames": 5}], "buckets.max_windows": 2, "curate.holdout": 0}
    samples = planned_samples(load_project(tmp_path, table | settings))
    windows = [frame_numbers(read_window(raw / "walk", Window.of(row))) for row in samples.itertuples()]
    assert np.concatenate(windows).tolist() == list(range(0, 10, taken))


def embedded(tmp_path, lengths):
    return [write_video(tmp_path / "made.mp4", clock_frames(length)).read_bytes() for length in lengths]


@pytest.mark.parametrize("kind", ["struct", "bytes", "bytes beside a path"])
def test_videos_in_a_parquet_file_are_read_in_place(kind, raw, tmp_path):
    lengths = list(range(5, 10))
    cells = [{"bytes": each, "path": "clip.mp4"} if kind == "struct" else each for each in embedded(tmp_path, lengths)]
    columns = {"path": ["gone.mp4"] * 5} if "path" in kind else {}
    table = pa.table(columns | {"video": cells, "text": [f"{each} frames" for each in lengths]})
    pq.write_table(table, raw / "train.parquet", row_group_size=2)
    files = scanned(raw).files
    assert [(row.frames, row.captions[0]) for row in files.itertuples()] == [(n, f"{n} frames") for n in lengths]
    assert frame_numbers(read_all(raw / files["path"][3])) == list(range(8))
    assert [each.name for each in raw.iterdir()] == ["train.parquet"]


def test_a_parquet_file_may_mix_bytes_paths_and_damage(raw, tmp_path, monkeypatch):
    write_video(raw / "beside.mp4", clock_frames(7))
    cells = [
        {"bytes": None, "path": "beside.mp4"},
        {"bytes": embedded(tmp_path, [5])[0], "path": "beside.mp4"},
        {"bytes": b"junk"},
        {"bytes": None, "path": "gone.mp4"},
    ]
    pq.write_table(pa.table({"video": cells, "text": list("abcd")}), raw / "a.parquet")
    files = scanned(raw).files
    assert files[["path", "frames"]].assign(reason=files["reason"].str[:22]).to_numpy().tolist() == [
        ["a.parquet/video/000001-beside.mp4", 5, ""],
        ["a.parquet/video/000002", 0, "not a video or image i"],
        ["a.parquet/video/000003-gone.mp4", 0, "its row holds no bytes"],
        ["beside.mp4", 7, ""],
    ]
    monkeypatch.setattr(input_limits, "ROW_GROUP_BYTES", 100)
    with pytest.raises(OSError, match="row_group_size"):
        read_all(raw / "a.parquet/video/000001")


def test_a_row_takes_the_cell_that_is_filled_but_no_thumbnail_and_no_second_copy(raw, tmp_path):
    write_frames(tmp_path / "stills", 1)
    still, [video] = (tmp_path / "stills/0.png").read_bytes(), embedded(tmp_path, [5])
    (raw / "both.mp4").write_bytes(video)
    rows = [("a.mp4", video, still), ("b.png", None, still), ("both.mp4", video, None), ("gone.mp4", None, still)]
    names, videos, stills = zip(*rows, strict=True)
    columns = {"file_name": names, "Video": pa.array(videos, pa.binary_view()), "image": stills, "text": list("abcd")}
    pq.write_table(pa.table(columns), raw / "a.parquet")
    assert scanned(raw, default_caption="x").files[["path", "frames"]].to_numpy().tolist() == [
        ["a.parquet/Video/000000-a.mp4", 5],
        ["a.parquet/Video/000003-gone.mp4", 0],
        ["a.parquet/image/000001-b.png", 1],
        ["both.mp4", 5],
    ]


def test_an_embedded_video_shares_its_latent_with_the_same_file_on_disk(raw, tmp_path, capsys):
    [content] = embedded(tmp_path, [5])
    pq.write_table(pa.table({"video": [content], "text": ["a clock"]}), raw / "a.parquet")
    write_frames(raw / "walk", 5)
    (raw / "walk.txt").write_text("a walk")
    project = load_project(tmp_path, {"curate.holdout": 0})
    extract(project, planned_samples(project))
    assert "Latents: encoded 2, reused 0." in capsys.readouterr().out
    (raw / "a.parquet").unlink()
    (raw / "a.mp4").write_bytes(content)
    (raw / "a.txt").write_text("a clock")
    extract(project, planned_samples(project))
    assert "Latents: encoded 0, reused 2." in capsys.readouterr().out
