"""Never stale, never twice: the stages, judged by what the store holds. Two tests show that DVC runs them so."""

import os
import shutil

import pytest

from tests.support.footage import add_clip
from tests.support.projects import REPOSITORY, SMALL, Workspace, stages_run
from tests.support.tiny_wan import tiny_vae

ONE_BUCKET = {"buckets.table": [{"resolution": 32, "frames": 5}]}


UNDER_DVC = "repro", "extract"


def filled(root, settings, *command):
    workspace = Workspace(root, SMALL | ONE_BUCKET | settings)
    for seed in range(4):
        add_clip(workspace.raw, f"{seed}.mp4", seed, size=(48, 48))
    assert workspace.newly_encoded(*command) == (4, 5)  # The fifth text is the empty caption.
    return workspace


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return filled(tmp_path_factory.mktemp("store") / "project", {}, *UNDER_DVC)


@pytest.fixture
def workspace(original, tmp_path):
    """A moved copy, which must itself cost nothing."""
    return original.copy(tmp_path / "project")


def test_a_second_run_encodes_nothing_changes_no_byte_and_imports_no_torch(workspace):
    before, lock = workspace.held(), (workspace.root / "dvc.lock").read_bytes()
    assert workspace.newly_encoded(*UNDER_DVC) == (0, 0)
    output = workspace.run("env", "PYTHONPROFILEIMPORTTIME=1", "dvc", "repro", "extract")
    assert stages_run(output) == {"prepare", "scan", "extract"}
    assert (workspace.held(), (workspace.root / "dvc.lock").read_bytes()) == (before, lock)
    assert " pipeline_lib.extraction.tables\n" in output
    assert "Latents: encoded 0, reused 4. Texts: encoded 0, reused 5." in output
    assert " torch\n" not in output
    assert " pipeline_lib.extraction.extract\n" not in output

    # That shortcut ends when the store loses a pack.
    next(workspace.root.glob("data/store/text/*.pack")).unlink()
    assert workspace.newly_encoded() == (0, 5)


@pytest.mark.slow
def test_dvc_sees_a_change_to_the_footage_the_params_or_the_store(workspace):
    add_clip(workspace.raw, "new.mp4", 10, size=(48, 48))
    assert workspace.newly_encoded(*UNDER_DVC) == (1, 1)
    workspace.set({"buckets.table": [{"resolution": 48, "frames": 5}]})
    shutil.rmtree(workspace.root / "data/store/text")
    assert workspace.newly_encoded(*UNDER_DVC) == (5, 6)


def test_ten_new_clips_encode_ten_and_move_no_clip_out_of_training(workspace):
    trained = set(workspace.table("clips").query("split == 'train'").path)
    for seed in range(10, 20):
        add_clip(workspace.raw, f"new/{seed}.mp4", seed, caption="clip number 0")
    assert workspace.newly_encoded() == (10, 0)
    assert trained <= set(workspace.table("clips").query("split == 'train'").path)


def test_a_rename_encodes_nothing(workspace):
    before = workspace.table("latents")
    (workspace.raw / "elsewhere").mkdir()
    for suffix in (".mp4", ".txt"):
        (workspace.raw / f"0{suffix}").rename(workspace.raw / f"elsewhere/z{suffix}")
    assert workspace.newly_encoded() == (0, 0)
    assert "elsewhere/z.mp4" in set(workspace.table("latents").path)
    assert workspace.table("latents")[["sample_id", "split"]].equals(before[["sample_id", "split"]])


def test_an_edited_caption_encodes_one_text_and_a_replaced_video_only_itself(workspace):
    (workspace.raw / "1.txt").write_text("other words")
    before = workspace.table("latents").set_index("path").latent_key.sort_index()
    add_clip(workspace.raw, "2.mp4", 99, size=(48, 48), caption="clip number 2")
    assert workspace.newly_encoded() == (1, 1)
    assert list(before.index[workspace.table("latents").set_index("path").latent_key.sort_index() != before]) == [
        "2.mp4"
    ]


def test_another_resolution_reuses_no_latent_and_going_back_is_free(workspace):
    workspace.set({"buckets.table": [{"resolution": 48, "frames": 5}]})
    assert workspace.newly_encoded() == (4, 0)
    workspace.set(ONE_BUCKET)
    assert workspace.newly_encoded() == (0, 0)


def test_a_deleted_store_is_rebuilt(workspace):
    before, table = workspace.held(), (workspace.root / "data/latents.parquet").read_bytes()
    shutil.rmtree(workspace.root / "data/store")
    assert workspace.newly_encoded() == (4, 5)
    assert (workspace.held(), (workspace.root / "data/latents.parquet").read_bytes()) == (before, table)


def test_a_model_is_its_bytes_and_not_its_path(tmp_path, tiny_wan):
    model = shutil.copytree(tiny_wan, tmp_path / "wan")
    workspace = filled(tmp_path / "project", {"model.name": model})
    workspace.set({"model.name": (model := model.rename(tmp_path / "moved"))})
    assert workspace.newly_encoded() == (0, 0)

    # Another VAE under the same path, in a file of the same size and mtime.
    tiny_vae(seed=1).save_pretrained(tmp_path / "vae")
    [old], [new] = ((folder / "vae").glob("*.safetensors") for folder in (model, tmp_path))
    stat, keys = old.stat(), set(workspace.table("latents").latent_key)
    assert old.write_bytes(new.read_bytes()) == stat.st_size
    os.utime(old, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert workspace.newly_encoded() == (4, 0)
    assert not keys & set(workspace.table("latents").latent_key)


def test_a_name_beyond_the_terminals_encoding_is_still_listed(workspace):
    (workspace.raw / "海边.mp4").touch()
    assert "\\u6d77" in workspace.run("env", "PYTHONIOENCODING=ascii", "python", "-m", "stages.scan")


def test_bad_params_stop_in_prepare(workspace):
    workspace.set({"train.stpes": 1, "runtime.plugin": "dpp"})
    output = workspace.dvc("repro", fails=True)
    assert stages_run(output) == {"prepare"}
    assert "params.yaml has 2 errors" in output


def test_a_stage_refuses_params_that_prepare_has_not_seen(workspace):
    workspace.set({"curate.holdout": 0.5})
    assert "curate changed after `prepare` ran" in workspace.dvc("repro", "-s", "-f", "curate", fails=True)


def test_an_edit_to_library_code_changes_the_stamps_of_the_stages_that_run_it(workspace):
    library = shutil.copytree(REPOSITORY / "pipeline_lib", workspace.root / "pipeline_lib")

    def stamps():
        workspace.run("python", "-m", "stages.prepare")
        return {path.stem: path.read_text() for path in (workspace.root / "data/stamps").iterdir()}

    for name, users in {
        "training/trainer.py": {"train"},
        "report/page.html": {"report"},
        "media/colour.py": {"scan", "curate", "caption", "extract", "preview", "train", "evaluate", "report"},
    }.items():
        before = stamps()
        (library / name).write_text((library / name).read_text() + "\n")
        assert {stage for stage, stamp in stamps().items() if stamp != before[stage]} == users
