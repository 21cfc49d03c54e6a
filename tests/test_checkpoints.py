"""Stops, damage and full disks, and going on after them."""

import json
import multiprocessing
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

from pipeline_lib.checkpoint.dcp import ShardReader, write_checkpoint_shards
from pipeline_lib.checkpoint.folders import Checkpoint
from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.checkpoint.weights import SavedState, write_weights
from pipeline_lib.errors import ReelmillError, explain_os_error
from pipeline_lib.fileio import read_json
from pipeline_lib.store.pack import read_index
from pipeline_lib.tables import usable_rows
from pipeline_lib.training import checkpointer
from pipeline_lib.training.run import train
from pipeline_lib.utils.hashing import file_sha256
from tests.support.damage import room_for
from tests.support.projects import wait_for
from tests.support.training import LORA, METHODS, assert_same_run, log_of, on, weights_of

LONG = {"train.steps": 12, "runtime.checkpoint_every": 3}


def kill_in_mid_checkpoint(bench, settings):
    """Freeze the workers while a checkpoint after the first is half written, and kill them there."""

    def half_written():
        return any(bench.root.glob("data/store/runs/*/.step-*.partial/*.distcp"))

    def frozen_there():
        if not (bench.checkpoints() and half_written()):
            return False
        workers = [psutil.Process(each.pid) for each in multiprocessing.active_children()]
        for each in workers:
            each.suspend()
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in workers))
        caught = half_written()
        for each in workers:
            each.kill() if caught else each.resume()
        return caught

    bench.forget()
    with ThreadPoolExecutor() as pool:
        killer = pool.submit(wait_for, frozen_there, seconds=100)
        with pytest.raises(ReelmillError, match="SIGKILL"):
            bench.train(settings | {"runtime.checkpoint_every": 1}, fresh=False)
        killer.result()
    assert half_written()


@pytest.mark.parametrize(
    ("layout", "method"),
    [
        (("ddp", 3), {}),
        (("fsdp2", 2), LORA),
        (("fsdp2", 3), {}),
        (("fsdp2", 3), LORA),
        (("zero1", 2), LORA),
        (("zero2", 3), {"train.precision": "fp16", "train.loss_scale": 2**20}),
        (("zero2-seq", 4, 2), LORA | {"train.precision": "bf16"}),
    ],
    ids=lambda each: str(each) if isinstance(each, tuple) else "",
)
def test_a_run_killed_in_mid_checkpoint_ends_with_the_bits_of_an_unbroken_one(bench, layout, method, capsys):
    settings = LONG | method | on(*layout)
    unbroken = bench.train(settings)
    kill_in_mid_checkpoint(bench, settings)
    resumed = bench.train(settings, fresh=False)
    assert "Resuming from step" in capsys.readouterr().out
    assert_same_run(unbroken, resumed)
    assert log_of(resumed).step.tolist() == list(range(1, 13))
    assert not any(bench.root.glob("data/store/runs/*/.*"))


@pytest.mark.parametrize(**METHODS)
def test_a_killed_run_goes_on_under_other_process_counts_and_plugins(bench, method, capsys):
    unbroken = bench.train(LONG | method | {"train.steps": 20})
    kill_in_mid_checkpoint(bench, LONG | method | on("zero2", 2))
    done = bench.saved_steps()[-1]
    for steps, layout in [(12, ("single", 1)), (14, ("zero1", 3)), (16, ("fsdp2", 2)), (18, ("zero2-seq", 2, 2))]:
        bench.train(LONG | method | on(*layout) | {"train.steps": steps}, fresh=False)
        assert f"Resuming from step {done} " in capsys.readouterr().out
        done = steps
    assert_same_run(unbroken, bench.train(LONG | method | on("ddp", 2) | {"train.steps": 20}, fresh=False), 1e-4)


@pytest.mark.parametrize("settings", [{}, LORA, {"train.precision": "fp16"}], ids=["full", "lora", "fp16"])
def test_raising_the_steps_continues_to_the_same_bits_and_lowering_them_does_not_resume(bench, settings, capsys):
    unbroken = bench.train(settings)
    short = bench.train(settings | {"train.steps": 4}, fresh=False)
    assert "step 6, is past train.steps" in capsys.readouterr().out
    assert len(log_of(short)) == 4
    bench.lose_last_checkpoint()
    assert_same_run(unbroken, bench.train(settings, fresh=False))
    assert "Resuming from step 4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "digit"),
    [
        *((name, b"6") for name in ("__0_0.distcp", ".metadata", "log.csv", "checkpoint.json")),
        ("checkpoint.json", b"2"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(bench, name, digit, capsys):
    settings = {"runtime.checkpoint_every": 2}
    unbroken = bench.train(settings)
    assert bench.saved_steps() == [4, 6]
    file = bench.checkpoints()[-1] / name
    file.write_bytes(file.read_bytes().replace(digit, b"7", 1))
    assert_same_run(unbroken, bench.train(settings, fresh=False))
    assert "Resuming from step 4" in capsys.readouterr().out.partition("is damaged")[2]


def test_training_goes_on_while_a_checkpoint_of_the_step_before_is_written(bench, monkeypatch):
    def slow_write(*arguments):
        wait_for(
            lambda: "step 5 on cpu" in next(bench.root.glob("data/store/runs/*/logs/*.log")).read_text(), seconds=60
        )
        return write_checkpoint_shards(*arguments)

    expected = bench.train({"train.steps": 3})
    monkeypatch.setattr(checkpointer, "write_checkpoint_shards", slow_write)
    bench.train({"runtime.checkpoint_every": 3})
    assert_same_run(expected, bench.train({"train.steps": 3}, fresh=False))


def test_the_last_checkpoints_are_kept_and_so_is_the_best(bench, capsys):
    settings = {"train.optimizer.lr": 0.3, "train.schedule.warmup_steps": 14, "train.steps": 14}
    settings |= {"runtime.evaluate_every": 2, "runtime.checkpoint_every": 1, "export.weights": "raw"}
    bench.train(settings | on("zero2-seq", 4, 2) | {"train.steps": 13})
    bench.train(settings | {"runtime.keep_checkpoints": 3}, fresh=False)
    losses = bench.scores()
    best = min(losses, key=losses.get)
    assert list(losses) == [2, 4, 6, 8, 10, 12, 13, 14]
    assert best < 12
    assert bench.saved_steps() == [best, 12, 13, 14]
    assert f"--step {best}` exports it" in capsys.readouterr().out
    exported = bench.train(settings | {"train.steps": best}, fresh=False)
    assert "already at" in capsys.readouterr().out
    assert read_json(bench.evaluate(settings, exported) / "summary.json")["val_loss"] == pytest.approx(losses[best])
    bench.train(settings | {"train.steps": 16, "evaluate.loss_timesteps": 1}, fresh=False)
    assert best in bench.saved_steps()


def test_a_full_disk_is_a_plain_error_and_loses_no_checkpoint(bench):
    settings = {"runtime.checkpoint_every": 1, "runtime.keep_checkpoints": 1}
    unbroken = bench.train(settings)
    bench.train(settings | {"train.steps": 3})
    with room_for(200_000), pytest.raises(OSError) as caught:
        bench.train(settings, fresh=False)
    assert re.fullmatch(r".*/data/store/runs/\w+: .*Free some space.*", explain_os_error(caught.value))
    assert bench.saved_steps() == [3]
    assert not any(bench.root.glob("data/store/runs/*/.*"))
    assert_same_run(unbroken, bench.train(settings, fresh=False))


@pytest.mark.parametrize(
    ("shelf", "split", "runtime"),
    [("latents", "train", {}), ("latents", "train", on("zero2", 2)), ("text", "train", {}), ("latents", "holdout", {})],
)
def test_a_damaged_item_is_encoded_again_and_the_run_ends_the_same(bench, tmp_path, shelf, split, runtime, capsys):
    bench, settings = bench.copy(tmp_path / "project"), runtime | {"runtime.evaluate_every": 2}
    unbroken, row = bench.train(settings), usable_rows(bench.latents, split).drop_duplicates("sample_id").iloc[-1]
    key = row.latent_key if shelf == "latents" else row.text_keys[0]
    for pack in bench.root.glob(f"data/store/{shelf}/*.pack"):
        content, entries = bytearray(pack.read_bytes()), read_index(pack)[0]
        for entry in entries[entries["key"] == key.encode()]:
            content[entry["offset"] + entry["size"] - 1] ^= 1
        pack.write_bytes(content)
    assert_same_run(unbroken, bench.train(settings))
    assert re.search(rf"Item {key} in .* is damaged; encoding it again", capsys.readouterr().out)


def test_a_second_start_of_a_run_waits_for_the_first_while_another_run_goes_ahead(bench, monkeypatch, capsys):
    bench.forget()
    writing, released, said = threading.Event(), threading.Event(), []

    def held_write(*arguments):
        if not writing.is_set():
            writing.set()
            assert released.wait(100)
        return write_checkpoint_shards(*arguments)

    monkeypatch.setattr(checkpointer, "write_checkpoint_shards", held_write)
    folders = [bench.folder() for _ in range(2)]
    starts = [(bench.project({}), bench.latents, bench.identity, folder) for folder in folders]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(train, *starts[0])
        assert writing.wait(100)
        second = pool.submit(train, *starts[1])
        wait_for(lambda: said.append(capsys.readouterr().out) or "this same run" in "".join(said), seconds=60)
        bench.train({"seed": 1}, fresh=False)
        assert not second.done()
        released.set()
        first.result(), second.result()
    assert "already at step 6" in capsys.readouterr().out
    assert_same_run(*folders)


@given(st.integers(1, 40), st.lists(st.integers(0, 40), max_size=4))
def test_what_was_saved_can_be_read_in_any_runs(tmp_path_factory, size, cuts):
    folder, values, found = tmp_path_factory.mktemp("shards"), torch.arange(float(size)), torch.zeros(size)
    write_checkpoint_shards({"raw/a": FlatShard.whole(values)}, folder, None)
    saved = ShardReader(folder).part("raw/", {"raw/a": (size,)})
    for start, stop in pairwise([0, *sorted(cuts), size]):
        saved.fill({"a": FlatShard(found[start:stop], start, (size,))})
    assert torch.equal(found, values)


def test_torchs_own_tool_reads_a_checkpoint(bench, tmp_path):
    weights = weights_of(bench.train(on("zero2", 2)))
    dcp_to_torch_save(bench.checkpoints()[-1], tmp_path / "all.pt")
    stored, shapes = torch.load(tmp_path / "all.pt"), bench.meta()["shapes"]
    for kind, tensors in weights.items():
        assert_close({name: stored[f"{kind}/{name}"].view(shapes[f"{kind}/{name}"]) for name in tensors}, tensors)


def test_a_checkpoint_of_format_1_resumes_and_one_of_a_later_format_is_refused(bench, capsys):
    unbroken = bench.train({})
    bench.train({"train.steps": 3})
    [folder] = bench.checkpoints()
    new = Checkpoint.read(folder := folder.rename(folder.with_name("new")))
    (old := folder.with_name("step-000000003")).mkdir()
    for kind, tensors in vars(SavedState.open(folder, new)).items():
        write_weights(tensors.shapes, tensors.fill, old / kind)
    shutil.copy(folder / "log.csv", old)
    meta = {key: new.meta[key] for key in ("step", "final", "position", "code")} | {"loss_scale": {}}
    meta["files"] = {str(path.relative_to(old)): file_sha256(path) for path in old.rglob("*.*")}
    (old / "checkpoint.json").write_text(json.dumps(meta | {"format_version": 99}))
    with pytest.raises(ReelmillError, match="format version 99"):
        bench.train({}, fresh=False)
    (old / "checkpoint.json").write_text(json.dumps(meta | {"format_version": 1}))
    assert_same_run(unbroken, bench.train(on("zero2", 2), fresh=False), 1e-4)
    assert "Resuming from step 3" in capsys.readouterr().out
