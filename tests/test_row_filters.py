"""`data.filters`."""

import json
import operator
import tarfile

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.config.load import ParamsError
from pipeline_lib.config.rules import Rule
from pipeline_lib.errors import ReelmillError
from pipeline_lib.footage import scan_project
from tests.support.footage import add_clip
from tests.support.projects import load_project

RULES = {"data.filters": ["Aesthetic Score >= 4.5", "lang != de"]}
ROWS = pd.DataFrame(
    {
        "path": [f"{name}.mp4" for name in "abcd"],
        "caption": "a cat",
        "aesthetic_score": [4.5, 4.25, None, 10],
        "lang": ["en", "en", "en", "DE"],
    }
)
REASONS = [
    "",
    "it does not meet Aesthetic Score >= 4.5 (data.filters): it is 4.25",
    "it does not meet Aesthetic Score >= 4.5 (data.filters): it has no such value",
    "it does not meet lang != de (data.filters): it is DE",
]


@pytest.fixture
def raw(tmp_path):
    for seed, name in enumerate("abcd"):
        add_clip(tmp_path / "data/raw", f"{name}.mp4", seed, frames=24).with_suffix(".txt").unlink()
    return tmp_path / "data/raw"


def scanned(raw, settings):
    return scan_project(load_project(raw.parents[1], settings))


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: ROWS.to_csv(folder / "rows.csv", index=False),
        lambda folder: ROWS.to_csv(folder / "rows.csv", sep=";", decimal=","),
        lambda folder: ROWS.to_parquet(folder / "rows.parquet"),
        lambda folder: ROWS.to_excel(folder / "rows.xlsx"),
        lambda folder: ROWS.to_json(folder / "rows.jsonl", orient="records", lines=True),
        lambda folder: [ROWS[["path", each]].to_csv(folder / f"{each}.csv") for each in ROWS.columns[1:]],
    ],
    ids=["csv", "decimal commas", "parquet", "xlsx", "jsonl", "a manifest for each column"],
)
def test_each_drop_is_listed_with_its_rule_and_its_file_is_not_read(raw, write):
    write(raw)
    scan = scanned(raw, RULES)
    assert scan.files.reason.tolist() == REASONS
    assert (scan.files.sha256 != "").tolist() == [True, False, False, False]
    assert scan.notes["not_manifests"] == []


def test_so_do_the_values_in_the_json_beside_each_clip_of_a_shard(raw):
    with tarfile.open(raw.parent / "shard.tar", "w") as shard:
        for record in json.loads(ROWS.to_json(orient="records")):
            clip = raw / record.pop("path")
            clip.with_suffix(".json").write_text(json.dumps(record))
            for file in (clip, clip.with_suffix(".json")):
                shard.add(file, file.name)
    assert scanned(raw, RULES | {"data.source": "data/shard.tar"}).files.reason.tolist() == REASONS


def test_each_part_of_a_file_is_judged_by_its_own_row(raw):
    rows = "path,start,end,caption,score\na.mp4,0,1,one,9\na.mp4,1,2,two,1\na.mp4,2,3,three,high\nb.mp4,1,2,four,1\n"
    (raw.parent / "rows.csv").write_text(rows.replace("\na", "\nraw/a").replace("\nb", "\nraw/b"))
    scan = scanned(raw, {"data.source": "data/rows.csv", "data.filters": "score>5"})
    assert scan.files[["start", "end"]].to_numpy().tolist() == [[0, 1], [1, 2], [2, 3], [1, 2]]
    causes = [reason.partition(": ")[2] for reason in scan.files.reason]
    assert causes == ["", "it is 1", "it is high, which is no number", "it is 1"]
    assert scan.notes["uncovered_times"] == []


def test_a_rule_passes_over_a_source_without_its_column_but_some_source_must_have_it(raw, capsys):
    ROWS.to_csv(raw / "rows.csv")
    add_clip(raw.parent / "own", "e.mp4", 9)
    both = {"data.source": ["data/raw", "data/own"]}
    assert scanned(raw, RULES | both).files.reason.tolist() == [*REASONS, ""]
    assert "Rules of data.filters that do not apply to a source: 2" in capsys.readouterr().out
    with pytest.raises(ReelmillError, match=r"data\.filters has the rule esthetic > 1, but no manifest"):
        scanned(raw, both | {"data.filters": "esthetic > 1"})


@pytest.mark.parametrize("rule", ["score", "score = 5", "1 < score < 5", "score > high", "score > 4,5", "> 5", "a == "])
def test_a_rule_that_cannot_be_read_is_refused(raw, rule):
    with pytest.raises(ParamsError, match=r"data\.filters\S*: .*should"):
        scanned(raw, {"data.filters": [rule]})


@given(
    st.floats(-1e9, 1e9), st.floats(-1e9, 1e9), st.sampled_from(["lt <", "le <=", "eq ==", "ne !=", "gt >", "ge >="])
)
def test_numbers_compare_as_numbers(found, wanted, comparison):
    name, sign = comparison.split()
    assert Rule.parse(f"a score{sign} {wanted}").holds(str(found)) == getattr(operator, name)(found, wanted)


@pytest.mark.parametrize(("rule", "passing"), [("nsfw == false", ["False", "0", "0.0"]), ("nsfw != 0", ["TRUE", "1"])])
def test_true_and_false_equal_one_and_zero(rule, passing):
    assert [cell for cell in ("False", "0", "0.0", "TRUE", "1") if Rule.parse(rule).holds(cell)] == passing
