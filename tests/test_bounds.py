"""No params.yaml takes all memory or the stack before it is refused."""

import pytest

from pipeline_lib.config import Params, load_params
from pipeline_lib.errors import ReelmillError
from tests.support.projects import set_params

MULTIPLYING = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
DEEPENING = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} {'[' * 20}*a{n - 1}{']' * 20}\n" for n in range(1, 40))


def numbers_in(schema):
    if isinstance(schema, dict) and schema.get("type") in ("integer", "number"):
        yield schema
    elif isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from numbers_in(inner)


def test_every_number_has_an_upper_bound():
    numbers = list(numbers_in(Params.model_json_schema()))
    assert len(numbers) > 90
    assert [each for each in numbers if not each.keys() & {"maximum", "exclusiveMaximum", "enum"}] == []


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train.lora.rank", 1e8),
        ("model.scratch.ffn_dim", 1e9),
        ("evaluate.loss_timesteps", 1e9),
        ("buckets.max_windows", 1e21),
        ("buckets.table", [{"resolution": 64, "frames": 1, "batch_size": 1e20}]),
        ("train.batches_per_step", 1e8),
        ("evaluate.samples_per_prompt", 1e8),
        ("train.optimizer.lr", 10**400),
    ],
)
def test_a_number_far_past_real_use_is_refused_by_its_key(key, value, tmp_path):
    with pytest.raises(ReelmillError, match=rf"{key}.*: .{{1,16}} should be"):
        load_params(set_params(tmp_path / "params.yaml", {key: value}))


def test_a_huge_interval_still_means_never(tmp_path):
    never = dict.fromkeys(["runtime.checkpoint_every", "runtime.keep_checkpoints", "buckets.max_windows"], 10**12)
    assert load_params(set_params(tmp_path / "params.yaml", never)).buckets.max_windows == 10**12


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"seed: {'[' * 2000}{']' * 2000}", "nested over 32"),
        (DEEPENING, "nested over 32"),
        (MULTIPLYING, "over 20,000 values"),
        (f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 99}]", "over 20,000 values"),
        ("seed: &a [*a]", "inside what it stands for"),
        ("#" * 2**23, "over 4,194,304 bytes"),
    ],
    ids=["deep", "deep by aliases", "multiplying", "a long text repeated", "circular", "long"],
)
def test_yaml_that_is_too_large_is_refused(text, cause, tmp_path):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(ReelmillError, match=f"params.yaml.*{cause}"):
        load_params(tmp_path / "params.yaml")


def test_aliases_and_merges_still_work(tmp_path):
    rows = "[&row {resolution: 64, frames: 9, batch_size: 3}, {<<: *row, frames: 1}]"
    (tmp_path / "params.yaml").write_text(f"buckets: {{table: {rows}}}")
    assert [row.batch_size for row in load_params(tmp_path / "params.yaml").buckets.table] == [3, 3]


def test_a_store_in_a_bucket_is_refused_with_the_way_to_share_one(tmp_path):
    with pytest.raises(ReelmillError, match=r"runtime\.store: .* should be a folder.*reelmill store push"):
        load_params(set_params(tmp_path / "params.yaml", {"runtime.store": "s3://bucket/store"}))
