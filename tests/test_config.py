import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.config import Params, ParamsError, load_params
from pipeline_lib.config.foreign_keys import EQUIVALENTS
from pipeline_lib.config.load import flattened
from pipeline_lib.errors import ReelmillError
from pipeline_lib.project import Project
from tests.support.projects import REPOSITORY, load_project, set_params
from tests.support.reference import meanings

SHIPPED = REPOSITORY / "params.yaml"


def leaves(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key


ALL_KEYS = sorted(leaves(Params().model_dump()))


def problems(tmp_path, settings):
    with pytest.raises(ParamsError) as caught:
        load_project(tmp_path, {"data.source": "demo"} | settings)
    return dict(line.strip().split(": ", 1) for line in str(caught.value).splitlines()[1:])


def test_the_shipped_file_lists_every_key_with_a_comment_that_gives_its_default_if_the_demo_has_another_value():
    defaults = flattened(Params().model_dump())
    assert flattened(load_params(SHIPPED).model_dump()) == defaults | PRESETS["demo"]
    for key in PRESETS["demo"]:
        assert "default" in meanings()[key]
        for value in defaults[key] if isinstance(defaults[key], tuple) else [defaults[key]]:
            assert json.dumps(value).strip('"') in meanings()[key], key
    assert sorted(leaves(YAML(typ="safe").load(SHIPPED))) == ALL_KEYS
    valued = [line for line in SHIPPED.read_text().splitlines() if re.match(r"\s*\w+: *[^\s#]", line)]
    assert valued
    assert [line for line in valued if " # " not in line] == []


def test_other_trainers_names_point_to_real_keys_and_hide_none_of_ours():
    defaults = Params().model_dump()
    defaults["buckets"]["table"] = defaults["buckets"]["table"][0]
    paths = [key.split(".") for key in leaves(defaults)]
    ours = {".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}
    assert {each.key for each in EQUIVALENTS} <= ours
    theirs = [name for each in EQUIVALENTS for name in each.names.split()]
    assert len(theirs) == len(set(theirs))
    assert [name for name in theirs if any(f".{key}".endswith(f".{name}") for key in ours)] == []


@pytest.mark.parametrize("parent", ["", "train.", "runtime.", "train.optimizer.", "train.masks."])
def test_gradient_accumulation_is_pointed_to_at_any_depth(tmp_path, parent):
    key = f"{parent}gradient_accumulation_steps"
    assert problems(tmp_path, {key: 4}) == {
        key: "unknown key. Reelmill calls it train.batches_per_step, which counts micro-batches over all GPUs: "
        "accumulation steps × data-parallel GPUs"
    }


def test_another_trainers_config_gets_a_pointer_for_each_key(tmp_path):
    found = problems(
        tmp_path,
        {
            "--learning-rate": 1e-4,
            "evaluate.CFG": 5,
            "train.optimizer.type": "adamw",
            "train.network_dim": 16,
            "mask_ratios": {"image_head": 0.1},
            "buckets.table": [{"resolution": 64, "frames": 9, "train_batch_size": 2}],
        },
    )
    assert {key: re.search(r"calls it ([\w.]+)", message)[1] for key, message in found.items()} == {
        "--learning-rate": "train.optimizer.lr",
        "evaluate.CFG": "evaluate.guidance",
        "train.optimizer.type": "train.optimizer.name",
        "train.network_dim": "train.lora.rank",
        "mask_ratios": "train.masks",
        "buckets.table[0].train_batch_size": "buckets.table.batch_size",
    }


def test_all_errors_are_shown_at_once_each_with_the_nearest_valid_value(tmp_path):
    found = problems(
        tmp_path,
        {
            "train.stpes": 5,
            "train.lr": 0.1,
            "train.masks.identiy": 1,
            "runtime.plugin": "dpp",
            "runtime.processes": 0,
            "train.caption_dropout": 1.5,
            "buckets.table": [{"resolution": 64, "frames": 9, "batchsize": 2}, {"resolution": 8, "frames": 16}],
            "evaluate.height": 70,
            "data.source": "dem",
        },
    )
    assert {key: re.search(r"Nearest valid: (\S+)", message)[1] for key, message in found.items()} == {
        "train.stpes": "train.steps",
        "train.lr": "train.optimizer.lr",
        "train.masks.identiy": "identity",
        "runtime.plugin": "ddp",
        "runtime.processes": "1",
        "train.caption_dropout": "1",
        "buckets.table[0].batchsize": "buckets.table.batch_size",
        "buckets.table[1].frames": "17",
        "buckets.table[1].resolution": "16",
        "evaluate.height": "64",
        "data.source": "demo",
    }


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"train.method": "lora"}, "train.method"),
        ({"runtime.processes": 4}, "runtime.processes"),
        ({"runtime.processes": 2, "runtime.plugin": "single"}, "runtime.plugin"),
        ({"runtime.plugin": "zero2-seq"}, "runtime.plugin"),
        ({"runtime.plugin": "single", "runtime.sp_size": 2}, "runtime.plugin"),
        ({"runtime.processes": 3, "runtime.sp_size": 2}, "runtime.processes"),
        ({"runtime.processes": 8, "runtime.sp_size": 2}, "runtime.processes"),
        ({"runtime.nodes": ["-oProxyCommand=x"]}, "runtime.nodes[0]"),
        ({"train.init_ema": True}, "train.init_ema"),
        (
            {"runtime.plugin": "zero1", "train.optimizer": {"name": "prodigy", "prodigy": {"slice_p": 11}}},
            "train.optimizer.prodigy.slice_p",
        ),
        ({"export.weights": "ema", "train.ema.enabled": False}, "export.weights"),
        ({"buckets.table": [{"resolution": 32, "frames": 5}] * 2}, "buckets.table[1]"),
        ({"train.steps": True}, "train.steps"),
        ({"buckets.aspect_ratios": ["wide"]}, "buckets.aspect_ratios[0]"),
        ({"model.name": "no/such/folder"}, "model.name"),
        ({"model.name": "~no_such_user/wan"}, "model.name"),
        ({"evaluate.prompts": ["fine", None]}, "evaluate.prompts[1]"),
        ({"runtime.store": "outputs/eval"}, "runtime.store"),
        ({"runtime.store": "params.yaml"}, "runtime.store"),
        ({"model.name": "offline/model"}, "model.name"),
        # A bad value must not be followed by complaints about the default that stood in for it.
        ({"train.batches_per_step": "many", "runtime.processes": 4}, "train.batches_per_step"),
    ],
)
def test_one_mistake_gives_one_error_under_its_key(tmp_path, settings, key):
    assert list(problems(tmp_path, settings)) == [key]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("~no_such_user/raw", "no folder"),
        ([".", "./"], "same folder"),
        ("params.yaml", "is a file"),
        ("simplecache::s3://bucket", "is not a plain URL"),
    ],
)
def test_a_bad_source_is_refused(tmp_path, source, cause):
    with pytest.raises(ParamsError, match=f"data.source: .*{cause}"):
        load_project(tmp_path, {"data.source": source}).check_sources(tmp_path / "params.yaml")


def test_lora_targets_are_checked_against_the_model(tmp_path, tiny_wan):
    settings = {"model.name": tiny_wan, "train.method": "lora"}
    assert (
        "Nearest valid: to_out.0"
        in problems(tmp_path, settings | {"train.lora.targets": ["to_out"]})["train.lora.targets"]
    )
    assert load_project(tmp_path, settings | {"train.lora.targets": ["attn1.to_q", "blocks.1.ffn.net.2"]})


@pytest.mark.parametrize(
    ("change", "cause"), [({"_class_name": "FluxPipeline"}, "FluxPipeline"), ({"boundary_ratio": 0.9}, "two experts")]
)
def test_an_unsupported_checkpoint_is_refused(tmp_path, tiny_wan, change, cause):
    index = shutil.copytree(tiny_wan, tmp_path / "other") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    assert cause in problems(tmp_path, {"model.name": "other"})["model.name"]


def test_the_demos_learning_rate_draws_a_warning_on_a_pretrained_model(tmp_path, tiny_wan):
    assert "1e-05 is usual" in load_project(tmp_path, {"model.name": tiny_wan}).warnings()[0]
    assert load_project(tmp_path).warnings() == []


def test_prodigy_draws_a_warning_at_a_low_rate_and_none_at_its_own(tmp_path, tiny_wan):
    settings = {"model.name": tiny_wan, "train.optimizer.name": "prodigy"}
    assert "meant to be 1" in load_project(tmp_path, settings | {"train.optimizer.lr": 0.1}).warnings()[0]
    assert load_project(tmp_path, settings | {"train.optimizer.lr": 1}).warnings() == []


def test_a_missing_package_gives_the_line_that_installs_it(tmp_path, monkeypatch):
    for module in ("checks", "plugins"):
        monkeypatch.setattr(f"pipeline_lib.config.{module}.find_spec", lambda name: None)
    found = problems(tmp_path, {"runtime.plugin": "zero2", "train.optimizer.name": "adam8bit"})
    assert "pip install" in found["train.optimizer.name"]
    arguments = found["runtime.plugin"].partition("python -m pip install --no-deps ")[2].replace('"', "'")
    assert "colossalai" in arguments
    assert arguments in (REPOSITORY / "Makefile").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_dvc_reads_it(tmp_path, encoding):
    text = "train:\r\n  optimizer: {lr: 1e-5}\r\n  run_tag: no\r\nbuckets:\r\n  aspect_ratios:\r\n  - 16:9\r\n"
    (tmp_path / "params.yaml").write_bytes(text.encode(encoding))
    params = load_params(tmp_path / "params.yaml")
    assert (params.train.optimizer.lr, params.train.run_tag, params.buckets.aspect_ratios) == (1e-5, "no", ["16:9"])


@pytest.mark.parametrize("text", ["seed: 1\ntrain:\n\tsteps: 2\n", "seed: 1\n\nseed: 2\n"])
def test_broken_yaml_names_its_line(tmp_path, text):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(ReelmillError, match="line 3"):
        load_params(tmp_path / "params.yaml")


anything = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 99) | st.floats() | st.text("ab:1 /~.", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["frames", "name", "x"]), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from([*ALL_KEYS, *["buckets.table"] * 20]), anything, max_size=4), anything)
def test_any_values_give_params_or_a_plain_error(tmp_path_factory, settings, section):
    root = tmp_path_factory.mktemp("params")
    try:
        project = Project.load(set_params(root / "params.yaml", settings | {"preview": section}), root)
    except ParamsError as error:
        assert all(line.startswith("  ") and ": " in line for line in str(error).splitlines()[1:])
    else:
        assert Params.model_validate(project.params.model_dump()) == project.params


def test_a_text_that_looks_like_a_number_stays_as_written(tmp_path):
    (tmp_path / "params.yaml").write_text("data: {trigger: 007, default_caption: 1.10}\nevaluate: {prompts: [1e3, a]}")
    params = load_params(tmp_path / "params.yaml")
    assert (params.data.trigger, params.data.default_caption, params.evaluate.prompts) == ("007", "1.10", ["1e3", "a"])
