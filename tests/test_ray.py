"""A real Ray cluster of two nodes on loopback, with footage in a real S3 server."""

import signal
import socket
import threading

import pandas as pd
import pytest

from pipeline_lib.captioning.caption import caption_clips
from pipeline_lib.config.schema import Curate, Runtime
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.errors import ReelmillError
from pipeline_lib.footage import measurer_of, scan_project
from pipeline_lib.parallel.cluster.on_ray import has_had_gpus
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.store import Store
from pipeline_lib.utils.process_pool import Lost
from pipeline_lib.utils.ray_cluster import Driver, connect
from pipeline_lib.utils.ray_tasks import OnRay, on_workers
from tests.support.captioners import caption_server, save_tiny_qwen
from tests.support.failing import crash_on_zero, fail_on_the_second_rank
from tests.support.footage import add_clip, add_mixed_footage, add_scenes
from tests.support.projects import SMALL, STAGES, Workspace, load_project, stages_run, wait_for
from tests.support.ray_nodes import kill, ray_cluster, runs
from tests.support.s3 import s3_server
from tests.support.training import STEADY, assert_same_run

RANK = "pipeline_lib.parallel.cluster.rank"


@pytest.mark.parametrize(("address", "cause"), [("127.0.0.1:{}", "nothing answers"), ("ray://a:1", "host:port")])
def test_a_cluster_that_cannot_be_joined_is_named(tmp_path, address, cause):
    workspace = Workspace(tmp_path, SMALL | {"runtime.nodes": "ray"})
    add_clip(workspace.raw, "a.mp4", 0)
    workspace.run_stages("prepare")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variable = f"RAY_ADDRESS={address.format(closed.getsockname()[1])}"
        assert cause in workspace.run("env", variable, "python", "-m", "stages.scan", fails=True)


def test_a_node_with_other_code_or_without_the_project_is_refused(tmp_path):
    with pytest.raises(ReelmillError, match="has other code"):
        Driver(tmp_path, "another", {}).adopt()
    with pytest.raises(ReelmillError, match="does not see"):
        Driver(tmp_path / "unmounted", Driver.here().library, {}).adopt()


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(scope="module")
def nodes(s3):
    with ray_cluster() as cluster:
        yield cluster


def test_footage_in_s3_goes_through_the_graph_as_nodes_are_killed_to_the_result_of_one_process(tmp_path, s3, nodes):
    settings = SMALL | STEADY | {"curate.enabled": True, "curate.drop_static": False, "curate.split_scenes": False}
    settings |= {"train.steps": 80, "train.optimizer.lr": 1e-4, "runtime.checkpoint_every": 5}
    alone = Workspace(tmp_path / "alone", settings)
    workspace = alone.copy(tmp_path / "on ray")
    add_mixed_footage(alone.raw)
    workspace.set({"data.source": s3.upload(alone.raw, "s3://footage/clips"), "runtime.nodes": "ray"})

    # The server holds every read of a video until the second node is dead, so it dies with work in its hands.
    may_read = threading.Event()
    held = []

    def hold(method, path, start):
        if method == "GET" and not path.endswith(".txt") and "." in path:
            held.append(path)
            may_read.wait()

    def kill_while_it_reads(node, *command):
        may_read.clear()
        held.clear()
        process = workspace.start("dvc", "repro", *command)
        wait_for(lambda: len(held) >= 2, process)
        kill(node)
        may_read.set()
        return process

    def output_of(process):
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output
        assert "Traceback" not in output, output
        return output

    s3.fault = hold
    try:
        output_of(kill_while_it_reads(nodes.add(), "curate"))
        output = output_of(kill_while_it_reads(nodes.add(), "extract"))
    finally:
        may_read.set()
    assert "on 2 CPU processes on 2 Ray nodes" in output
    assert "was lost, with 1 rank" in output
    assert "and 0 texts on 1 CPU process on 1 Ray node" in output

    node = nodes.add()
    process = workspace.start("dvc", "repro")
    wait_for(lambda: workspace.saved_steps(), process)
    assert runs(node, RANK)
    kill(node)
    output = output_of(process)
    assert "On 2 CPU processes on 2 Ray nodes" in output
    assert "Resuming from step" in output
    assert {"train", "evaluate", "export", "report"} <= stages_run(output)

    alone.run_stages(*STAGES[:6], "buckets", "train")
    for name in ("files", "clips", "samples", "latents"):
        pd.testing.assert_frame_equal(*(each.table(name).drop(columns="source") for each in (workspace, alone)))
    ours, theirs = (Store(each.root / "data/store") for each in (workspace, alone))
    for kind in ("latents", "measures"):
        keys = getattr(theirs, kind).keys()
        assert getattr(ours, kind).keys() == keys
        assert all(getattr(ours, kind).read(key) == getattr(theirs, kind).read(key) for key in keys)
    assert_same_run(workspace.root / "outputs/train", alone.root / "outputs/train", 1e-4)

    s3.requests.clear()
    assert stages_run(workspace.dvc("repro")) == {"prepare", "scan", "extract"}
    assert not s3.objects_read()

    workspace.set({"train.steps": 100_000, "runtime.checkpoint_every": 100_000, "runtime.sample_every": None})
    process = workspace.start("dvc", "repro", "train")
    wait_for(lambda: workspace.logged_steps() > 82, process)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate(timeout=120)[0]
    assert workspace.saved_steps()[-1] == workspace.logged_steps()


def test_a_file_that_crashes_its_decoder_is_blamed_and_the_node_is_not(nodes):
    results = dict(on_workers(crash_on_zero, [1, 0, 2], 3, (60).__add__, OnRay(), 1))
    assert results == {0: Lost("it crashed the decoder; re-encode or remove it"), 1: 1, 2: 2}


def test_when_one_rank_fails_its_error_is_the_one_raised(tmp_path, nodes):
    node = nodes.add()
    failure = pytest.raises(ReelmillError, match=r"^the real cause$")
    with failure, claim_workers(Runtime(nodes="ray"), Store(tmp_path), most=2) as launcher:
        launcher.run(fail_on_the_second_rank, ["plain"] * 2)
    assert not runs(node, RANK)


def test_captions_from_a_server_and_from_a_model_are_those_of_one_process(tmp_path, nodes):
    def captions(name, settings):
        add_scenes(tmp_path / name / "data/raw", "a.mp4", 0, (12, 12))
        project = load_project(tmp_path / name, settings)
        clips = curate_files(scan_project(project).files, Curate(), 0, measurer_of(project, retry=False))
        return caption_clips(project, clips)["captions"].tolist()

    with caption_server() as server:
        served = {"caption.model": "some/model", "caption.url": server.url}
        for name, settings in (("served", served), ("local", {"caption.model": save_tiny_qwen(tmp_path / "qwen")})):
            alone = captions(name, settings)
            assert captions(f"{name} on ray", settings | {"runtime.nodes": "ray"}) == alone
            assert alone[0] != alone[1]


def test_a_cluster_that_loses_its_last_gpu_is_not_taken_for_one_of_cpus(tmp_path, nodes, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # Ray then believes in a GPU, which nothing here uses.
    ray, store = connect(), Store(tmp_path)
    store.create()
    assert not has_had_gpus(ray, store)
    node = nodes.add(gpus=1)
    wait_for(lambda: has_had_gpus(ray, store))
    kill(node)
    wait_for(lambda: not any(each["Alive"] and each["Resources"].get("GPU") for each in ray.nodes()))
    assert has_had_gpus(ray, store)
