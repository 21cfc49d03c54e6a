import re

from pipeline_lib.config import load_params
from tests.support.projects import REPOSITORY


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_wan_params_are_valid(tmp_path):
    (tmp_path / "params.yaml").write_text(first_block("your-footage.md", "yaml"))
    assert load_params(tmp_path / "params.yaml").train.method == "lora"


def test_the_sampler_example_runs():
    names = {}
    exec(first_block("library.md", "python"), names)
    assert names["state"]["offset"] == 1
