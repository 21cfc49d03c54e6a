"""Footage in a real S3 server on loopback, and sources that are patterns."""

import itertools
import tarfile

import pandas as pd
import pytest

from pipeline_lib.cli.main import main
from pipeline_lib.config.load import ParamsError
from pipeline_lib.dataset.captions import list_entries
from pipeline_lib.errors import ReelmillError, StorageError
from pipeline_lib.footage import curate_project, measurer_of, scan_project
from pipeline_lib.media import probe, read_frames
from pipeline_lib.utils import object_storage
from tests.support.footage import add_clip, noise_frames, write_video
from tests.support.projects import load_project
from tests.support.s3 import s3_server

_numbers = itertools.count()


@pytest.fixture(scope="module")
def server():
    with s3_server() as s3:
        yield s3


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(object_storage, "_WAITS_S", (0, 0))
    object_storage.forget()
    yield server
    server.fault = lambda *_: None


@pytest.fixture
def url():
    return f"s3://bucket-{next(_numbers)}/my clips"


def add_shard(folder, name, seed):
    loose = folder.parent / f"loose-{name}"
    for number in range(2):
        add_clip(loose, f"{number}.mp4", seed + number)
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / name, "w") as shard:
        for each in sorted(loose.iterdir()):
            shard.add(each, each.name)


def add_every_layout(raw):
    add_clip(raw, "a.mp4", 0)
    add_clip(raw / "day 1", "é+%::a.png", 1)
    add_clip(raw / "listed", "b.mp4", 2).with_suffix(".txt").unlink()
    (raw / "listed/metadata.csv").write_text("path,text\nb.mp4,from a manifest\ngone.mp4,x\n")
    add_shard(raw, "000.tar", 10)
    embedded = add_clip(raw.parent / "loose", "c.mp4", 3).read_bytes()
    pd.DataFrame({"video": [embedded], "text": ["embedded"]}).to_parquet(raw / "rows.parquet")
    for number in range(3):
        add_clip(raw / "walk", f"{number}.png", 20 + number).with_suffix(".txt").unlink()
    (raw / "walk.txt").write_text("frames")
    (raw / "broken.mp4").write_bytes(b"no video" * 9)


def project_of(root, source, settings=None):
    root.mkdir(exist_ok=True)
    return load_project(root, {"data.source": source, "runtime.workers": 1} | (settings or {}))


def listed(project):
    entries, _ = list_entries(next(iter(project.sources.values())), project.params.data.columns, [])
    return {row["path"]: row["problem"] or row["captions"][0] for row in entries.to_pylist()}


def test_a_bucket_gives_the_tables_of_a_folder_and_a_second_scan_reads_only_what_has_changed(tmp_path, s3, url):
    add_every_layout(raw := tmp_path / "raw")
    settings = {"curate.enabled": True, "curate.drop_static": False}
    local = project_of(tmp_path / "local", raw, settings)
    remote = project_of(tmp_path / "remote", s3.upload(raw, url), settings)
    files = [scan_project(each).files for each in (local, remote)]
    assert (files[1].status == "ok").sum() == 7
    pd.testing.assert_frame_equal(*(each.drop(columns="source") for each in files))
    clips = [curate_project(*each, measurer_of(each[0], False)) for each in zip((local, remote), files, strict=True)]
    pd.testing.assert_frame_equal(*(each.drop(columns="source") for each in clips))
    assert all(wanted for method, path, wanted in s3.requests if method == "GET" and "." in path)

    s3.requests.clear()
    pd.testing.assert_frame_equal(scan_project(remote).files, files[1])
    assert len(s3.requests) < 12
    assert not s3.objects_read()

    s3.files.pipe({f"{url}/a.txt": b"recaptioned", f"{url}/listed/b.mp4": add_clip(raw, "new.mp4", 9).read_bytes()})
    again = scan_project(remote).files.set_index("path")
    assert {path.rpartition("/")[2] for path in s3.objects_read()} == {"a.txt", "b.mp4"}
    assert again.captions["a.mp4"] == ["recaptioned"]
    assert again.sha256["listed/b.mp4"] not in set(files[1].sha256)
    stored = b"".join(each.read_bytes() for each in remote.root.rglob("*") if each.is_file())
    assert b"a-secret-key" not in stored


@pytest.mark.parametrize("is_remote", [False, True])
def test_globs_and_ranges_take_what_they_match_with_its_sidecars(tmp_path, s3, url, is_remote):
    raw = tmp_path / "raw [1]"
    for number in (0, 1, 3):
        add_shard(raw, f"{number:03}.tar", 10 * number)
    for name in ("x/a.mp4", "x/b.png", "y/c.mp4", "y/deep/d.mp4"):
        add_clip(raw, name, 0, caption=name)
    base = s3.upload(raw, url) if is_remote else raw

    def taken(pattern):
        return listed(project_of(tmp_path / "project", f"{base}/{pattern}"))

    shards = taken("{000..002}.tar")
    assert list(shards) == ["000.tar/0.mp4", "000.tar/1.mp4", "001.tar/0.mp4", "001.tar/1.mp4", "002.tar"]
    assert "data.source names it" in shards["002.tar"]
    assert taken("*/*.mp4") == {name: name for name in ("x/a.mp4", "y/c.mp4")}
    assert list(taken("**/*.mp4")) == ["x/a.mp4", "y/c.mp4", "y/deep/d.mp4"]
    assert list(taken("{y,x/b.png}")) == ["x/b.png", "y/c.mp4", "y/deep/d.mp4"]
    for pattern, cause in (("*.mkv", "matches no video"), ("{1..3.tar", "is not a valid pattern")):
        with pytest.raises(ReelmillError, match=rf"\(data.source\) {cause}"):
            taken(pattern)


def test_a_manifest_opens_nothing_outside_its_source(tmp_path, s3, url):
    for name in ("in/a.mp4", "in/b.mp4", "out/private.mp4"):
        add_clip(tmp_path / "raw", name, 0)
    outside = [f"{url}/out/private.mp4", "../out/private.mp4", f"{url}/in/../out/private.mp4"]
    outside += [f"{url}/in-other/c.mp4", str(tmp_path / "raw/out/private.mp4"), url.replace("//", "/") + "/out"]
    outside += ["%2e%2e/out/private.mp4", "x/%252e%252e/%2e%2e/out/private.mp4"]
    rows = "".join(f"{name},x\n" for name in ["a.mp4", f"{url}/in/b.mp4", *outside])
    (tmp_path / "raw/in/clips.csv").write_text(f"path,text\n{rows}")
    s3.upload(tmp_path / "raw", url)
    watched = []
    s3.fault = lambda method, path, start: watched.append(path)

    entries = listed(project_of(tmp_path / "project", f"{url}/in/clips.csv"))
    assert [name for name, text in entries.items() if text == "x"] == ["a.mp4", "b.mp4"]
    assert "URL outside its source" in entries[outside[0]]
    assert "lies outside its source" in entries[outside[1]]
    assert not any("out" in path for path in watched)
    assert all(
        f"{each}/".startswith(f"{url}/in/") and ".." not in each and "%" not in each
        for each in object_storage._listings
    )

    watched.clear()
    listed(project_of(tmp_path / "project", tmp_path / "raw/in/clips.csv"))
    assert not watched


def test_a_missing_bucket_a_refusal_and_a_password_are_named(tmp_path, s3, url):
    add_clip(tmp_path / "raw", "a.mp4", 0)
    s3.upload(tmp_path / "raw", url)

    def refusal(source):
        with pytest.raises(ParamsError, match=r"data\.source") as caught:
            project_of(tmp_path / "project", source).check_sources(tmp_path / "params.yaml")
        return str(caught.value)

    assert "there is no bucket, folder or object s3://bukcet/clips" in refusal("s3://bukcet/clips")
    assert "there is no bucket, folder or object" in refusal(f"{url}/other/*.tar")
    assert "no manifest" in refusal(f"{url}/a.mp4")
    assert "HTTP lists no folders" in refusal("http://127.0.0.1/{0..9}.tar")
    assert "cannot be opened" in refusal("nowhere://bucket")
    for source in (
        "s3://me:hunter2@bucket/a",
        "s3://me:a/hunter2@bucket/a",
        "https://host/a.tar?hunter2",
        "s3://bucket/a.csv?token=hunter2",
    ):
        assert "no password" in refusal(source)
        assert "hunter2" not in refusal(source)
    s3.fault = lambda *_: "refuse"
    assert "credentials" in refusal(f"{url}/")


@pytest.mark.parametrize("name", ["b.mp4", "b.txt", "000.tar", "rows.parquet", "metadata.csv"])
def test_a_refusal_stops_the_scan_and_is_not_kept_as_the_files_fault(tmp_path, s3, url, name):
    add_every_layout(tmp_path / "raw")
    add_clip(tmp_path / "raw", "b.mp4", 5)
    project = project_of(tmp_path / "project", s3.upload(tmp_path / "raw", url))
    s3.fault = lambda method, path, start: method == "GET" and path.endswith(f"/{name}") and "refuse"
    with pytest.raises(StorageError, match=rf"^s3://.*/{name} \(data.source\) was refused.*work is kept\.$"):
        scan_project(project)
    if name == "b.mp4":
        s3.fault = lambda *_: None
        s3.requests.clear()
        assert (scan_project(project).files.status == "ok").sum() == 8
        assert not any(path.endswith("/a.mp4") for path in s3.objects_read())


def test_a_dropped_connection_is_retried_and_never_passes_for_the_end_of_a_video(tmp_path, s3, url, monkeypatch, capfd):
    monkeypatch.setattr(object_storage, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(type(s3.files), "retries", 1)
    local = write_video(tmp_path / "raw/a.ts", noise_frames(0, 200, 256, 256))
    remote = f"{s3.upload(tmp_path / 'raw', url)}/a.ts"
    size = local.stat().st_size
    s3.fault = lambda method, path, start: start and 0.6 * size < start < 0.7 * size and "drop"
    with pytest.raises(StorageError, match=r"a\.ts \(data.source\) cannot be read, after 3 tries"):
        probe(remote)
    assert "Traceback" not in capfd.readouterr().err

    drops = itertools.cycle([None, "drop", None])
    s3.fault = lambda *_: next(drops)
    assert probe(remote) == probe(local)
    assert (read_frames(remote, [20.0]) == read_frames(local, [20.0])).all()


def test_an_archived_object_costs_only_itself_until_it_is_restored(tmp_path, s3, url):
    for seed, name in enumerate(("a.mp4", "b.mp4")):
        content = add_clip(tmp_path / "raw", name, seed).read_bytes()
    project = project_of(tmp_path / "project", s3.upload(tmp_path / "raw", url))
    s3.files.pipe_file(f"{url}/b.mp4", content, StorageClass="GLACIER")
    assert ["archived" in reason for reason in scan_project(project).files.reason] == [False, True]
    s3.files.pipe_file(f"{url}/b.mp4", content)
    assert set(scan_project(project).files.status) == {"ok"}


def test_init_takes_a_url(tmp_path, s3, url):
    add_clip(tmp_path / "raw", "a.mp4", 0)
    main(["init", str(tmp_path / "project"), "--source", s3.upload(tmp_path / "raw", url)])
    assert url in (tmp_path / "project/params.yaml").read_text()
    with pytest.raises(SystemExit, match="there is no bucket"):
        main(["init", str(tmp_path / "other"), "--source", "s3://bukcet"])
    assert not (tmp_path / "other").exists()
