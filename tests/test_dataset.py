import os
import signal
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.dataset import demo
from pipeline_lib.dataset.curate import curate
from pipeline_lib.dataset.probe import probe_all
from pipeline_lib.dataset.scan import scan
from pipeline_lib.dataset.split import validation_split
from pipeline_lib.dataset.text_encoding import Decoder, clean_caption
from pipeline_lib.errors import ReelmillError
from pipeline_lib.store import Store
from pipeline_lib.tables import FILES, read_table, write_table
from tests.support.footage import add_clip
from tests.support.projects import wait_for


def scanned(root, default_caption=None):
    return scan({"raw": root / "raw"}, Store(root / "store"), default_caption, 2, []).set_index("path", drop=False)


def test_every_file_gets_an_answer(tmp_path):
    raw = tmp_path / "raw"
    add_clip(raw, "deep/海边 [1].MP4", 0, frames=8, size=(32, 48), caption="NA")
    add_clip(raw, "still.png", 1)
    add_clip(raw, "silent.mp4", 2).with_suffix(".txt").unlink()
    for name, content in {"empty.mp4": b"", "page.mp4": b"<html>", "._junk.mp4": b"x", "Thumbs.db": b"x"}.items():
        (raw / name).write_bytes(content)
    (raw / os.fsdecode(b"\xff.mp4")).write_bytes(b"x")
    (raw / "gone.mp4").symlink_to("nowhere")
    (raw / "deep/loop").symlink_to(raw)
    os.mkfifo(raw / "pipe.mp4")

    write_table(tmp_path / "files.parquet", scanned(tmp_path), FILES)
    files = read_table(tmp_path / "files.parquet", FILES).set_index("path")
    video = files.loc["deep/海边 [1].MP4"]
    assert (video.width, video.height, video.frames, video.duration, list(video.captions)) == (48, 32, 8, 1, ["NA"])
    assert files.loc["still.png"].is_image
    causes = {
        "silent.mp4": "data.default_caption",
        "empty.mp4": "empty",
        "page.mp4": "known format",
        "\\udcff.mp4": "UTF-8",
        "gone.mp4": "broken link",
        "pipe.mp4": "regular file",
    }
    assert set(files.index[files.status == "rejected"]) == set(causes) == set(files.index) - {video.name, "still.png"}
    assert all(cause in files.reason[name] for name, cause in causes.items())
    assert scanned(tmp_path, "a default").captions["silent.mp4"] == ["a default"]


def test_only_changed_files_are_read_even_if_size_and_mtime_are_kept(tmp_path, capsys):
    paths = [add_clip(tmp_path / "raw", f"{seed}.png", seed) for seed in range(3)]
    for path in paths:
        path.write_bytes(path.read_bytes().ljust(4000, b"\0"))
    first = scanned(tmp_path)
    before = paths[0].stat()
    paths[0].write_bytes(paths[1].read_bytes())
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    capsys.readouterr()
    assert scanned(tmp_path).sha256["0.png"] == first.sha256["1.png"]
    assert "(1 read" in capsys.readouterr().out


def test_no_usable_file_is_an_error_that_says_where_it_looked(tmp_path):
    (tmp_path / "raw").mkdir()
    with pytest.raises(ReelmillError, match=f"{tmp_path}/raw.*no media"):
        scanned(tmp_path)
    (tmp_path / "raw/a.mp4").touch()
    with pytest.raises(ReelmillError, match=r"a\.mp4: the file is empty"):
        scanned(tmp_path)


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="finds the worker through /proc")
def test_a_crashed_worker_costs_one_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.mp4")

    def crash_the_reader():
        for _ in range(2):  # It gets a second try.
            with pipe.open("wb"):  # This returns once a worker has opened the other end.
                wait_for(readers)
                readers()[0].send_signal(signal.SIGSEGV)
                wait_for(lambda: not readers())

    def readers():
        children = psutil.Process().children()
        return [each for each in children if pipe in map(Path.resolve, Path(f"/proc/{each.pid}/fd").glob("*"))]

    threading.Thread(target=crash_the_reader, daemon=True).start()
    reasons = {index: facts["reason"] for index, facts, _ in probe_all([pipe, add_clip(tmp_path, "b.mp4", 0)], 1)}
    assert "crashed" in reasons[0]
    assert reasons[1] == ""


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_captions_survive_their_encoding(text, encoding):
    assert clean_caption(Decoder().decode(f"{text}\r\n".encode(encoding), "a.txt")) == text.strip()


def test_a_windows_caption_is_read():
    assert Decoder().decode("café €5".encode("cp1252"), "a.txt") == "café €5"


ids = st.lists(st.integers(0, 2**64 - 1), min_size=2, max_size=40, unique=True).map(
    lambda each: np.array(each, np.uint64)
)


@given(ids, ids, st.floats(0.01, 0.9), st.integers(0, 9))
def test_the_split_has_two_sides_and_only_a_borrowed_source_ever_moves(first, added, share, seed):
    before, borrowed = validation_split(first, share, seed)
    after = validation_split(np.concatenate([first, added]), share, seed)[0][: len(first)]
    assert 0 < before.sum() < len(first)
    assert borrowed.sum() <= (min(before.sum(), (~before).sum()) == 1)
    assert (before == after)[~borrowed].all()
    assert (validation_split(np.concatenate([first, first])[::-1], share, seed)[0] == np.tile(before[::-1], 2)).all()


def test_the_split_follows_its_share_and_seed():
    def held(number, share, seed=0):
        return validation_split(np.arange(number, dtype=np.uint64), share, seed)[0]

    assert held(10_000, 0.2).mean() == pytest.approx(0.2, abs=0.015)
    assert (held(100, 0.2) != held(100, 0.2, seed=1)).any()
    assert not held(100, 0).any()
    assert not held(1, 0.99).any()


def test_a_borrowed_file_is_named(capsys):
    files = pd.DataFrame({"path": ["a.mp4", "b.mp4"], "sha256": ["a" * 64, "b" * 64], "status": "ok", "duration": 1})
    files = files.assign(source="raw", is_image=False, frames=8)
    [name] = curate(files, 1e-9, 0).query("split == 'holdout'").path
    assert f"borrows:\n  {name}" in capsys.readouterr().out


def test_the_demos_judge_is_right_on_true_footage_and_not_fooled_by_the_rest():
    rng = np.random.default_rng(0)
    for colour, direction in demo.PROMPTS.values():
        frames = demo.draw(colour, "circle", direction, (64, 64), rng)
        assert demo.judge(frames) == (colour, direction)
        assert demo.judge(frames[::-1])[1] != direction
        assert demo.judge(frames[[0, 0]]) == (colour, None)
    assert demo.judge(rng.integers(256, size=(9, 64, 64, 3), dtype=np.uint8))[1] is None
