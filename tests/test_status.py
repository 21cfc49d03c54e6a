"""`reelmill status` foretells what is encoded, and the footage is compared with the lock's.

test_dvc_experiments.py holds its stages and its word on training against whole runs.
"""

import threading

import pytest

from pipeline_lib.cli.main import main
from pipeline_lib.dataset.changes import compare_files
from pipeline_lib.errors import ReelmillError
from pipeline_lib.project import Project
from pipeline_lib.status import tables
from pipeline_lib.status.stages import StageStatus, describe_stages, judge_stages
from pipeline_lib.store import Store
from pipeline_lib.store.reservations import reserved
from pipeline_lib.utils.dvc_files import LockedStage
from tests.support.footage import add_clip
from tests.support.projects import SMALL, Workspace, load_project


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    settings = {
        "buckets.table": [{"resolution": 32, "frames": 5}],
        "curate.enabled": True,
        "curate.split_scenes": False,
    }
    workspace = Workspace(tmp_path_factory.mktemp("status") / "project", SMALL | settings)
    for seed in range(5):
        add_clip(workspace.raw, f"{seed}.mp4", seed)
    workspace.dvc("repro", "plan")
    workspace.run_stages("extract")
    return workspace


@pytest.fixture
def workspace(original, tmp_path, monkeypatch):
    workspace = original.copy(tmp_path / "project")
    monkeypatch.chdir(workspace.root)
    return workspace


def test_it_names_the_changes_counts_what_is_then_encoded_and_changes_no_output(workspace, capsys):
    (workspace.raw / "0.mp4").unlink()
    add_clip(workspace.raw, "1.mp4", 11, caption=(workspace.raw / "1.txt").read_text())
    (workspace.raw / "2.txt").write_text("another caption")
    for ending in ("mp4", "txt"):
        (workspace.raw / f"3.{ending}").rename(workspace.raw / f"moved.{ending}")
    add_clip(workspace.raw, "new.mp4", 12)
    add_clip(workspace.raw, "newer.mp4", 13)

    def outputs():
        paths = [*workspace.root.glob("data/*.*"), *workspace.root.glob("data/stamps/*"), workspace.root / "dvc.lock"]
        return {path: path.read_bytes() for path in paths}, workspace.held()

    before = outputs()
    main(["status"])
    said = capsys.readouterr().out
    assert outputs() == before
    assert "1 gone, 1 changed, 1 recaptioned, 2 new, 1 renamed" in said
    assert "moved.mp4: renamed from data/raw/3.mp4" in said
    assert "curate    runs: the footage has changed" in said
    assert "Encoding: 3 of 6 latents, and 3 texts." in said
    assert workspace.newly_encoded() == (3, 3)


def test_much_new_footage_is_estimated_and_not_decoded(workspace, monkeypatch, capsys):
    monkeypatch.setattr(tables, "_MAX_PIXELS", 0)
    add_clip(workspace.raw, "new.mp4", 12)
    main(["status"])
    said = capsys.readouterr().out
    assert "Encoding: about 1 of 6 latents, and 1 text. That takes 1 file whole" in said
    assert "caption   runs if the outputs of curate change" in said
    assert len(list(Store(workspace.root / "data/store").measures.keys())) == 5


def test_outside_a_project_or_with_a_broken_lock_it_says_so(workspace):
    (workspace.root / "dvc.lock").write_text("<<<<<<< HEAD\n: :")
    with pytest.raises(SystemExit, match=r"dvc\.lock cannot be read"):
        main(["status"])
    (workspace.root / "dvc.yaml").unlink()
    with pytest.raises(SystemExit, match=r"there is no dvc\.yaml"):
        main(["status"])


def test_copies_of_one_content_are_paired_one_to_one(original):
    before = original.table("files")[:2].assign(sha256="a")
    now = original.table("files")[2:].assign(sha256="a")
    assert compare_files(before, now)["kind"].tolist() == ["new", "renamed", "renamed"]
    assert compare_files(before, before).empty
    assert compare_files(before, before[:0])["kind"].tolist() == ["gone", "gone"]


def test_an_output_that_is_only_checked_out_again_reruns_nothing_after_it():
    lock = {"first": LockedStage({}, {"a": "1"}), "second": LockedStage({"a": "1"}, {"b": "2"})}
    second = StageStatus(deps={"a": "deleted"})
    restored = judge_stages({"second": second, "first": StageStatus(outs={"a": "deleted"})}, lock, {})
    assert "second  up to date\n  first   its outputs are checked out again" in describe_stages(restored)
    lost = judge_stages({"second": second, "first": StageStatus(outs={"a": "not in cache"})}, lock, {})
    assert lost["first"].reasons and lost["second"].after == ["first"]


def test_only_footage_that_was_scanned_before_may_be_absent(workspace):
    workspace.raw.rename(workspace.root / "elsewhere")
    workspace.run_stages("prepare")
    with pytest.raises(SystemExit, match="there is no folder or file"):
        workspace.run_stages("scan")
    workspace.set({"data.source": "data/row"})
    with pytest.raises(SystemExit, match="there is no folder or file"):
        workspace.run_stages("prepare")


def test_a_run_that_is_not_in_the_store_names_the_way_to_fetch_it(tmp_path):
    load_project(tmp_path)
    Workspace.at(tmp_path).set({"train.init_from": "0" * 32})
    with pytest.raises(ReelmillError, match="store push --runs"):
        Project.load(tmp_path / "params.yaml", tmp_path)


def test_runs_wait_for_each_other_only_over_items_in_common(tmp_path):
    store, events = Store(tmp_path), []

    def work(name, keys):
        with reserved(store, keys, "waiting"):
            events.append(name)

    with reserved(store, ["a", "b"], "waiting"):
        overlapping = threading.Thread(target=work, args=("overlapping", ["b", "c"]))
        overlapping.start()
        work("apart", ["d"])
        overlapping.join(0.5)
        events.append("first")
    overlapping.join()
    assert events == ["apart", "first", "overlapping"]

    (tmp_path / "locks/items-killed.keys").write_text("a")
    work("after a kill", ["a"])
    assert not list(tmp_path.glob("locks/*.keys"))
