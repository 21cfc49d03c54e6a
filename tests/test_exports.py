"""The model card, and exports of a run's earlier steps."""

import re
import shutil

import pytest
from ruamel.yaml import YAML
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline_lib.cli.main import main
from pipeline_lib.config import Params
from pipeline_lib.export import export
from pipeline_lib.media import probe
from pipeline_lib.tables import LATENTS, data_summary, write_table
from tests.support.projects import set_params
from tests.support.training import LORA, on

LORA_FILE = "pytorch_lora_weights.safetensors"
HOSTILE = "``` <script>\n# 'x' $(id)"


def test_the_card_gives_the_base_the_params_and_the_data_and_users_text_stays_text(bench):
    settings = LORA | {"data.trigger": HOSTILE, "train.masks.v2v_head": 0.5}
    trained = bench.train(settings)
    card = (bench.export(settings, trained) / "README.md").read_text()
    _, front, body = card.split("---\n", 2)
    assert YAML().load(front)["instance_prompt"] == HOSTILE
    blocks = {language: text for _, language, text in re.findall(r"^(`{3,})(\w+)\n(.*?)\n\1$", body, re.M | re.S)}
    recorded, params = (
        Params.model_validate(YAML(typ="safe", pure=True).load(blocks["yaml"])),
        bench.project(settings).params,
    )
    assert recorded.model_dump(exclude={"evaluate", "preview"}) == params.model_dump(exclude={"evaluate", "preview"})
    compile(blocks["python"], "card", "exec")
    assert "<script>" not in re.sub(r"(`+).*?(?<!`)\1(?!`)", "", body, flags=re.S)
    files = bench.latents.query("split == 'train'").path.nunique()
    assert all(text in body for text in (f"# A LoRA of `{bench.model}`", f"Files trained on: {files}.", "| 9 | 32 |"))

    export(bench.project(settings), bench.identity, trained / "weights", folder := bench.folder())
    assert "## Data" not in (folder / "README.md").read_text()


@pytest.mark.parametrize("runtime", [on("single", 1), on("fsdp2", 2)], ids=["single", "fsdp2"])
def test_ready_loras_outlast_their_checkpoints_and_equal_an_export(bench, runtime):
    exported = bench.export(LORA | {"train.steps": 2}, bench.train(LORA | {"train.steps": 2}))
    bench.train(LORA | runtime | {"runtime.export_every": 2, "runtime.keep_checkpoints": 1, "train.steps": 7})
    assert bench.saved_steps() == [7]
    ready = sorted(bench.root.glob("data/store/runs/*/loras/step-*"))
    assert [path.stem[13:] for path in ready] == ["2-comfyui", "2", "4-comfyui", "4", "6-comfyui", "6"]
    for path, name in zip(ready, ("comfyui/lora.safetensors", LORA_FILE), strict=False):
        assert_close(load_file(path), load_file(exported / name), atol=1e-4, rtol=0)
    main(["generate", "a cat", "--model", str(ready[1]), "--steps=1", "-o", str(made := bench.folder() / "a.mp4")])
    assert probe(made).frames > 1


def test_the_most_trained_shape_comes_first(bench):
    def first_shape(keep_prob):
        rows = bench.latents[bench.latents.groupby("sample_id").choice.transform("max") > 0]
        shapes = data_summary(rows.assign(keep_prob=rows.keep_prob.where(rows.choice > 0, keep_prob)))["shapes"]
        assert sum(each[3] for each in shapes) == pytest.approx(rows.query("split == 'train'").sample_id.nunique())
        return shapes[0][0]

    assert (first_shape(0.9), first_shape(0.1)) == (9, 5)


def test_any_kept_checkpoint_is_exported_under_its_own_params(bench, tmp_path, monkeypatch):
    bench = bench.copy(tmp_path / "project")
    settings = LORA | {"model.name": shutil.copytree(bench.model, tmp_path / "base")}
    expected = bench.export(settings | {"train.steps": 2}, bench.train(settings | {"train.steps": 2}))
    bench.train(settings | {"runtime.checkpoint_every": 2, "runtime.keep_checkpoints": 3})
    run = bench.checkpoints()[0].parent.name
    bench.train({"train.steps": 1}, fresh=False)
    monkeypatch.chdir(bench.root)

    # Without a run's name, that of the params, though another was trained since.
    write_table(bench.root / "data/latents.parquet", bench.latents, LATENTS)
    bench.identity.write(bench.root / "data/model.json")
    bench.project(settings)
    main(["export"])
    assert (bench.root / f"outputs/exports/{run[:8]}-6-ema/{LORA_FILE}").is_file()
    assert bench.project(settings | {"train.init_from": f"outputs/exports/{run[:8]}-6-ema"}).init_from.lora_file
    (tmp_path / "base").rename(tmp_path / "moved")
    set_params(bench.root / "params.yaml", {"model.name": "scratch", "train.method": "full"})
    for arguments, message in [
        ([run[:8], "--step", "3"], "Those that it kept: 2, 4, 6"),
        (["nothing"], "no run with a checkpoint"),
        ([run], "have changed or are gone"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["export", *arguments])
    set_params(bench.root / "params.yaml", {"model.name": tmp_path / "moved"})
    with pytest.raises(SystemExit, match="not an empty folder"):
        main(["export", run, "-o", "data"])
    main(["export", run, "--step", "2", "--merged", "-o", "second"])
    assert_close(load_file(f"second/{LORA_FILE}"), load_file(expected / LORA_FILE), atol=0, rtol=0)
    card = (bench.root / "second/README.md").read_text()
    assert all(text in card for text in ("for 2 steps", "alpha: 6", "Files trained on", "`merged/transformer`"))
