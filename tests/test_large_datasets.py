"""What only a large dataset or a long run meets, with the sizes at which that begins made small."""

import csv
import shutil
import subprocess

import pandas as pd
import pyarrow.parquet as pq
import pytest

from pipeline_lib.captioning.caption import caption_clips
from pipeline_lib.checkpoint import step_log
from pipeline_lib.cli.main import main
from pipeline_lib.dataset.changes import changes_since_lock, compare_files
from pipeline_lib.dataset.manifests import formats
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import extract
from pipeline_lib.footage import curate_project, measurer_of, plan_project, scan_project
from pipeline_lib.tables import (
    CLIPS,
    FILES,
    LATENTS,
    ROW_BYTES,
    data_summary,
    files,
    lazy_table,
    open_table,
    write_table,
)
from pipeline_lib.training import rank_logs
from pipeline_lib.training.run import train
from pipeline_lib.training.trackers import _Tail
from pipeline_lib.training.trained_files import changed_files, record_files
from pipeline_lib.utils.hashing import file_md5
from tests.support.footage import add_clip, add_scenes
from tests.support.projects import load_project
from tests.support.training import assert_same_run


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """A manifest in no order, with parts, copies, repeated rows, a missing file and a column to filter by."""
    root = tmp_path_factory.mktemp("large") / "project"
    raw = root / "data/raw"
    rows = []
    for number in range(7):
        add_clip(raw, f"{number}.mp4", number, frames=24).with_suffix(".txt").unlink()
        rows += [(f"{number}.mp4", f"clip {number}", "", "", number)]
    for name in ("copy", "other copy"):
        shutil.copy(raw / "3.mp4", raw / f"{name}.mp4")
    add_scenes(raw, "film.mp4", 0)
    rows += [("copy.mp4", "clip 3", "", "", 5), ("other copy.mp4", "a", "", "", 5), ("gone.mp4", "b", "", "", 5)]
    rows += [("film.mp4", f"part {start}", start, start + 1, 4 - start) for start in range(4)]
    rows += [("2.mp4", "clip 2", "", "", ""), ("2.mp4", "a second caption", "", "", ""), ("4.mp4", "", "", "", "")]
    with (raw / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "text", "start", "end", "score"), *rows[1::2], *rows[::-2], *rows[::2]])
    (root / "edits.csv").write_text("path,keep,caption\n5.mp4,no,\nfilm.mp4,,edited\nnone.mp4,no,\n")
    return root


def through_the_stages(root, model):
    """Each stage's results, and the run's key."""
    settings = {"model.name": model, "curate.enabled": True, "data.filters": "score >= 2", "data.repeats": 2}
    project = load_project(root, settings | {"train.steps": 2, "runtime.workers": 1})

    def stored(table, schema):
        write_table(root / "table.parquet", table, schema)
        return open_table(shutil.move(root / "table.parquet", root / f"{len(list(root.iterdir()))}.parquet"), schema)

    scan = scan_project(project)
    found = stored(scan.table, FILES)
    clips = stored(caption_clips(project, curate_project(project, found, measurer_of(project, retry=False))), CLIPS)
    plan = plan_project(project, clips)
    latents, identity = extract(project, plan.table)
    latents = stored(latents, LATENTS)
    train(project, latents, identity, root / "train", progress=root / "progress")
    [run] = project.store.runs.glob("[!.]*")
    changed = compare_files(found.head(len(found) - 3), found.take(pd.RangeIndex(2, len(found)).to_numpy()))
    tables = [each.read() for each in (found, clips, latents)] + [
        changed,
        pq.read_table(run / "files.parquet").to_pandas(),
    ]
    return tables, [scan.summary(), plan.summary(), data_summary(latents), run.name]


def test_every_stage_gives_the_same_in_batches_of_two_rows(footage, tiny_wan, tmp_path, monkeypatch, capsys):
    whole = shutil.copytree(footage, tmp_path / "whole")
    expected_tables, expected = through_the_stages(whole, tiny_wan)
    said = capsys.readouterr().out
    assert expected_tables[1]["duplicate_of"].any() and expected[0]["duplicate_rows"] and len(expected_tables[2]) > 8

    monkeypatch.setattr(lazy_table, "BATCH_ROWS", 2)
    batched = shutil.copytree(footage, tmp_path / "batched")
    tables, results = through_the_stages(batched, tiny_wan)
    assert results == expected
    for table, expected_table in zip(tables, expected_tables, strict=True):
        pd.testing.assert_frame_equal(table, expected_table)
    assert_same_run(batched / "train", whole / "train")
    said_in_batches = capsys.readouterr().out
    assert said_in_batches.count("Encoding") > said.count("Encoding") == 1
    assert said_in_batches.partition("Encoding")[0] == said.partition("Encoding")[0]
    assert next(line for line in said.splitlines() if line.startswith("Latents:")) in said_in_batches


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/raw/rows.parquet", r"rows\.parquet has 30 rows"),
        ("data/raw/rows.jsonl", r"rows\.jsonl \(data\.source\) has at least 30 rows"),
        ("data/raw/long.csv", r"long\.csv has about \d+,000 rows"),
        ("data/raw/videos", r"videos \(data\.source\) are at least 30 rows"),
    ],
)
def test_more_rows_than_the_memory_holds_are_refused_before_a_file_is_read(tmp_path, monkeypatch, source, message):
    raw = tmp_path / "data/raw"
    (raw / "videos").mkdir(parents=True)
    rows = pd.DataFrame({"path": [f"videos/{number:02}.mp4" for number in range(30)], "text": "a cat"})
    for name in rows["path"]:
        (raw / name).touch()
    rows.to_parquet(raw / "rows.parquet")
    rows.to_json(raw / "rows.jsonl", orient="records", lines=True)
    pd.concat([rows] * 1000).to_csv(raw / "long.csv", index=False)
    monkeypatch.setattr(formats, "_ROWS_FOR_AN_ESTIMATE", 2000)
    monkeypatch.setattr(files, "ram_bytes", lambda: 20 * ROW_BYTES)
    with pytest.raises(ReelmillError, match=f"{message}, and this machine's .* of RAM hold 20. Run `dvc repro` on one"):
        scan_project(load_project(tmp_path, {"data.source": source}))
    assert not list(tmp_path.glob("data/store/files/probes-*/*"))


def test_a_larger_machines_table_is_refused_but_can_be_compared_with(tmp_path, monkeypatch):
    for seed in range(3):
        add_clip(tmp_path / "data/raw", f"{seed}.png", seed)
    now = scan_project(load_project(tmp_path)).table
    write_table(table := tmp_path / "data/files.parquet", now, FILES)
    out = f"{{path: data/files.parquet, hash: md5, md5: {file_md5(table)}}}"
    (tmp_path / "dvc.lock").write_text(f"schema: '2.0'\nstages: {{scan: {{cmd: x, outs: [{out}]}}}}\n")
    monkeypatch.setattr(files, "ram_bytes", lambda: 2 * ROW_BYTES)
    with pytest.raises(ReelmillError, match=r"files\.parquet has 3 rows"):
        open_table(table, FILES)
    assert "1 gone" in changes_since_lock(tmp_path, now.head(2))


def test_repeats_that_multiply_the_rows_past_the_limit_are_refused_before_they_are_made(tmp_path, monkeypatch):
    add_clip(tmp_path / "data/raw", "a.mp4", 0, frames=24)
    project = load_project(tmp_path, {"data.repeats": 900})
    clips = curate_project(project, scan_project(project).table, None)
    monkeypatch.setattr(files, "ram_bytes", lambda: 500 * ROW_BYTES)
    with pytest.raises(ReelmillError, match=r"the samples table would have at least .* lower .* data\.repeats"):
        plan_project(project, clips)


def test_a_checkpoint_holds_only_the_end_of_the_log_and_the_run_keeps_all(bench, tmp_path, monkeypatch, capsys):
    own = bench.copy(tmp_path / "project")
    expected = own.train({"train.steps": 7})
    monkeypatch.setattr(step_log, "PART_ROWS", 2)
    own.train({"train.steps": 5})
    assert pd.read_csv(own.checkpoints()[-1] / "log.csv")["step"].tolist() == [5]

    subprocess.run(["git", "init", "--quiet", own.root], check=True)
    monkeypatch.chdir(own.root)
    main(["store", "push", str(tmp_path / "remote"), "--runs"])
    own.forget()
    main(["store", "pull", str(tmp_path / "remote"), "--runs"])
    resumed = own.train({"train.steps": 7}, fresh=False)
    assert "Resuming from step 5" in capsys.readouterr().out
    assert (resumed / "log.csv").read_bytes() == (expected / "log.csv").read_bytes()
    parts = list(own.root.glob("data/store/runs/*/log_parts/*.csv"))
    assert len(parts) == 3

    shutil.copytree(resumed, own.root / "outputs/train")
    main(["store", "prune"])
    assert "a workspace or experiment has its result" in capsys.readouterr().out

    next(each for each in parts if each.read_text().startswith("3,")).write_text("3,damaged")
    main(["store", "prune"])
    assert "it is damaged, so what uses it is not known" in capsys.readouterr().out
    longer = own.train({"train.steps": 8}, fresh=False)
    assert "log_parts are damaged or gone" in capsys.readouterr().out
    assert pd.read_csv(longer / "log.csv")["step"].tolist() == [1, 2, 5, 6, 7, 8]


def test_a_ranks_log_keeps_its_header_and_latest_lines_and_a_tracker_gets_each_once(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_logs, "KEPT_BYTES", 400)
    path = tmp_path / "speed-0.csv"
    tail = _Tail(path)
    log = rank_logs.TrimmedLog(path, world_size=4, header="step,seconds\n")
    told = []
    for step in range(1, 301):
        log.write(f"{step},0.5\n")
        assert path.stat().st_size <= 200
        if step % 5 == 0:
            told += [row["step"] for row in tail.rows()]
    log.close()
    kept = pd.read_csv(path)["step"].tolist()
    assert len(kept) > 10 and kept == list(range(kept[0], 301))
    assert told == list(range(1, 301))


def test_damage_deep_in_an_earlier_runs_list_of_files_is_passed_over(footage, tiny_wan, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_table, "BATCH_ROWS", 2)
    project = load_project(shutil.copytree(footage, tmp_path / "project"), {"model.name": tiny_wan})
    rows = plan_project(project, curate_project(project, scan_project(project).table, None)).table
    record_files(tmp_path, rows)
    assert "no longer trained on" in changed_files(tmp_path, rows.head(2))

    metadata = pq.read_metadata(path := tmp_path / "files.parquet")
    assert metadata.num_row_groups > 1
    sound = path.read_bytes()
    last_group = metadata.row_group(metadata.num_row_groups - 1).column(0).data_page_offset
    for start in (last_group, len(sound) - 8 - metadata.serialized_size):
        path.write_bytes(sound[:start] + b"\xff" * 16 + sound[start + 16 :])
        assert changed_files(tmp_path, rows.head(2)) is None
