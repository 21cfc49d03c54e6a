"""`train.loss` and the section `custom`."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.config import Params, ParamsError
from pipeline_lib.errors import ReelmillError
from pipeline_lib.stamps import stamp_of
from pipeline_lib.tables import usable_rows
from pipeline_lib.training.run_key import RunKey
from pipeline_lib.utils.user_code import UserCode
from tests.support.projects import REPOSITORY
from tests.support.training import assert_same_run, log_of, on

LOSSES = """
import torch
from helpers.weights import FACTOR

def mse(model, batch, custom):
    return batch.mean((model(batch.inputs)["video"] - batch.target["video"]) ** 2)

def scaled(model, batch, custom):
    return FACTOR * custom["more"]["factor"] * mse(model, batch, custom).mean()

def demanding(model, batch, custom):
    # Two passes with gradients and one without, and random numbers of its own.
    with torch.no_grad():
        teacher = model(batch.inputs)["video"]
    jitter = torch.stack([torch.randn(batch.clean.shape[1:], generator=each) for each in batch.generators])
    return mse(model, batch, custom) + batch.mean((model(batch.inputs)["video"] - teacher - jitter).square())

def per_element(model, batch, custom):
    return (model(batch.inputs)["video"] - batch.target["video"]) ** 2

def constant(model, batch, custom):
    return batch.sigma

def too_few(model, batch): ...
"""


@pytest.fixture
def own(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    own = bench.copy(tmp_path / "project")
    (own.root / "mine.py").write_text(LOSSES)
    (own.root / "helpers").mkdir()
    (own.root / "helpers/weights.py").write_text("from .base import FACTOR\n")
    (own.root / "helpers/base.py").write_text("FACTOR = 2\n")
    return own


def test_it_replaces_the_loss_and_reads_custom_and_an_edit_to_either_trains_again(own, capsys):
    plain = own.train({})
    assert_same_run(plain, own.train({"train.loss": "mine:mse"}))

    settings = {"train.loss": "mine:scaled", "custom.more.factor": 3, "runtime.evaluate_every": 3}

    def first_loss(changes):
        return log_of(own.train(settings | changes, fresh=False)).loss[0] / log_of(plain).loss[0]

    assert first_loss({}) == pytest.approx(6)
    assert max(own.scores().values()) < 2 * log_of(plain).loss.max()  # Validation keeps the built-in loss.
    capsys.readouterr()
    assert first_loss({"custom.more.factor": 4}) == pytest.approx(8)
    assert "Starting afresh, because of custom.more.factor (3 → 4)." in capsys.readouterr().out
    (own.root / "helpers/base.py").write_text("FACTOR = 5\n")
    assert first_loss({}) == pytest.approx(15)
    assert "Starting afresh, because of the code of train.loss." in capsys.readouterr().out
    (own.root / "unrelated.py").write_text("")
    first_loss({})
    assert "This run is already at step 6" in capsys.readouterr().out


def test_only_the_stamps_of_training_and_export_follow_them(own):
    def stamps(settings):
        project = own.project({"train.loss": "mine:mse"} | settings)
        return {stage: stamp_of(project, REPOSITORY / "stages", stage) for stage in ("extract", "train", "export")}

    before, swept = stamps({}), stamps({"custom.a": 1})
    (own.root / "mine.py").write_text(LOSSES + "# an edit\n")
    for after, changed in ((swept, {"train", "export"}), (stamps({}), {"train"})):
        assert {stage for stage in before if before[stage] != after[stage]} == changed


@pytest.mark.slow
@pytest.mark.parametrize("layout", [("ddp", 2, 1), ("zero1", 2, 1), ("zero2", 2, 1), ("fsdp2", 4, 2)], ids=str)
def test_it_trains_the_same_under_every_plugin(own, layout):
    settings = {"train.loss": "mine:demanding"}
    assert_same_run(own.train(settings), own.train(settings | on(*layout) | {"runtime.max_batch": 1}), 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.loss": "mine.py:mse"}, "should be module:function"),
        ({"train.loss": "mse"}, "should be module:function"),
        ({"train.loss": "min:mse"}, r"there is no .*min\.py, and no installed module min"),
        ({"train.loss": "mine:scale"}, "has no function scale. Nearest valid: mine:scaled"),
        ({"train.loss": "broken:loss"}, r"broken\.py, line 2: .* Correct the Python"),
        ({"custom": [1]}, "custom: .* should be a group"),
        ({"custom": {"a.b": 1}}, "no dot in a key"),
    ],
)
def test_what_can_be_seen_without_running_it_is_an_error_of_the_params(own, settings, message):
    (own.root / "broken.py").write_text("import torch\ndef loss(:\n")
    with pytest.raises(ParamsError, match=message):
        own.project(settings)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("mine:scaled", r"failed at .*mine\.py, line 9: KeyError: 'more'. If that is a key of `custom`"),
        ("mine:per_element", r"returned a tensor of \[\d, 16, .* one loss for each sample"),
        ("mine:constant", "has no gradient"),
        ("mine:too_few", r"a function of \(model, batch, custom\)"),
        ("lacking:loss", r"cannot be imported at .*lacking\.py, line 1: ModuleNotFoundError"),
    ],
)
def test_a_fault_in_it_is_told_by_file_and_line(own, loss, message):
    (own.root / "lacking.py").write_text("from no_such_package import loss\n")
    with pytest.raises(ReelmillError, match=message):
        own.train({"train.loss": loss})


def test_code_that_changes_after_its_key_was_made_is_not_run(own):
    code = UserCode.find("mine", [own.root])
    assert set(code.files) == {"mine", "helpers.weights", "helpers.base"}
    (own.root / "helpers/base.py").write_bytes(b"FACTOR = 2\r\n")
    assert code.load().FACTOR == 2
    (own.root / "helpers/base.py").write_text("FACTOR = 3\n")
    with pytest.raises(ReelmillError, match="has just changed"):
        code.load()


def test_an_experiments_copy_goes_before_the_workspace_which_fills_its_gaps(own, tmp_path, monkeypatch):
    (copy := tmp_path / "copy").mkdir()
    (copy / "mine.py").write_text("from helpers.weights import FACTOR\nQUEUED = FACTOR\n")
    monkeypatch.syspath_prepend(copy)  # as `python -m` does
    assert UserCode.find("mine", [copy, own.root]).load().QUEUED == 2


def test_a_module_that_another_hides_is_refused(own):
    (own.root / "statistics.py").write_text("")
    with pytest.raises(ReelmillError, match="hidden by another module named statistics"):
        UserCode.find("statistics", [own.root]).load()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from("abc"), VALUES, min_size=1, max_size=3), VALUES)
def test_any_section_is_in_the_key_whatever_its_order(bench, section, extra):
    project, rows = bench.project({}), usable_rows(bench.latents, "train")

    def key(custom):
        params = Params.model_validate(project.params.model_dump() | {"custom": custom})
        return RunKey.of(type(project)(params, project.root, project.model), rows, bench.identity).key

    assert key(section) == key(dict(reversed(section.items())))
    assert len({key({}), key(section), key(section | {"d": extra})}) == 3
