"""How a checkpoint is found and loaded."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipeline_lib.config import ParamsError
from pipeline_lib.dataset.curate import curate
from pipeline_lib.dataset.scan import scan
from pipeline_lib.errors import ReelmillError, plain_errors
from pipeline_lib.extraction.extract import extract
from pipeline_lib.fileio import read_json
from pipeline_lib.models.identity import identify
from pipeline_lib.models.registry import open_family
from pipeline_lib.sampling.plan import plan_samples
from pipeline_lib.sampling.shapes import Grid
from pipeline_lib.stamps import write_stamps
from tests.support import comfyui
from tests.support.footage import add_clip
from tests.support.hub import local_hub
from tests.support.projects import REPOSITORY, load_project
from tests.support.tiny_wan import save_tiny_wan
from tests.support.training import wan_inputs

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def project(tiny_wan, tmp_path_factory):
    return load_project(tmp_path_factory.mktemp("loading"), {"model.name": tiny_wan, "train.method": "lora"})


def test_in_bf16_the_adapters_and_the_time_embedding_stay_in_fp32(project):
    denoiser = open_family(project.model).denoiser(CPU, torch.bfloat16, project.params.train.lora, seed=0)
    exact = open_family(project.model).denoiser(CPU, torch.float32, project.params.train.lora, seed=0)
    assert_close(denoiser.trainable(), exact.trainable(), atol=0, rtol=0)
    seen = {}
    transformer = denoiser.transformer
    for name, layer in {
        "time": transformer.condition_embedder.time_embedder,
        "q": transformer.blocks[0].attn1.to_q,
    }.items():
        layer.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.dtype}))
    denoiser(wan_inputs(torch.randn(1, 16, 1, 4, 4), torch.tensor([500.0]), torch.randn(1, 8, 16)))
    assert seen == {"time": torch.float32, "q": torch.bfloat16}


@pytest.mark.parametrize("cut_short", [False, True])
def test_incomplete_weights_are_an_error_and_not_random_numbers(tmp_path, tiny_wan, cut_short):
    [file] = (shutil.copytree(tiny_wan, tmp_path / "wan") / "text_encoder").glob("*.safetensors")
    if cut_short:
        file.write_bytes(file.read_bytes()[:-100])
    else:
        kept = {name: each.clone() for name, each in load_file(file).items() if "final_layer_norm" not in name}
        save_file(kept, file, {"format": "pt"})
    with pytest.raises(ReelmillError, match=r"text_encoder (cannot be loaded|lacks 1)"):
        open_family(load_project(tmp_path, {"model.name": "wan"}).model).text_encoder(CPU, torch.float32)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cog-2b", {"buckets.table": [{"resolution": 32, "frames": 13}]}, r"frames: .* 8k\+1. Nearest valid: 9 or 17"),
        ("cog-2b", {"model.text_length": 100}, "model.text_length: .* exactly 226"),
        ("cog-2b", {"train.method": "lora", "train.lora.targets": "ffn.net.2"}, "Nearest valid: ff.net.2"),
        ("cog-5b-i2v", {"buckets.table": [{"resolution": 64, "frames": 9}]}, r"resolution: .* Nearest valid: 40"),
        ("cog-5b-i2v", {"evaluate.width": 64}, "evaluate.width: .* Nearest valid: 48"),
        ("wan2.1-i2v", {"buckets.table": [{"resolution": 32, "frames": 1}]}, "buckets.table: .* nothing from images"),
        ("wan2.1-i2v", {"model.text_length": 100}, "model.text_length: .* exactly 512"),
        ("wan2.1-i2v", {"train.method": "lora", "train.lora.targets": "add_k_proj"}, "Add add_v_proj"),
        ("wan2.2-5b", {"evaluate.height": 48}, "evaluate.height: .* multiples of 32"),
        ("wan2.1", {"model.expert": "low_noise"}, "model.expert: .* one transformer"),
        ("wan2.1", {"train.masks": {"i2v": 0.6, "other": 0.6}}, "train.masks: .* add up to 1.2"),
        ("wan2.1", {"train.degradations.gaussian_pixel.strength": [0.5, 0.1]}, r"strength: .* \[lowest, highest\]"),
        ("wan2.1", {"train.degradations.downsample_spatial.strength": [2, 3]}, r"strength\[1\]: 3 .* 2, 4 or 8"),
        ("wan2.1", {"runtime.export_every": 9}, "runtime.export_every: .* train.method is full"),
        ("scratch-cog-clip", {"model.text_length": 21}, "model.text_length: .* Nearest valid: 20"),
    ],
)
def test_a_checkpoints_limits_are_known_from_its_configs(zoo, tmp_path, name, settings, message):
    table = {"buckets.table": [{"resolution": 40, "frames": 9}]}
    with pytest.raises(ParamsError, match=f"has 1 error:\n.*{message}"):
        load_project(tmp_path, zoo.settings(name) | table | {"data.source": "demo"} | settings)


def test_what_works_badly_draws_a_warning(zoo, tmp_path):
    def warnings(name, frames):
        table = {"buckets.table": [{"resolution": 40, "frames": frames}], "train.optimizer.lr": 1e-5}
        return "".join(load_project(tmp_path, {"model.name": zoo.folder(name)} | table).warnings())

    assert "model.expert: both" in warnings("wan2.2-high", 9)
    assert "17 is nearest" in warnings("cog-1.5", 9)
    assert "9 is nearest" in warnings("cog-5b-i2v", 17)
    assert warnings("cog-1.5", 17) == warnings("cog-5b-i2v", 9) == ""


def test_plan_lists_what_an_image_to_video_model_of_one_size_cannot_use(zoo, tmp_path):
    for name, frames, size in [
        ("a.mp4", 9, (96, 64)),
        ("b.png", 1, (64, 64)),
        ("c.mp4", 5, (64, 64)),
        ("d.mp4", 9, (64, 40)),
    ]:
        add_clip(tmp_path / "data/raw", name, 0, frames=frames, size=size)
    table = [{"resolution": 40, "frames": 9, "keep_prob": 0.5}, {"resolution": 64, "frames": 1}]
    project = load_project(tmp_path, zoo.settings("cog-5b-i2v") | {"buckets.table": table, "curate.holdout": 0})
    clips = curate(scan(project.sources, project.store, None, workers=1, skip=[]), 0, 0)
    plan = plan_samples(clips, project.params.buckets, project.model.spec.grid)
    assert plan.samples[["path", "frames", "height", "width"]].to_numpy().tolist() == [["a.mp4", 9, 32, 48]]
    reasons = [each["reason"] for each in plan.dropped]
    assert all(part in reason for part, reason in zip(("from images", "needs 9", "only 48×32"), reasons, strict=True))

    with pytest.raises(ReelmillError, match="Replace stages/"):  # as a project's older script would plan
        extract(project, plan_samples(clips, project.params.buckets, Grid(4, 16)).samples)


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        ("wan2.1", "model_index.json", {"_class_name": "WanVACEPipeline"}),
        ("wan2.1-i2v", "transformer/config.json", {"pos_embed_seq_len": 514}),
        ("cog-2b", "transformer/config.json", {"in_channels": 9}),
        ("cog-2b", "scheduler/scheduler_config.json", {"prediction_type": "epsilon"}),
    ],
)
def test_an_unsupported_checkpoint_is_refused_with_the_supported_ones(zoo, tmp_path, name, file, change):
    config = shutil.copytree(zoo.folder(name), tmp_path / "other") / file
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ParamsError, match=r"model.name: .* Supported: .*Wan 2.1.*CogVideoX"):
        load_project(tmp_path, {"model.name": "other"})


def test_a_scratch_part_of_another_kind_is_refused(zoo, tmp_path):
    for role, name in {"vae": "t5", "text_encoder": "image-vae"}.items():
        with pytest.raises(ParamsError, match=f"model.scratch.{role}: .* Supported: builtin"):
            load_project(tmp_path, {f"model.scratch.{role}": zoo.folder(name)})


def test_from_the_hub_only_what_is_needed_is_fetched(zoo, tmp_path, monkeypatch):
    model = zoo.folder("wan2.1")
    weights = comfyui.renamed(comfyui.weights_of(model / "transformer"), comfyui.TRANSFORMER)
    file = {"model.files.transformer": comfyui.save(weights, tmp_path / "mine.safetensors")}
    with local_hub({"org/wan": model, "org/t5": zoo.folder("t5")}, tmp_path / "cache", monkeypatch) as fetched:
        project = load_project(tmp_path, {"model.name": "org/wan"} | file)
        assert {name.rpartition(".")[2] for name in fetched} == {"json"}
        project.model.download()
        assert {name.split("/")[0] for name in fetched if name.endswith(".safetensors")} == {"vae", "text_encoder"}
        local = load_project(tmp_path, {"model.name": model} | file)
        assert identify(project.model, project.store) == identify(local.model, local.store)

        fetched.clear()
        project = load_project(tmp_path, {"model.scratch.vae": "org/wan", "model.scratch.text_encoder": "org/t5"})
        project.model.download()
        assert {"pytorch_model.bin", "spiece.model"} <= set(fetched)
        assert not any("/" in name for name in fetched)
        assert (
            open_family(project.model).text_encoder(CPU, torch.float32).encode("a cat")["prompt_embeds"].shape[1] == 16
        )

        for name, message in {"org/gated": "is gated.*hf auth login", "org/none": "nor a model on the hub"}.items():
            with pytest.raises(ParamsError, match=f"model.name: {name} .*{message}"):
                load_project(tmp_path, {"model.name": name})
    with pytest.raises(ParamsError, match="out of reach"):
        load_project(tmp_path, {"model.name": "org/other"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ParamsError, match="HF_HUB_OFFLINE is set"):
        load_project(tmp_path, {"model.name": "org/other"})


@pytest.mark.parametrize(
    "pattern",
    [
        "vae/config.json",
        "vae/*.safetensors",
        "transformer/*.safetensors",
        "text_encoder/*.safetensors",
        "*/tokenizer.json",
    ],
)
def test_the_advice_for_a_truncated_file_in_the_hubs_cache_mends_it(tiny_wan, tmp_path, monkeypatch, pattern):
    def load():
        model = load_project(tmp_path, {"model.name": "org/wan"}).model
        model.download()
        family = open_family(model)
        family.vae(CPU, torch.float32)
        family.text_encoder(CPU, torch.float32)
        family.denoiser(CPU, torch.float32, None, seed=0)

    with local_hub({"org/wan": tiny_wan}, tmp_path / "cache", monkeypatch):
        [file] = Path(snapshot_download("org/wan")).glob(pattern)
        file.write_bytes(file.read_bytes()[:-40])
        with pytest.raises(ReelmillError, match="`hf download org/wan --force-download --revision 1111"):
            load()
        snapshot_download("org/wan", force_download=True)
        load()


def test_a_project_keeps_to_the_commit_that_it_first_used(tiny_wan, tmp_path, monkeypatch):
    def transformer(settings):
        project = load_project(tmp_path, {"model.name": "org/wan"} | settings)
        write_stamps(project, tmp_path / "stamps", REPOSITORY / "stages")
        project.model.download()
        return project.model.commit, identify(project.model, project.store)["transformer"]

    later = "2" * 40, save_tiny_wan(tmp_path / "later", seed=1)
    commits = {later[0]: later, "v2": later}
    with local_hub({"org/wan": tiny_wan}, tmp_path / "cache", monkeypatch, commits):
        first = transformer({})
        commits["main"] = later
        snapshot_download("org/wan", allow_patterns=["model_index.json"])  # as any other program may
        assert transformer({}) == first
        shutil.rmtree(tmp_path / "cache")  # as on another machine
        assert transformer({}) == first
        pinned = transformer({"model.revision": "v2"})
        assert pinned[0] == later[0] and pinned[1] != first[1]
        assert read_json(tmp_path / "models.lock")["commits"] == {"org/wan": first[0], "org/wan@v2": later[0]}
        with pytest.raises(ParamsError, match=r"has no such revision.*model\.revision"):
            transformer({"model.revision": "v3"})
    with pytest.raises(ParamsError, match=r"model\.revision: .* is no hub id"):
        load_project(tmp_path, {"model.name": tiny_wan, "model.revision": "v2"})
    (tmp_path / "models.lock").write_text('{"format_version": 1, "commits": {"org/wan": "../.."}}')
    with pytest.raises(ReelmillError, match=r"models\.lock is damaged"):
        load_project(tmp_path, {"model.name": "org/wan"})


def test_a_download_has_its_size_beforehand_and_a_full_disk_is_called_one(tiny_wan, tmp_path, monkeypatch):
    with local_hub({"org/wan": tiny_wan}, tmp_path / "cache", monkeypatch) as fetched:
        model = load_project(tmp_path, {"model.name": "org/wan"}).model
        fetched.clear()
        size = model.bytes_to_download()
        assert not fetched
        model.download()
        assert size == sum((tiny_wan / name).stat().st_size for name in fetched) > 0
        assert model.bytes_to_download() == 0

    def as_xet_fails(*arguments, **options):
        raise RuntimeError("Data processing error: IO Error: No space left on device (os error 28)")

    monkeypatch.setattr("huggingface_hub.snapshot_download", as_xet_fails)
    with pytest.raises(SystemExit, match=r"cache: No space left for org/wan.*Free some space"), plain_errors("extract"):
        model.download()


@pytest.mark.parametrize(("name", "file"), [("wan2.1", "tokenizer/tokenizer.json"), ("t5", "spiece.model")])
def test_a_tokenizer_without_its_vocabulary_is_an_error(zoo, tmp_path, name, file):
    (shutil.copytree(zoo.folder(name), tmp_path / "model") / file).unlink()
    project = load_project(tmp_path, {"model.name" if name == "wan2.1" else "model.scratch.text_encoder": "model"})
    with pytest.raises(ReelmillError, match="has no vocabulary"):
        identify(project.model, project.store)


def test_a_key_that_does_nothing_draws_a_warning(tmp_path):
    masks = {"train.masks": {"identity": 0.5, "image_head": 0.5}}
    assert load_project(tmp_path, masks).warnings() == []
    assert "leave, which is 0.25" in load_project(tmp_path, masks | {"train.masks.other": 0.25}).warnings()[0]
    assert "export.merged" in load_project(tmp_path, {"export.merged": True}).warnings()[0]
