"""`reelmill store`, `doctor` and `check`. test_dvc_experiments.py prunes and shares a store under real DVC."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from pipeline_lib.checkpoint.folders import META, Checkpoint
from pipeline_lib.cli.main import main
from pipeline_lib.fileio import write_text
from pipeline_lib.maintenance import sync
from pipeline_lib.models.wan.model import WanDenoiser
from pipeline_lib.store import Store
from pipeline_lib.store.pack import copy_items
from pipeline_lib.tables import LATENTS, write_table
from pipeline_lib.training.trainer import Trainer
from pipeline_lib.utils.hashing import file_sha256
from tests.support.damage import room_for
from tests.support.projects import git, set_params
from tests.support.training import EVERY_MASK, Bench, assert_same_run

OTHER_BUCKETS = {"buckets.table": [{"resolution": 32, "frames": 1, "batch_size": 2}]}


@pytest.fixture(scope="module")
def untouched(tmp_path_factory, tiny_wan):
    """Not the shared bench, in whose store other tests leave their prompts."""
    return Bench.make(tmp_path_factory.mktemp("upkeep") / "project", tiny_wan)


@pytest.fixture
def own(untouched, tmp_path, monkeypatch):
    own = untouched.copy(tmp_path / "project")
    subprocess.run(["git", "init", "--quiet", own.root], check=True)
    monkeypatch.chdir(own.root)
    own.extract({})
    return own


def keys(root):
    store = Store(root / "data/store")
    return sorted(store.latents.keys() + store.text.keys())


def files(root):
    return {
        path: path.read_bytes()
        for path in (root / "data/store").rglob("*.*")
        if path.suffix != ".lock" and path.is_file()
    }


def damage(path, at=100):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_pruning_lists_first_and_then_leaves_exactly_what_is_used(own, capsys):
    own.extract(EVERY_MASK)
    with_masks = keys(own.root)
    main(["store", "prune", "--delete"])
    assert keys(own.root) == with_masks
    latents, before = own.extract(OTHER_BUCKETS), files(own.root)
    main(["store", "prune"])
    assert files(own.root) == before
    main(["store", "prune", "--delete"])
    assert len(keys(own.root)) == latents["latent_key"].nunique() + 12 < len(with_masks)
    capsys.readouterr()
    own.extract(OTHER_BUCKETS)
    assert "Latents: encoded 0, reused 11. Texts: encoded 0" in capsys.readouterr().out


def test_a_run_goes_on_unharmed_while_its_packs_are_rewritten(own, monkeypatch, capsys):
    def accumulate(*arguments):
        if not pruned:
            main(["store", "prune", "--delete", "--runs"])
            pruned.append(capsys.readouterr().out)
        return original(*arguments)

    settings, original, pruned = OTHER_BUCKETS | {"train.steps": 12}, Trainer.accumulate_gradients, []
    latents = own.extract(settings)
    expected, packs = own.train(settings, latents), set(own.root.glob("data/store/latents/*.pack"))
    monkeypatch.setattr(Trainer, "accumulate_gradients", accumulate)
    assert_same_run(expected, own.train(settings, latents))
    assert "is kept: it is running" in pruned[0]
    assert not packs <= set(own.root.glob("data/store/latents/*.pack"))
    assert "again" not in capsys.readouterr().out


def test_only_finished_runs_that_nothing_refers_to_go_and_never_their_ready_loras(own):
    def run(tag, **settings):
        before = set(own.root.glob("data/store/runs/[!.]*"))
        result = own.train(
            {"train.run_tag": tag, "runtime.checkpoint_every": 3, "seed": len(before)} | settings, fresh=False
        )
        return (set(own.root.glob("data/store/runs/[!.]*")) - before).pop(), result

    (unused, _), (unfinished, _), (named, _), (current, result) = map(run, "abcd")
    with_loras, _ = run("e", **{"train.method": "lora", "runtime.export_every": 3})
    shutil.rmtree(unfinished / "step-000000006")
    shutil.copytree(result, own.root / "outputs/train")
    damaged, _ = run("f")
    damage(damaged / "step-000000006/log.csv")
    backup = shutil.copytree(unused, unused.with_name("best"))
    # Named only by an experiment that is not the last in DVC's queue.
    git(own.root, "commit", "--allow-empty", "-m", "first")
    for settings in ({"train.init_from": named.name}, {}):
        own.project(settings)
        git(own.root, "add", "params.yaml")
        git(
            own.root,
            "update-ref",
            "--create-reflog",
            "refs/exps/celery/stash",
            git(own.root, "stash", "create").strip(),
        )
    before = own.checkpoints()
    main(["store", "prune", "--delete"])
    assert own.checkpoints() == before
    main(["store", "prune", "--delete", "--runs"])
    assert {each.parent for each in own.checkpoints()} == {unfinished, named, current, damaged, backup}
    assert not unused.exists()
    assert [each.name for each in with_loras.iterdir()] == ["loras"]


def test_a_project_that_shares_the_store_keeps_its_items_even_when_it_cannot_be_seen(own, tmp_path, capsys):
    other = own.copy(tmp_path / "other")
    subprocess.run(["git", "init", "--quiet", other.root], check=True)
    (other.root / ".dvc").mkdir()
    other.extract({"runtime.store": own.root / "data/store", "buckets.table": [{"resolution": 16, "frames": 1}]})
    both = keys(own.root)
    main(["store", "prune", "--delete"])
    other.root.rename(tmp_path / "unmounted")
    own.copy(other.root)  # Another workspace under the same path, as in a container.
    main(["store", "prune", "--delete"])
    assert keys(own.root) == both
    Path(capsys.readouterr().out.partition("If it is gone, delete ")[2].partition("\n")[0]).unlink()
    main(["store", "prune", "--delete"])
    assert len(keys(own.root)) == len(both) - 11


def test_verifying_finds_a_flipped_bit_in_an_item_and_in_a_checkpoint(own, capsys):
    own.train({})
    main(["store"])
    main(["store", "verify"])
    assert f"Intact: {len(keys(own.root))} items and 1 checkpoint." in capsys.readouterr().out
    damage(next(own.root.glob("data/store/text/*.pack")))
    damage(next(own.checkpoints()[0].glob("*.distcp")))
    with pytest.raises(SystemExit, match=r"(?s)1 damaged item.*does not match its hashes"):
        main(["store", "verify"])
    own.extract({})
    assert "Texts: encoded 1, reused 11" in capsys.readouterr().out
    main(["store", "prune", "--delete", "--runs"])
    main(["store", "verify"])
    assert not list(own.root.glob("data/store/text/*.damaged"))


@pytest.mark.parametrize("url", ["{}/x [1]", "memory://{}"])
def test_a_pushed_store_is_pulled_whole_and_nothing_is_copied_twice(own, url, tmp_path, capsys):
    unbroken, url = own.train({}), url.format(tmp_path)
    own.train({"train.steps": 3})
    with pytest.raises(SystemExit, match="holds no store"):
        main(["store", "pull", url])
    write_table(table := own.root / "data/latents.parquet", own.latents, LATENTS)
    references, held = Store(own.root / "data/store").references, keys(own.root)
    references.link(table, references.latest(own.root))
    main(["store", "push", url, "--runs"])
    shutil.rmtree(own.root / "data/store")
    main(["store", "pull", url, "--runs"])
    main(["store", "prune", "--delete"])
    assert keys(own.root) == held
    capsys.readouterr()
    for action in ("push", "pull"):
        main(["store", action, url, "--runs"])
    assert capsys.readouterr().out.count(": 0 ") == 12
    assert_same_run(unbroken, own.train({}, fresh=False))
    assert "Resuming from step 3" in capsys.readouterr().out


def test_what_was_damaged_on_the_remote_is_left_out_and_the_rest_arrives(own, tmp_path, capsys):
    own.train({})
    held, remote = keys(own.root), tmp_path / "remote"
    main(["store", "push", str(remote), "--runs"])
    damage(next(remote.glob("latents/*.pack")))
    damage(next(remote.glob("runs/*/*/*.distcp")))
    shutil.rmtree(own.root / "data/store")
    main(["store", "pull", str(remote), "--runs"])
    assert (len(keys(own.root)), own.checkpoints()) == (len(held) - 1, [])
    assert "1 more were damaged" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="nowhere://bucket cannot be opened"):
        main(["store", "push", "nowhere://me:secret@bucket"])


def test_on_a_full_disk_pruning_deletes_before_it_writes(own, capsys):
    own.train({})
    own.extract({"buckets.table": [{"resolution": 16, "frames": 1}]})
    own.extract(OTHER_BUCKETS)  # It needs a part of the first pack, and none of the second.
    packs = set(own.root.glob("data/store/latents/*.pack"))
    with room_for(10), pytest.raises(SystemExit, match=r"store/latents: .* Free some space"):
        main(["store", "prune", "--delete", "--runs"])
    assert "unused" in capsys.readouterr().out
    assert own.checkpoints() == []
    assert len(packs - set(own.root.glob("data/store/latents/*"))) == 1


def test_a_checkpoint_that_its_run_prunes_while_it_is_pushed_is_skipped(own, tmp_path, monkeypatch, capsys):
    def put_and_prune(files, path, *rest, **options):
        put_file(files, path, *rest, **options)
        if Path(path).parent == older:
            shutil.rmtree(older)

    own.train({"runtime.checkpoint_every": 3})
    older, put_file = own.checkpoints()[0], LocalFileSystem.put_file
    monkeypatch.setattr(LocalFileSystem, "put_file", put_and_prune)
    main(["store", "push", str(tmp_path / "remote"), "--runs"])
    assert ": 1 checkpoint" in capsys.readouterr().out
    assert [each.name for each in tmp_path.glob("remote/runs/*/step-*")] == ["step-000000006"]


def test_a_push_goes_on_when_the_store_is_pruned_meanwhile(own, tmp_path, monkeypatch, capsys):
    def prune_first(*arguments):
        monkeypatch.setattr(sync, "copy_items", copy_items)
        main(["store", "prune", "--delete"])
        return copy_items(*arguments)

    own.extract(OTHER_BUCKETS)
    monkeypatch.setattr(sync, "copy_items", prune_first)
    main(["store", "push", str(tmp_path / "remote/data/store")])
    assert "was pruned meanwhile" in capsys.readouterr().out
    assert set(keys(own.root)) <= set(keys(tmp_path / "remote"))


@pytest.mark.parametrize("url", ["{}/remote", "memory://format-1"])
def test_a_checkpoint_of_format_1_keeps_its_folders_even_if_it_was_once_pushed_flat(own, url, tmp_path):
    name, url = f"runs/{'a' * 32}/step-000000001", url.format(tmp_path)
    folder = own.root / "data/store" / name
    contents = {"log.csv": "grad_norm\n1\n", "weights/0.safetensors": "raw", "ema/0.safetensors": "average"}
    for file, content in contents.items():
        write_text(folder / file, content)
    hashes = {file: file_sha256(folder / file) for file in contents}
    write_text(folder / META, json.dumps({"format_version": 1, "step": 1, "loss_scale": {}, "files": hashes}))
    with fsspec.open(f"{url}/{name}/{META}", "wb") as flat:
        flat.write((folder / META).read_bytes())
    main(["store", "push", url, "--runs"])
    shutil.rmtree(folder)
    main(["store", "pull", url, "--runs"])
    assert Checkpoint.read(folder).is_sound()


def test_half_a_file_is_neither_left_by_a_push_nor_pulled(own, tmp_path):
    own.train({})
    main(["store", "push", str(remote := tmp_path / "remote")])
    with room_for(10_000), pytest.raises(SystemExit):
        main(["store", "push", str(remote), "--runs"])
    assert list(remote.rglob("*.partial")) == []
    main(["store", "push", str(remote), "--runs"])
    (next(remote.glob("runs/*/step-*")) / ".killed.partial").touch()
    own.forget()
    main(["store", "pull", str(remote), "--runs"])
    assert (own.saved_steps(), list(own.root.rglob("*.partial"))) == ([6], [])


def test_a_mistyped_bucket_is_not_made_and_an_object_is_written_once(own, monkeypatch):
    class Buckets(MemoryFileSystem):
        protocol = "s3"
        mv = None

    files = Buckets()
    files.mkdir("/bucket")
    monkeypatch.setattr("fsspec.url_to_fs", lambda url: (files, url.removeprefix("s3:/")))
    with pytest.raises(SystemExit, match="there is no bucket bukcet"):
        main(["store", "push", "s3://bukcet/store"])
    main(["store", "push", "s3://bucket/store"])
    assert len(files.glob("/bucket/store/*/*.pack")) == 2


def test_the_doctor_finds_no_fault_in_a_sound_project_and_gives_each_fault_its_fix(own, monkeypatch, capsys):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    main(["doctor"])
    assert "0.5.0, and it imports" in capsys.readouterr().out

    damage(next(own.root.glob("data/store/text/*.pack")), at=-1)
    set_params(own.root / "params.yaml", {"train.stpes": 1})
    monkeypatch.setenv("PATH", "")
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.29.0" if name == "diffusers" else version(name))
    with pytest.raises(SystemExit, match="5 faults"):
        main(["doctor"])
    said = capsys.readouterr().out
    for fix in ('pip install "diffusers', "activate the environment", "install git", "train.steps", "store verify"):
        assert fix in said


@pytest.mark.parametrize("name", ["wan2.1-i2v", "wan2.2-5b", "wan2.2-high", "cog-5b", "cog-1.5-i2v"])
def test_checking_a_model_finds_it_equal_to_stock(zoo, name, capsys):
    with torch.compiler.set_stance("force_eager"):
        main(["check", str(zoo.folder(name))])
    assert capsys.readouterr().out.count("  ok\n") == 4


def test_checking_finds_a_transformer_that_is_fed_wrongly(tiny_wan, monkeypatch):
    forward = WanDenoiser.forward
    monkeypatch.setattr(WanDenoiser, "forward", lambda self, x: forward(self, replace(x, timestep=x.timestep / 1000)))
    with torch.compiler.set_stance("force_eager"), pytest.raises(SystemExit, match="error: video: more than"):
        main(["check", str(tiny_wan)])


def test_a_reader_that_leaves_early_causes_no_traceback(own):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "pipeline_lib.cli", "store"], stdout=writing, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
