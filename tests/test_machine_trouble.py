"""A machine that sleeps, starves or flips bits costs time, and never a file or a right result."""

import errno
import os
import re
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import av
import numpy as np
import pytest
from dvc.lock import LockError
from dvc.repo import Repo

from pipeline_lib.cli.main import main
from pipeline_lib.dataset import frame_analysis, measurer, probe_cache
from pipeline_lib.dataset import probe as probing
from pipeline_lib.dataset.scan import scan_sources
from pipeline_lib.errors import ReelmillError, explain_os_error
from pipeline_lib.extraction import decode
from pipeline_lib.fileio import write_text
from pipeline_lib.maintenance import doctor
from pipeline_lib.media import probe
from pipeline_lib.parallel.devices import lease
from pipeline_lib.project import Project
from pipeline_lib.store import Store
from pipeline_lib.store.file_cache import FileCache
from pipeline_lib.training.summary import _last_rows
from pipeline_lib.training.trackers import WeightsAndBiases
from pipeline_lib.utils import process_pool
from pipeline_lib.utils.hashing import digest
from tests.support import decoders
from tests.support.damage import flipped, room_for
from tests.support.footage import add_clip
from tests.support.projects import SMALL, Workspace, load_project

TROUBLED = ("crashes", "hangs", "killed", "sleeps once", "starves")
PASSING = {"hangs": "reading it did not end", "killed": "its decoder was killed", "starves": "there was not enough"}


def footage(root, names):
    for seed, name in enumerate(names):
        add_clip(root / "data/raw", f"{name}.mp4", seed)
    time.sleep(0.03)  # A file that has only just been written is not remembered.


def scanned(project, retry=False):
    files = scan_sources(project.sources, project.store, project.params.data, 1, [], retry).files
    return files[files["path"].str.endswith(".mp4")]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["scan", "curate", "extract"])
def test_only_a_crash_is_remembered_and_the_rest_is_tried_again(stage, tmp_path, monkeypatch):
    curation = {"curate.enabled": stage == "curate", "curate.holdout": 0}
    workspace = Workspace(tmp_path / "project", SMALL | curation)
    footage(workspace.root, ("good", *TROUBLED))
    module, work, stand_in, limit, table = {
        "scan": (probing, "_probe_one", decoders.troubled_probe, (probing, "probing_seconds"), "files"),
        "curate": (frame_analysis, "measure_scanned", decoders.troubled_measure, (measurer, "_seconds"), "clips"),
        "extract": (decode, "_decode", decoders.troubled_decode, (decode, "_seconds"), "latents"),
    }[stage]
    stages = ["prepare", "scan", "curate", "caption", "plan", "extract"]

    def seconds(job):
        is_first_sleep = "sleeps once" in str(job) and not any(workspace.raw.glob("*.slept"))
        return 0.5 if "hangs" in str(job) else 3 if is_first_sleep else 600

    def reasons():
        workspace.run_stages(*stages[: stages.index(stage) + 1])
        rows = workspace.table(table)
        return {row.path[:-4]: row.reason for row in rows.itertuples() if row.reason and row.path.endswith(".mp4")}

    with monkeypatch.context() as trouble:
        trouble.setattr(module, work, stand_in)
        trouble.setattr(*limit, seconds)
        found = reasons()
    assert found.keys() == {"crashes", *PASSING}
    assert all(words in found[name] for name, words in PASSING.items())
    [(name, reason)] = reasons().items()
    assert (name, "it crashed the decoder" in reason) == ("crashes", True)


def test_running_out_of_memory_while_a_video_opens_is_not_called_damage(tmp_path, monkeypatch):
    def starve(*arguments, **options):
        raise av.error.MemoryError(errno.ENOMEM, "Cannot allocate memory")

    path = add_clip(tmp_path, "a.mp4", 0)
    monkeypatch.setattr(av, "open", starve)
    with pytest.raises(MemoryError):
        probe(path)


def test_retry_failed_reads_every_rejected_file_again(tmp_path, capsys):
    (tmp_path / "data/raw").mkdir(parents=True)
    (tmp_path / "data/raw/bad.mp4").write_text("no video")
    footage(tmp_path, ["good"])
    for retry, read in [(False, 2), (False, 0), (True, 1)]:
        scanned(load_project(tmp_path), retry)
        assert f"({read} read" in capsys.readouterr().out


def test_no_flipped_bit_in_the_probes_is_believed(tmp_path):
    footage(tmp_path, ["a", "b"])
    expected = scanned(project := load_project(tmp_path))
    [cache] = tmp_path.glob("data/store/files/probes-*/*.parquet")
    sound = cache.read_bytes()

    def cached_rows():
        return [len(batch) for batch in probe_cache.Probes(project.store, tmp_path / "data/raw")._cached()]

    assert cached_rows() == [2]
    for bit in np.random.default_rng(0).integers(8 * len(sound), size=300):
        cache.write_bytes(flipped(sound, bit))
        assert cached_rows() == []
    assert scanned(project).equals(expected)
    assert cached_rows() == [2] and len(list(cache.parent.iterdir())) == 1


def test_no_flipped_bit_in_the_hashes_of_weights_is_believed(tmp_path):
    cache = FileCache(path := tmp_path / "cache.json")
    cache.put("weights", "1:2", "abc")
    cache.save()
    sound = path.read_bytes()
    assert FileCache(path).get("weights", "1:2") == "abc"
    for bit in range(8 * len(sound)):
        path.write_bytes(flipped(sound, bit))
        assert FileCache(path).get("weights", "1:2") in (None, "abc")


def test_a_damaged_key_set_stops_pruning_and_is_not_read_as_other_keys(tmp_path):
    references = Store(tmp_path).references
    references.claim(tmp_path, [digest("a")])
    [path] = references.folder.glob("*.npy")
    path.write_bytes(flipped(path.read_bytes(), 8 * path.stat().st_size - 8))
    with pytest.raises(ReelmillError, match=f"{path.name} is damaged"):
        list(references.keys(references.key_sets()))


@pytest.mark.parametrize("is_silent", [False, True], ids=["by a write", "by the disk itself"])
def test_a_pack_whose_index_is_damaged_in_place_is_encoded_again(is_silent, tmp_path, monkeypatch):
    workspace = Workspace(tmp_path / "project", SMALL | {"curate.holdout": 0})
    footage(workspace.root, ["a"])
    if is_silent:
        monkeypatch.setattr("pipeline_lib.extraction.tables.stat_signature", lambda stat: stat.st_size)
    latents, _ = workspace.newly_encoded()
    [pack] = workspace.root.glob("data/store/latents/*.pack")
    pack.write_bytes(flipped(pack.read_bytes(), 8 * (pack.stat().st_size - 40)))
    if is_silent:
        monkeypatch.chdir(workspace.root)
        with pytest.raises(SystemExit, match="damaged index"):
            main(["store", "verify"])
    assert workspace.newly_encoded() == (latents, 0) != (0, 0)


def test_a_line_of_a_log_that_was_cut_anywhere_is_skipped(tmp_path):
    names = ["step", "sample_id", "sigma", "loss"]
    line = f"2,{2**64 - 1},0.5000,-1.5e-05"
    cut = [line[:length] for length in range(len(line))] + ["\0" * 9 + line]
    (path := tmp_path / "losses-0.csv").write_text("\n".join([",".join(names), *cut, line, "3,1,1.0000,nan", ""]))
    rows = _last_rows([path], names, steps=3)
    # A loss that is still a number cannot be told from a whole one.
    assert rows["loss"].tolist() == pytest.approx([-1, -1.5, -1.5, -1.5e-05, np.nan], nan_ok=True)


def test_a_full_disk_is_named(tmp_path):
    def fill_a_pack():
        with Store(tmp_path).latents.writer({}) as writer:
            writer.add(digest("a"), bytes(10**5))

    for write, place in [(lambda: write_text(tmp_path / "a.json", "a" * 99), "a.json"), (fill_a_pack, "latents")]:
        with room_for(10), pytest.raises(OSError) as caught:
            write()
        assert explain_os_error(caught.value).startswith(f"{tmp_path / place}: ")


def test_without_shared_memory_for_the_decoders_locks_it_says_so(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("_multiprocessing.SemLock", refuse)
    with pytest.raises(ReelmillError, match=r"Read-only file system.*/dev/shm"):
        next(process_pool.isolated(abs, [1], abs, workers=1, ahead=1))


def refuse_flock(monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, "no flock here")

    monkeypatch.setattr("fcntl.flock", refuse)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_whatever_takes_a_lock_names_the_cure(code, tmp_path, monkeypatch):
    store = load_project(tmp_path).store
    refuse_flock(monkeypatch, code)
    with pytest.raises(ReelmillError, match=r"without flock.* runtime\.store"), store.references.locked():
        pass
    with pytest.raises(ReelmillError, match=r"without flock.* TMPDIR"), lease(["a"], 1, 1, tmp_path / "gpus"):
        pass


def test_without_flock_the_doctors_cure_lets_dvc_take_its_lock(tmp_path, monkeypatch):
    def faults():
        return [each for each in doctor._project(root) if each.level == "FAULT"]

    def take_lock():
        with Repo(str(root)) as repo, repo.lock:
            pass

    root = tmp_path / "a project"
    Repo.init(str(root), no_scm=True).close()
    load_project(root, {"data.source": "demo"})
    take_lock()
    assert faults() == []

    refuse_flock(monkeypatch, errno.ENOLCK)
    monkeypatch.setattr("dvc.lock.DEFAULT_TIMEOUT", 0.1)
    of_dvc, of_store = faults()
    assert re.fullmatch(r"dvc config core.hardlink_lock true && rm -f .*/\.dvc/tmp/lock.*", of_dvc.fix)
    assert "runtime.store" in of_store.fix

    write_text(root / ".dvc/config.local", "[core]\nhardlink_lock = true\n")  # Half of the cure.
    with pytest.raises(LockError):
        take_lock()
    subprocess.run(faults()[0].fix.removeprefix("while no DVC runs, "), shell=True, check=True)
    take_lock()
    assert faults() == [of_store]


def test_weights_and_biases_goes_offline_when_its_server_does_not_answer(tmp_path, monkeypatch, capsys):
    import wandb

    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        variables = {"MODE": "online", "BASE_URL": address, "API_KEY": "0" * 40, "INIT_TIMEOUT": "1"}
        for name, value in (variables | {"ERROR_REPORTING": "false"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        wandb.teardown()
        try:
            logger = WeightsAndBiases(SimpleNamespace(run_folder=tmp_path, labels={"settings": {}}))
            logger.numbers(1, {"a loss": 0.5})
            logger.close()
        finally:
            wandb.teardown()
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"a loss" in record.read_bytes()
    assert f"wandb sync {record.parent}" in capsys.readouterr().out


def test_a_project_whose_path_is_not_utf_8_is_told_to_rename_it(tmp_path):
    root = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(SystemExit, match=r"caf\\xe9 is not valid UTF-8.*Rename"):
        main(["init", str(root)])
    assert not any(tmp_path.iterdir())
    with pytest.raises(ReelmillError, match="is not valid UTF-8"):
        Project.load(root / "params.yaml", root)


def test_a_decoder_that_is_stopped_as_it_starts_prints_no_traceback():
    script = (
        "import signal; from pipeline_lib import lifetime; from pipeline_lib.utils import process_pool\n"
        "lifetime.stop_with = lambda pid: signal.raise_signal(signal.SIGTERM)\n"
        "lifetime.starter_pid = lambda: 1\n"
        "process_pool._start_worker()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")
