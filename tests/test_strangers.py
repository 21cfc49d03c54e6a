"""What comes from a colleague runs no code, and reaches nothing outside the store. What goes to one can be read."""

import os
import pickle
import shutil
import stat

import pytest
import torch
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING, Metadata

from pipeline_lib.checkpoint.dcp import read_shard_index
from pipeline_lib.checkpoint.folders import META, Checkpoint
from pipeline_lib.cli.main import main
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json, write_json
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.store import Store
from pipeline_lib.utils.hashing import digest, file_sha256
from tests.support.projects import load_project
from tests.support.training import METHODS


@pytest.fixture
def own(bench, tmp_path, monkeypatch):
    own = bench.copy(tmp_path / "project")
    own.train({"train.steps": 2})
    monkeypatch.chdir(own.root)
    return own


def vouch_for(checkpoint, name):
    """Whoever can change a checkpoint's files can mend its hashes too."""
    meta = read_json(checkpoint / META)
    del meta["checksum"]
    meta["files"][name] = file_sha256(checkpoint / name)
    write_json(checkpoint / META, meta | {"checksum": digest(meta)})


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_checkpoints_index_runs_no_code(own, tmp_path):
    [checkpoint] = own.checkpoints()
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Calls(os.mkdir, str(tmp_path / "ran"))))
    vouch_for(checkpoint, ".metadata")
    for settings in ({"train.steps": 3}, {"train.init_from": checkpoint}):
        with pytest.raises(ReelmillError, match=r"\.metadata is not a checkpoint's index: it names \w+\.mkdir"):
            own.train(settings, fresh=False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["torch\nload", "torch\nos.system", "pathlib\nPosixPath.unlink", "builtins\neval"])
def test_nor_does_it_reach_code_through_a_module_that_it_may_name(name, tmp_path):
    (tmp_path / ".metadata").write_bytes(b"\x80\x04c" + name.encode() + b"\n.")
    with pytest.raises(ReelmillError, match="it names"):
        read_shard_index(tmp_path)


def test_nor_does_it_change_the_classes_that_it_may_name(tmp_path):
    sets_an_attribute = b"N}Vplanted\nI1\ns\x86b."
    (tmp_path / ".metadata").write_bytes(f"c{Metadata.__module__}\nMetadata\n".encode() + sets_an_attribute)
    with pytest.raises(ReelmillError):
        read_shard_index(tmp_path)
    assert not hasattr(Metadata, "planted")


def test_an_enum_that_is_pickled_by_name_is_read_and_no_other_attribute(own, monkeypatch):
    [checkpoint] = own.checkpoints()
    index = pickle.loads((checkpoint / ".metadata").read_bytes())
    monkeypatch.setattr(_MEM_FORMAT_ENCODING, "__reduce_ex__", lambda self, _: (getattr, (type(self), self.name)))
    (checkpoint / ".metadata").write_bytes(pickle.dumps(index))
    assert read_shard_index(checkpoint).storage_data.keys() == index.storage_data.keys()
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Calls(getattr, Metadata, "__init__")))
    with pytest.raises(ReelmillError, match="index: '__init__'"):
        read_shard_index(checkpoint)


def test_nor_does_it_name_a_shard_elsewhere(own):
    [checkpoint] = own.checkpoints()
    index = pickle.loads((checkpoint / ".metadata").read_bytes())
    next(iter(index.storage_data.values())).relative_path = "../__0_0.distcp"
    (checkpoint / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(ReelmillError, match="no shard"):
        read_shard_index(checkpoint)


@pytest.mark.parametrize(("role", "name"), [("text_encoder", "pytorch_model"), ("vae", "diffusion_pytorch_model")])
def test_a_models_bin_file_runs_no_code_and_whatever_it_holds_gets_a_message(tiny_wan, tmp_path, role, name):
    model = shutil.copytree(tiny_wan, tmp_path / "wan")
    next((model / role).glob("*.safetensors")).unlink()
    (file := model / role / f"{name}.bin").touch()
    family = open_family(load_project(tmp_path, {"model.name": model}).model)
    load = family.vae if role == "vae" else family.text_encoder
    with pytest.raises(ReelmillError, match=f"{role} cannot be loaded: its .bin file"):
        load(CPU, torch.float32)
    for content, message in [
        ({"weight": Calls(os.mkdir, str(tmp_path / "ran"))}, "could run code. None was run"),
        (7, "cannot be read as its weights"),
    ]:
        torch.save(content, file)
        with pytest.raises(ReelmillError, match=f"{role} cannot be loaded: its .bin file .*{message}"):
            load(CPU, torch.float32)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["{}/private.txt", "../../../../../../private.txt"])
def test_a_checkpoint_that_lists_a_file_outside_it_is_not_pushed(own, name, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    [checkpoint] = own.checkpoints()
    vouch_for(checkpoint, name.format(tmp_path))
    assert Checkpoint.read(checkpoint) is None
    main(["store", "push", str(tmp_path / "remote"), "--runs"])
    assert list((tmp_path / "remote").rglob("private.txt")) == []


def test_a_link_in_a_remote_store_is_not_followed(own, tmp_path):
    main(["store", "push", str(remote := tmp_path / "remote"), "--runs"])
    (tmp_path / "private.txt").write_text("private")
    [record] = remote.glob("runs/*/run.json")
    record.unlink()
    record.symlink_to(tmp_path / "private.txt")
    own.forget()
    main(["store", "pull", str(remote), "--runs"])
    assert own.saved_steps() == [2]
    assert list(own.root.glob("data/store/runs/*/run.json")) == []


def test_a_reference_cannot_name_a_place_outside_the_store(tmp_path):
    references, outside = Store(tmp_path / "store").references, str(tmp_path / "outside")
    references.claim(tmp_path, [digest("a")])
    (tmp_path / "outside.npy").touch()
    assert not references.claim_again(tmp_path, outside)
    [record] = references.folder.glob("*.json")
    write_json(record, read_json(record) | {"claim": outside})
    with pytest.raises(ReelmillError, match="is damaged"):
        references.add(tmp_path, [digest("b")])


@pytest.mark.parametrize(**METHODS)
def test_every_file_of_weights_has_the_mode_that_the_umask_gives(bench, method):
    before = os.umask(0o027)
    try:
        trained = bench.train(method | {"train.steps": 1})
        exported = bench.export(method | {"train.steps": 1}, trained)
    finally:
        os.umask(before)
    for folder in (trained, exported):
        assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*.safetensors")} == {0o640}
