"""Layouts and manifests, as people save them."""

import csv
import datetime
import io
import json
import shutil
import socket
import tarfile
import tracemalloc

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.config.schema import Columns, Data
from pipeline_lib.dataset.captions import list_entries
from pipeline_lib.dataset.manifests.columns import Row
from pipeline_lib.dataset.manifests.formats import read_manifest
from pipeline_lib.dataset.scan import scan_sources
from pipeline_lib.errors import ReelmillError
from pipeline_lib.media import read_frames
from pipeline_lib.store import Store
from pipeline_lib.utils import input_limits
from tests.support.footage import clock_frames, frame_numbers, write_video

CAPTIONS = {"videos/a.mp4": ['A "café", at night; slowly'], "videos/b.mp4": ["NA"], "videos/c.mp4": ["007"]}
ROWS = [(name, caption) for name, [caption] in CAPTIONS.items()]


def as_csv(rows, header=("path", "text"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([*[header] * bool(header), *rows])
    return text.getvalue()


def records(media, caption):
    return [{media: name, caption: text, "fps": 8} for name, text in ROWS]


def respelt(spell):
    return as_csv([(spell(name), text) for name, text in ROWS])


@pytest.fixture
def folder(tmp_path):
    """Listing opens no media, so empty files will do."""
    (tmp_path / "cards/videos").mkdir(parents=True)
    for name in CAPTIONS:
        (tmp_path / "cards" / name).touch()
    return tmp_path / "cards"


def listed(source, **columns):
    table, notes = list_entries(source, Columns(**columns), [])
    return {row["path"]: row["problem"] or row["captions"] for row in table.to_pylist()}, notes


FORMS = {
    "plain.csv": as_csv(ROWS),
    "tabs.tsv": as_csv(ROWS, ("Video Path", "PROMPT"), delimiter="\t"),
    "excel.csv": "sep=;\r\nVideo;\r\n;\r\n"
    + as_csv([ROWS[0], ("", ""), *ROWS[1:]], ("File_Name", "Caption"), delimiter=";"),
    "no header.csv": as_csv(ROWS, None),
    "two joined.CSV": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
    "more columns.csv": as_csv([(1, "x", text, name) for name, text in ROWS], ("", "name", "text", "video")),
    "backslashes.csv": respelt(lambda name: ".\\" + name.replace("/", "\\")),
    "other machine.csv": respelt(lambda name: "D:\\nas\\" + name),
    "from the parent.csv": respelt(lambda name: f"cards/{name}"),
    "other case.csv": respelt(str.upper),
    "bare ids.csv": respelt(lambda name: name[7:-4]),
    "webvid.csv": as_csv([(name[7:-4], "videos", text) for name, text in ROWS], ("videoid", "page_dir", "name")),
    "metadata.jsonl": "\n\n".join(map(json.dumps, records("file_name", "caption"))),
    "really lines.json": "\n".join(map(json.dumps, records("video", "prompt"))),
    "list.json": json.dumps(records("path", "cap")),
    "wrapped.json": json.dumps({"version": 1, "data": records("media_path", "text")}),
    "captions.json": json.dumps(CAPTIONS),
    "by name.json": json.dumps({name: {"Caption": text} for name, text in ROWS}),
    "pandas.json": pd.DataFrame(records("path", "text")).to_json(),
    "columns.json": json.dumps(pd.DataFrame(records("path", "text")).to_dict("list")),
    "splits.json": json.dumps({"train": records("path", "text")[:2], "val": records("path", "text")[2:]}),
    "described.csv": as_csv([("clip", *row) for row in ROWS], ("name", "path", "description")),
    "lists.csv": as_csv([(name, str(texts)) for name, texts in CAPTIONS.items()]),
    "two kinds.csv": as_csv(
        [("", *ROWS[0]), *((name, "", text) for name, text in ROWS[1:])], ("video", "image", "text")
    ),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_form_reads_like_a_clean_one_whether_found_or_named(folder, name, encoding):
    (folder / name).write_bytes(FORMS[name].encode(encoding))
    assert listed(folder)[0] == listed(folder / name)[0] == CAPTIONS


def test_parquet_and_two_lists_are_read(folder):
    pd.DataFrame({"video": [{"path": name} for name in CAPTIONS], "cap": list(CAPTIONS.values())}).to_parquet(
        folder / "a.parquet"
    )
    assert listed(folder / "a.parquet")[0] == CAPTIONS
    (folder / "a.parquet").unlink()
    (folder / "videos.txt").write_text("\r\n".join(CAPTIONS) + "\r\n\r\n")
    (folder / "prompts.txt").write_text("\n".join(text for _, text in ROWS), encoding="utf-16")
    captions, notes = listed(folder)
    assert (captions, notes.captions_without_a_file) == (CAPTIONS, [])
    (folder / "prompts.txt").write_text("one\ntwo")
    with pytest.raises(ReelmillError, match=r"3 files, and prompts\.txt 2 captions"):
        listed(folder)


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_caption_survives_a_csv(tmp_path_factory, texts, delimiter, end):
    rows = [(f"{number}.mp4", text) for number, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_bytes(as_csv(rows, delimiter=delimiter, lineterminator=end).encode())
    assert list(read_manifest(path, Columns())) == [
        Row(name, [text.strip()] * bool(text.strip())) for name, text in rows
    ]


@given(st.text('ptah,ex;"\n{}[]:1.m4\\ ', max_size=30), st.sampled_from(["a.csv", "a.json", "a.jsonl", "a.parquet"]))
def test_any_text_gives_rows_or_a_plain_error(tmp_path_factory, text, name):
    folder = tmp_path_factory.mktemp("any")
    for start in ("", "path,text,end\n", '{"path": "a.mp4", "text": "x"}\n', '{"a.mp4": '):
        (folder / name).write_text(start + text)
        try:
            assert all(isinstance(path, str) for path in listed(folder / name)[0])
        except ReelmillError as error:
            assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "path,text\na.mp4,fine\nb.mp4,one, two\n", "line 3: it has more cells"),
        ("a.csv", 'path,text\na.mp4,"never closed\nb.mp4,two\n', "line 2: .* quotes"),
        ("a.csv", 'path,text,end\na.mp4,x,"1,500"\n', "line 2: '1,500' may have a decimal comma"),
        ("a.csv", "path,text,start\na.mp4,x,soon\n", "line 2: 'soon' is not a time"),
        ("a.csv", "clip,words\n1,2\n", "but clip, words. Name one in data.columns.media"),
        ("a.csv", "p\0a\0t\0h\0", "not plain text"),
        ("a.jsonl", '{"path": "a.mp4"}\n{"path": \n', "line 2 is not valid JSON"),
        ("a.json", '[{"path": "a.mp4", "text": {"en": "x"}}]', "entry 1: its caption is a group"),
        ("a.csv", "a.mp4,120\nb.mp4,96\n", "gives each file a number"),
        ("a.json", '{"a.mp4": 1234}', "gives each file a number"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_what_is_ambiguous_names_its_place_and_cause(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(ReelmillError, match=f"{name}.*{message}"):
        listed(folder / name)


def test_keys_override_the_columns(folder):
    (folder / "a.csv").write_text(as_csv([(*row, "other") for row in ROWS], ("Clip", "long text", "text")))
    assert listed(folder, media="clip", caption="Long Text")[0] == CAPTIONS
    with pytest.raises(ReelmillError, match=r"data\.columns\.caption.* long text"):
        listed(folder / "a.csv", media="clip", caption="lnog")


def test_times_are_read_in_every_usual_spelling(tmp_path):
    def times(text):
        (tmp_path / "a.csv").write_text(text)
        return [(row.start, row.end, *row.captions) for row in read_manifest(tmp_path / "a.csv", Columns())]

    rows = "a;1;2.5;x\na;1:02,5;1:00:00.250;x\na;;1,250;x\na;;;x\n"
    assert times("path;Start Time;end_time;text\n" + rows) == [
        (1, 2.5, "x"),
        (62.5, 3600.25, "x"),
        (None, 1.25, "x"),
        (None, None, "x"),
    ]
    assert times("path,start,duration,text\na,2,3,x\n") == [(2, 5, "x")]
    panda = [("id", "https://example.org", "[['0:00:01.5', '0:00:03.0'], ['0:00:07', '0:00:09']]", "['x', \"it's\"]")]
    assert times(as_csv(panda, ("videoID", "url", "timestamp", "caption"))) == [(1.5, 3, "x"), (7, 9, "it's")]


def test_a_sidecar_goes_before_a_manifest_that_was_only_found(folder):
    (folder / "a.csv").write_text(as_csv([*ROWS[:2], ("videos/c.mp4", "")]))
    (folder / "videos/A.TXT").write_text("beside")
    (folder / "videos/c.json").write_text('{"caption": "007"}')
    captions, notes = listed(folder)
    assert (captions, len(notes.overridden_rows)) == (CAPTIONS | {"videos/a.mp4": ["beside"]}, 1)
    assert listed(folder / "a.csv")[0] == CAPTIONS


def test_a_path_from_another_machine_is_not_taken_for_another_file(folder):
    (folder / "a.csv").write_text(
        as_csv([("/nas/day1/videos/a.mp4", "one"), ("/nas/day2/videos/a.mp4", "two"), ("gone/videos/b.mp4", "x")])
    )
    captions, _ = listed(folder / "a.csv")
    assert "different paths" in captions["videos/a.mp4"]
    assert "no such file" in captions["gone/videos/b.mp4"]


def test_past_a_limit_the_refusal_takes_little_memory(folder):
    (folder / "a.csv").write_text(as_csv([ROWS[0], ("videos/b.mp4", "x" * (input_limits.CAPTION_BYTES + 1))]))
    assert "shorten it" in listed(folder)[0]["videos/b.mp4"]
    with (folder / "a.csv").open("w") as file:
        file.writelines(["path,text\na.mp4,", *["x" * 2**20] * 200])
    tracemalloc.start()
    with pytest.raises(ReelmillError, match="line 2 has over"):
        listed(folder)
    assert tracemalloc.get_traced_memory()[1] < 80 * 2**20
    tracemalloc.stop()


def scanned(root, sources, **data):
    return scan_sources({name: root / name for name in sources}, Store(root / "store"), Data(**data), 1, [])


def test_all_that_does_not_pair_up_is_counted_and_listed_and_no_url_is_opened(tmp_path, capsys):
    video = write_video(tmp_path / "raw/a.mp4", clock_frames(16))
    shutil.copy(video, tmp_path / "raw/uncaptioned.mp4")
    (tmp_path / "raw/orphan.txt").write_text("of nothing")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/b.mp4"
        (tmp_path / "raw/list.mp4").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{url}\n#EXT-X-ENDLIST\n")
        rows = [
            ("a.mp4", "one"),
            ("a.mp4", "two"),
            ("./a.mp4", "one"),
            ("gone.mp4", "x"),
            (url, "x"),
            ("", "of nothing"),
        ]
        parts = [("a.mp4", "part", 0.5, 2.4), ("a.mp4", "late", 3, 4), ("a.mp4", "back", 1, 0.5)]
        (tmp_path / "raw/a.csv").write_text(as_csv(rows + parts, ("path", "text", "start", "end")))
        scan = scanned(tmp_path, ["raw"])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

    good = scan.files.query("status == 'ok'").fillna({"start": -1, "end": -1})
    assert good[["start", "end"]].to_numpy().tolist() == [[0.5, 2], [-1, -1]]
    assert good.captions.map(list).tolist() == [["part"], ["one", "two"]]
    summary, said = scan.summary(), capsys.readouterr().out
    assert [summary[name] for name in ("files", "rejected", "missing_files", "without_a_caption")] == [5, 6, 1, 1]
    assert [each["path"] for each in summary["captions_without_a_file"]] == ["orphan.txt", "a.csv, row 6"]
    assert [each["path"] for each in summary["duplicate_rows"]] == ["a.mp4"]
    parts = (
        "1 missing",
        "1 without a caption",
        "is a URL",
        "past its end",
        "not after",
        "Duplicate rows: 1",
        "orphan.txt",
    )
    assert [part for part in parts if part not in said] == []

    with pytest.raises(ReelmillError, match=r"require_captions.*\n  uncaptioned\.mp4"):
        scanned(tmp_path, ["raw"], require_captions=True)
    files = scanned(tmp_path, ["raw"], default_caption="a default").files
    assert files.query("path == 'uncaptioned.mp4'").captions.map(list).tolist() == [["a default"]]


def test_a_webdataset_tar_is_read_in_place_as_far_as_it_is_whole(tmp_path):
    members = {
        "./00/a.mp4": write_video(tmp_path / "a.mp4", clock_frames(9)).read_bytes(),
        "./00/a.txt": b"one",
        "00/._a.mp4": b"litter",
        "b.mkv": write_video(tmp_path / "b.mkv", clock_frames(5)).read_bytes(),
        "b.json": b'{"caption": "two", "url": "x"}',
    }
    (tmp_path / "raw").mkdir()
    for name, mode in {"raw/0.tar": "w", "raw/packed.tar": "w:gz"}.items():
        with tarfile.open(tmp_path / name, mode) as archive:
            for member, content in members.items():
                (info := tarfile.TarInfo(member)).size = len(content)
                archive.addfile(info, io.BytesIO(content))
    whole = (tmp_path / "raw/0.tar").read_bytes()
    (tmp_path / "raw/cut.tar").write_bytes(whole[: whole.index(members["b.mkv"]) + 600])

    files = scanned(tmp_path, ["raw"]).files.set_index("path")
    good = files.query("status == 'ok'")
    assert {row.Index: (row.frames, row.captions) for row in good.itertuples()} == {
        "0.tar/00/a.mp4": (9, ["one"]),
        "0.tar/b.mkv": (5, ["two"]),
        "cut.tar/00/a.mp4": (9, ["one"]),
    }
    assert ("cut short" in files.reason["cut.tar"], "decompress" in files.reason["packed.tar"]) == (True, True)
    assert frame_numbers(read_frames(tmp_path / "raw/0.tar/00/a.mp4", [1, 0.25])) == [8, 2]
    assert list(scanned(tmp_path, ["raw/0.tar"]).files.path) == list(good.index[:2])
    (tmp_path / "list.csv").write_text("path,text\nraw/0.tar/b.mkv,three\n")
    assert scanned(tmp_path, ["list.csv"]).files.frames.tolist() == [5]


@pytest.mark.parametrize(
    ("files", "columns", "doubt"),
    [
        ({"a.csv": "path,text,start_ms,end_ms\nvideos/a.mp4,x,0,9"}, {}, "without start_ms, end_ms"),
        ({"a.csv": "path,text,start\nvideos/a.mp4,x,1"}, {}, "starts and no ends"),
        ({"a.csv": "path,text,from,end\nvideos/a.mp4,x,1,2"}, {"start": "form"}, "no column form"),
        ({"a.csv": as_csv(ROWS), "b.csv": as_csv([("videos/a.mp4", "x")])}, {}, "that a.csv does too"),
        ({"a.csv": as_csv([("videos/a.mp4", "captions/a.txt")])}, {}, "the very text"),
        (
            {"videos/a.txt": "кошка".encode("cp1251").decode("cp1252")},
            {},
            "read as cp1252; if that is wrong, set data.encoding",
        ),
        ({"a.csv": "path,text,Keep,crop_left\nvideos/a.mp4,x,no,8"}, {}, "without Keep, crop_left"),
        ({"videos/a.json": '{"caption": "x",}'}, {}, "gives no caption"),
    ],
)
def test_what_may_be_misread_is_pointed_out(folder, files, columns, doubt):
    for name, text in files.items():
        (folder / name).write_text(text, "cp1252" if name.endswith(".txt") else "utf-8")
    [(_, remark)] = listed(folder, **columns)[1].doubts
    assert doubt in remark


def test_a_listing_of_files_gives_no_captions_and_a_manifest_may_lie_in_a_folder_of_its_own(folder):
    (folder / "notes").mkdir()
    (folder / "notes/a.csv").write_text(as_csv(ROWS))
    (folder / "inventory.csv").write_text("Name,Path,Size\na.mp4,videos/a.mp4,12")
    captions, notes = listed(folder)
    assert (captions, notes.doubts) == (CAPTIONS, [])
    assert "with the caption 'A" in dict(notes.manifests)["notes/a.csv"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("videos/a.txt", "猫が走る"),
        ("videos/a.json", '{"caption": "猫が走る"}'),
        ("a.csv", "path,text\nvideos/a.mp4,猫が走る"),
        ("a.json", '{"videos/a.mp4": "猫が走る"}'),
        ("a.jsonl", '{"path": "videos/a.mp4", "text": "猫が走る"}'),
        ("prompts.txt", "猫が走る"),
    ],
)
def test_a_file_that_is_not_unicode_is_listed_and_the_key_reads_it_beside_those_that_are(folder, name, text):
    (folder / name).write_bytes(text.encode("cp932"))
    (folder / "videos/b.txt").write_text("海边", "utf-8")
    if name == "prompts.txt":
        (folder / "videos.txt").write_text("videos/a.mp4")
    [(doubted, remark)] = listed(folder)[1].doubts
    assert doubted == name
    assert "cp1252" in remark and "data.encoding" in remark
    table, notes = list_entries(folder, Columns(), [], "cp932")
    assert (table["captions"].to_pylist()[:2], notes.doubts) == ([["猫が走る"], ["海边"]], [])


def test_bytes_that_the_named_encoding_lacks_are_refused_and_not_replaced(folder):
    (folder / "videos/a.txt").write_bytes(b"caf\xe9")
    (folder / "a.csv").write_bytes(b"path,text\nvideos/b.mp4,caf\xe9")
    problem = list_entries(folder, Columns(), [], "cp932")[0]["problem"][0].as_py()
    assert problem.startswith("its caption a.txt is not valid cp932")
    with pytest.raises(ReelmillError, match=r"a\.csv is not valid cp932.*data\.encoding"):
        list_entries(folder / "a.csv", Columns(), [], "cp932")


def test_a_long_manifest_whose_first_accent_comes_late_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline_lib.dataset.text_encoding._BLOCK_BYTES", 7)
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        (tmp_path / "a.csv").write_text("path,text\n" + "a.mp4,x\n" * 9 + "b.mp4,café", encoding)
        assert list(read_manifest(tmp_path / "a.csv", Columns()))[9:] == [Row("b.mp4", ["café"])]


def test_a_manifest_in_utf_16_that_is_cut_short_is_refused(tmp_path):
    for name, text in {"a.csv": "path,text\na.mp4,x", "a.jsonl": '{"path": "a.mp4"}', "a.json": "[]"}.items():
        (tmp_path / name).write_bytes(text.encode("utf-16")[:-1])
        with pytest.raises(ReelmillError, match="utf-16"):
            list(read_manifest(tmp_path / name, Columns()))


@pytest.mark.parametrize("name", ["shift-jos", "hex", "a\0"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ValueError, match="such as cp932"):
        Data(encoding=name)


def test_every_sheet_of_a_workbook_that_names_files_is_read(folder):
    with pd.ExcelWriter(folder / "a.xlsx") as workbook:
        pd.DataFrame({"to do": ["shoot more"]}).to_excel(workbook, sheet_name="notes", index=False)
        pd.DataFrame().to_excel(workbook, sheet_name="empty")
        for sheet, rows in {"first": ROWS[:1], "rest": ROWS[1:]}.items():
            table = pd.DataFrame(rows, columns=["Video", "Caption"])
            table.to_excel(workbook, sheet_name=sheet, index=False, startrow=2, startcol=1)
    assert listed(folder)[0] == listed(folder / "a.xlsx")[0] == CAPTIONS


def test_a_workbooks_numbers_and_times_are_read_as_they_are_shown(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [
        ("path", "text", "start", "end"),
        ("a.mp4", 1984, 1.5, datetime.time(0, 1, 15, 500_000)),
        ("b.mp4", "two_x000D_\nlines; here", None, None, "a note beside the table"),
    ]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    rows = read_manifest(tmp_path / "a.xlsx", Columns())
    assert list(rows) == [Row("a.mp4", ["1984"], 1.5, 75.5), Row("b.mp4", ["two\nlines; here"])]


def test_a_shot_list_that_cannot_be_read_is_noted_unless_it_was_named(folder):
    pd.DataFrame({"File": ["videos/a.mp4"], "Start": ["00:00:01:12"]}).to_excel(folder / "a.xlsx", index=False)
    [(name, remark)] = listed(folder)[1].not_manifests
    assert (name, "is not a time" in remark) == ("a.xlsx", True)
    with pytest.raises(ReelmillError, match=r"sheet 'Sheet1', line 2: '00:00:01:12' is not a time"):
        listed(folder / "a.xlsx")


@pytest.mark.parametrize("encoding", ["iso2022_jp", "utf-16-le"])
def test_an_encoding_that_would_pass_for_utf_8_is_heeded(folder, encoding):
    (folder / "videos/a.txt").write_bytes("猫".encode(encoding))
    (folder / "a.csv").write_bytes("path,text\nvideos/b.mp4,猫".encode(encoding))
    assert list_entries(folder, Columns(), [], encoding)[0]["captions"].to_pylist() == [["猫"], ["猫"], []]


def test_a_bare_name_leads_to_the_one_file_that_has_it(folder):
    for name in ("part0/d.mp4", "part0/twice.mp4", "part1/twice.mp4"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    (folder / "a.csv").write_text("video,caption\nd.mp4,x\ntwice.mp4,y")
    for source in (folder, folder / "a.csv"):
        captions = listed(source)[0]
        assert captions["part0/d.mp4"] == ["x"]
        assert "give its folder too" in captions["twice.mp4"]


def test_a_mask_beside_its_file_is_listed_unless_it_has_a_caption(folder):
    for name in ("a-masklabel.png", "b_seg.mp4", "c_mask.png", "venetian_mask.png"):
        (folder / "videos" / name).touch()
    (folder / "videos/c_mask.txt").write_text("a mask")
    refused = {name for name, found in listed(folder)[0].items() if "named as the mask" in found}
    assert refused == {"videos/a-masklabel.png", "videos/b_seg.mp4"}


def test_kohyas_numbered_folders_are_pointed_to_the_key_that_repeats(folder):
    for name in ("10_ohwx cat", "1_cat"):
        shutil.copytree(folder / "videos", folder / name)
    [(place, remark)] = listed(folder)[1].doubts
    assert (place, remark.endswith("data.repeats: [10, 1]")) == ("10_ohwx cat/, 1_cat/", True)


def test_times_are_kept_by_name_and_may_be_missing_or_in_a_spreadsheets_notation(tmp_path):
    (tmp_path / "a.json").write_text('{"a.mp4": [{"start": 1, "stop": 2, "caption": "x"}]}')
    (tmp_path / "a.csv").write_text("path,text,start,end\na.mp4,x,NA,1.2E+03")
    rows = [row for name in ("a.json", "a.csv") for row in read_manifest(tmp_path / name, Columns())]
    assert rows == [Row("a.mp4", ["x"], 1, 2), Row("a.mp4", ["x"], None, 1200)]


def test_two_lists_whose_empty_lines_differ_are_not_guessed_at(folder):
    (folder / "videos.txt").write_text("a\nb\n\nc\n")
    (folder / "prompts.txt").write_text("A\n\nB\nC\n")
    with pytest.raises(ReelmillError, match="line 2 is empty in only one"):
        listed(folder)


def test_a_damaged_parquet_file_is_named(folder):
    pd.DataFrame(records("path", "text")).to_parquet(folder / "a.parquet")
    (folder / "a.parquet").write_bytes(b"PAR1" + b"\xff" * 30 + (folder / "a.parquet").read_bytes()[34:])
    with pytest.raises(ReelmillError, match=r"a\.parquet, row 1: it is damaged.*no manifest"):
        listed(folder)


def test_the_halves_of_a_live_photo_share_a_caption(tmp_path):
    for name in ("1.HEIC", "1.MOV", "2.jpg", "2.mov"):
        (tmp_path / name).touch()
    (tmp_path / "a.csv").write_text("path,text\n1.HEIC,one")
    (tmp_path / "2.mov.txt").write_text("two")
    assert list(listed(tmp_path)[0].values()) == [["one"], ["one"], ["two"], ["two"]]
