"""The files that users already have: ComfyUI's single files, and other trainers' LoRAs."""

import json
import shutil
from dataclasses import replace

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipeline_lib.cli.main import main
from pipeline_lib.config import ParamsError
from pipeline_lib.errors import ReelmillError
from pipeline_lib.export import probe_inputs
from pipeline_lib.extraction.extract import extract
from pipeline_lib.models.identity import identify
from pipeline_lib.models.lora.load import read_adapters
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from tests.support import comfyui
from tests.support.projects import load_project, planned_samples
from tests.support.tiny_wan import tiny_transformer
from tests.support.training import LORA, assert_same_run, on, stock_arguments

STILL = {"train.steps": 1, "train.optimizer.lr": 1e-30}


def as_single_files(model, folder):
    """Settings for a copy of the model with no weights, and for its files beside it."""
    bare = shutil.copytree(model, folder / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    files = {"vae": comfyui.vae_in_wans_names(diffusers.AutoencoderKLWan.from_pretrained(model / "vae"))}
    for role in ("transformer", "transformer_2", "text_encoder", "image_encoder"):
        if (model / role).is_dir():
            weights = comfyui.weights_of(model / role)
            files[role] = comfyui.renamed(weights, comfyui.TRANSFORMER) if role.startswith("transformer") else weights
    files["text_encoder"]["spiece_model"] = torch.zeros(9, dtype=torch.uint8)
    paths = {role: comfyui.save(weights, folder / f"{role}.safetensors") for role, weights in files.items()}
    return {"model.name": bare, **{f"model.files.{role}": path for role, path in paths.items()}}


@torch.no_grad()
def predictions(project):
    family, dtype = open_family(project.model), torch.float32
    denoiser = family.denoiser(CPU, dtype, project.params.train.adapter, seed=0)
    text = family.text_encoder(CPU, dtype).encode("a cat")
    return denoiser(probe_inputs(project.model.spec, family))["video"], text["prompt_embeds"]


@pytest.mark.parametrize("name", ["wan2.1-i2v", "wan2.2-5b", "wan2.2-i2v-low"])
def test_comfyuis_files_train_and_sample_as_the_diffusers_folder_does(benches, name, tmp_path):
    original = benches(name)
    bench, settings = original.copy(tmp_path / "project"), LORA | as_single_files(original.model, tmp_path)
    bench.latents, bench.identity = extract(project := bench.project(settings), planned_samples(project))
    assert not set(bench.latents.latent_key) & set(original.latents.latent_key)
    expected, trained = original.train(LORA), bench.train(settings)
    assert_same_run(expected, trained, 1e-5)
    samples = original.samples(LORA, expected), bench.samples(settings, trained)
    assert_close(*(list(each.values()) for each in samples), atol=1e-4, rtol=0)
    assert (bench.export(settings | {"export.merged": True}, trained) / "merged/transformer").is_dir()

    # The same tensors stay in fp32.
    families = (open_family(each.model) for each in (project, original.project(LORA)))
    ours, stock = (each.denoiser(CPU, torch.bfloat16, project.params.train.lora, 0) for each in families)
    assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)


def test_the_files_that_these_tests_write_are_those_that_diffusers_reads(zoo, tmp_path):
    model = zoo.folder("wan2.1-i2v")
    file = as_single_files(model, tmp_path)["model.files.transformer"]
    theirs = diffusers.WanTransformer3DModel.from_single_file(str(file), config=str(model / "transformer"))
    assert_close(theirs.state_dict(), comfyui.weights_of(model / "transformer"), atol=0, rtol=0)

    # Its converter knows only the real depth.
    vae = diffusers.AutoencoderKLWan(base_dim=2)
    weights = comfyui.vae_in_wans_names(vae)
    assert_close(convert_wan_vae_to_diffusers(weights), vae.state_dict(), atol=0, rtol=0)
    vae.save_config(shutil.copytree(model, tmp_path / "deep") / "vae")
    project = load_project(tmp_path, {"model.name": "deep", "model.files.vae": comfyui.save(weights, tmp_path / "v")})
    assert_close(open_family(project.model).vae(CPU, torch.float32)._vae.state_dict(), vae.state_dict())


@pytest.mark.parametrize(("scale_name", "prefix"), [("scale_weight", ""), ("weight_scale", "model.diffusion_model.")])
def test_scaled_fp8_is_read_with_its_scales(tiny_wan, tmp_path, scale_name, prefix):
    rounded, files = shutil.copytree(tiny_wan, tmp_path / "rounded"), {}
    for role, rules in {"transformer": comfyui.TRANSFORMER, "text_encoder": {}}.items():
        stored, exact = comfyui.scaled_fp8(comfyui.weights_of(tiny_wan / role), scale_name)
        save_file(exact, next((rounded / role).glob("*.safetensors")), {"format": "pt"})
        path = tmp_path / f"{role}.safetensors"
        files[f"model.files.{role}"] = comfyui.save(comfyui.renamed(stored, rules), path, prefix * bool(rules))
    found = predictions(load_project(tmp_path, {"model.name": tiny_wan} | files))
    assert_close(found, predictions(load_project(tmp_path, {"model.name": rounded})), atol=1e-5, rtol=0)
    whole = predictions(load_project(tmp_path, {"model.name": tiny_wan}))
    assert all(0 < (ours - exact).norm() < 0.2 * exact.norm() for ours, exact in zip(found, whole, strict=True))


def test_a_text_encoder_in_wans_own_names_is_read_and_a_file_is_known_by_its_bytes(tiny_wan, tmp_path):
    weights = comfyui.weights_of(tiny_wan / "text_encoder")
    weights.pop("encoder.embed_tokens.weight", None)
    projects = [load_project(tmp_path, {"model.name": tiny_wan})]
    for name, change in {"a": 0, "b": 0, "c": 1}.items():
        weights["shared.weight"] += change
        file = comfyui.save(comfyui.renamed(weights, comfyui.UMT5_OF_THE_WRAPPER), tmp_path / name)
        projects.append(load_project(tmp_path, {"model.name": tiny_wan, "model.files.text_encoder": file}))
    assert_close(predictions(projects[0]), predictions(projects[1]), atol=1e-5, rtol=0)
    first, renamed, changed = (identify(each.model, each.store) for each in projects[1:])
    assert first == renamed != changed


@pytest.mark.parametrize("clip_prefix", ["", "clip_vision."])
def test_an_all_in_one_checkpoint_gives_each_of_its_parts(zoo, tmp_path, clip_prefix):
    apart = as_single_files(zoo.folder("wan2.1-i2v"), tmp_path)
    prefixes = {
        "transformer": "model.diffusion_model.",
        "vae": "vae.",
        "text_encoder": "text_encoders.umt5xxl.transformer.",
        "image_encoder": f"{clip_prefix}vision_model.",
    }
    checkpoint = {"text_encoders.umt5xxl.logit_scale": torch.ones(())}
    for role, prefix in prefixes.items():
        weights = load_file(apart[f"model.files.{role}"])
        if role == "text_encoder":
            weights, _ = comfyui.scaled_fp8(weights, "scale_weight")
            comfyui.save(weights, apart[f"model.files.{role}"])
        checkpoint |= {prefix + name.removeprefix("vision_model."): each for name, each in weights.items()}
    file = comfyui.save(checkpoint, tmp_path / "all.safetensors")

    def loaded(settings):
        family = open_family(load_project(tmp_path, zoo.settings("wan2.1-i2v") | settings).model)
        return [
            family.denoiser(CPU, torch.float32, None, seed=0).transformer.state_dict(),
            family.vae(CPU, torch.float32)._vae.state_dict(),
            family.text_encoder(CPU, torch.float32).encode("a cat"),
            family.image_encoder(CPU, torch.float32)._model.state_dict(),
        ]

    assert_close(loaded(apart | {f"model.files.{role}": file for role in prefixes}), loaded(apart), atol=0, rtol=0)

    # One part in a form that cannot be read does not keep the others from being read.
    comfyui.save(checkpoint | {"vae.conv1.weight": torch.zeros(1, dtype=torch.int8)}, file)
    load_project(tmp_path, apart | {"model.files.transformer": file})
    with pytest.raises(ParamsError, match=r"model.files.vae: .* integers \(vae.conv1.weight"):
        load_project(tmp_path, apart | {"model.files.vae": file})


def test_a_vae_is_read_under_a_known_prefix_and_refused_at_once_under_another(tiny_wan, tmp_path):
    vae = diffusers.AutoencoderKLWan.from_pretrained(tiny_wan / "vae")

    def project(prefix):
        file = comfyui.save(comfyui.vae_in_wans_names(vae), tmp_path / f"{prefix}safetensors", prefix)
        return load_project(tmp_path, {"model.name": tiny_wan, "model.files.vae": file})

    for prefix in ("model.", "vae.", "vae.model.", "first_stage_model."):
        assert_close(open_family(project(prefix).model).vae(CPU, torch.float32)._vae.state_dict(), vae.state_dict())
    with pytest.raises(ParamsError, match=r"model.files.vae: .* has no decoder.conv1.weight"):
        project("teacher.")


def test_a_file_of_another_kind_or_model_is_refused(zoo, tiny_wan, tmp_path):
    files = as_single_files(zoo.folder("wan2.1-i2v"), tmp_path)
    transformer, vae = files["model.files.transformer"], files["model.files.vae"]
    (tmp_path / "cut").write_bytes(vae.read_bytes()[:-9])
    comfyui.save({"blocks.0.self_attn.q.weight": torch.zeros(2, dtype=torch.int8)}, tmp_path / "int8")
    for settings, message in [
        ({"model.files.transformer": transformer}, r"model.files.transformer: .* is \[24, 36, 1, 2, 2\]"),
        ({"model.files.transformer": vae}, "model.files.transformer: .* holds no transformer"),
        ({"model.files.vae": "cut"}, "model.files.vae: .* not a whole .safetensors"),
        ({"model.files.vae": "none"}, "model.files.vae: there is no file"),
        ({"model.files.transformer": "int8"}, "quantised to integers"),
        ({"model.files.transformer_2": transformer}, "model.files.transformer_2: .* has no transformer_2"),
        ({"model.name": "scratch", "model.files.vae": vae}, "model.files.vae: .* only for Wan"),
        ({"model.name": transformer}, "model.name: .* under model.files.transformer"),
    ]:
        with pytest.raises(ParamsError, match=message):
            load_project(tmp_path, {"model.name": tiny_wan} | settings)

    weights = comfyui.renamed(comfyui.weights_of(tiny_wan / "transformer"), comfyui.TRANSFORMER)
    for changed, message in [
        (weights | {"vace_blocks.0.before_proj.weight": torch.ones(1)}, "vace_blocks.* no place"),
        (weights | {"blocks.0.ffn.0.scale_weight": torch.ones(2, 2)}, "block by block"),
        ({name: each for name, each in weights.items() if not name.startswith("blocks.1.")}, "1 blocks, not 2"),
    ]:
        with pytest.raises(ParamsError, match=message):
            load_project(
                tmp_path, {"model.name": tiny_wan, "model.files.transformer": comfyui.save(changed, tmp_path / "a")}
            )
    del weights["blocks.1.ffn.2.bias"]
    with pytest.raises(ReelmillError, match=r"lacks blocks\.1\.ffn"):
        file = comfyui.save(weights, tmp_path / "a")
        predictions(load_project(tmp_path, {"model.name": tiny_wan, "model.files.transformer": file}))


def test_an_export_knows_the_file_that_it_was_trained_on(bench, tmp_path, capsys):
    weights = comfyui.renamed(dict(tiny_transformer(seed=5).state_dict()), comfyui.TRANSFORMER)
    settings = LORA | {"model.files.transformer": (file := comfyui.save(weights, tmp_path / "tuned.safetensors"))}
    bench = replace(bench, identity=identify(bench.project(settings).model, bench.project({}).store))
    folder = bench.export(settings, bench.train(settings))
    assert "only if `tuned.safetensors` is a copy" in (folder / "README.md").read_text()

    def said(*options):
        main(["generate", "a cat", "--model", str(folder), "--steps=1", "-o", str(tmp_path), "--format=gif", *options])
        return capsys.readouterr().out

    assert "other weights" not in said("--base", str(bench.model))
    file.rename(tmp_path / "moved")
    with pytest.raises(SystemExit, match="Give --base"):
        said()
    assert "other weights" in said("--base", str(bench.model))
    assert "other weights" not in said("--base", str(tmp_path / "moved"))
    assert len({path.read_bytes() for path in tmp_path.glob("*.gif")}) == 2


@pytest.fixture(scope="module")
def foreign():
    """A transformer with a LoRA of peft's own: of rank 2 and alpha 5, on some of the layers."""
    transformer = tiny_transformer()
    transformer.add_adapter(LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "attn2.to_out.0"]))
    weights = {name: each for name, each in transformer.named_parameters() if "lora" in name}
    for each in weights.values():
        torch.nn.init.normal_(each, std=0.3)
    return transformer, {name.replace(".default", ""): each.detach() for name, each in weights.items()}


def written_as(form, transformer, weights, folder):
    alphas = {name.replace("lora_A.weight", "alpha"): torch.tensor(5.0) for name in weights if "lora_A" in name}
    in_wans_names = comfyui.renamed(weights | alphas, comfyui.TRANSFORMER)
    if form == "diffusers":
        config = transformer.peft_config["default"].to_dict()
        diffusers.WanPipeline.save_lora_weights(folder, weights, transformer_lora_adapter_metadata=config)
        return folder
    if form == "peft":
        (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 5}))
        return comfyui.save(weights, folder / "adapter_model.safetensors", "base_model.model.")
    if form == "comfyui":
        return comfyui.save(in_wans_names, folder / "lora.safetensors", "diffusion_model.")
    rules = {"lora_A": "lora_down", "lora_B": "lora_up", r"\.(?!lora_|weight|alpha)": "_"}
    return comfyui.save(comfyui.renamed(in_wans_names, rules), folder / "lora.safetensors", "lora_unet_")


@pytest.mark.parametrize(
    ("form", "runtime"),
    [("diffusers", {}), ("peft", {}), ("comfyui", on("fsdp2", 3)), ("kohya", on("zero2", 3))],
    ids=["diffusers", "peft", "comfyui", "kohya"],
)
def test_a_run_starts_from_another_trainers_lora_at_its_strength(bench, foreign, form, runtime, tmp_path):
    settings = LORA | STILL | runtime | {"train.init_from": written_as(form, *foreign, tmp_path)}
    trained, project = bench.train(settings), bench.project(settings)
    family = open_family(project.model)
    inputs = probe_inputs(project.model.spec, family)
    for kind in ("raw", "ema"):
        folder = bench.export(settings | {"export.weights": kind}, trained)
        assert_close(
            family.load_export(folder, True)(inputs)["video"],
            foreign[0](*stock_arguments(inputs)).sample,
            atol=1e-5,
            rtol=0,
        )
    # The ranks and layers that it lacks can still learn.
    assert all(
        each.any(1).all() for name, each in load_file(next(folder.glob("*.safetensors"))).items() if "_A" in name
    )


@pytest.mark.parametrize(
    ("prefix", "rules"),
    [
        ("lora_transformer_", {"lora_A": "lora_down", "lora_B": "lora_up", r"\.(?!lora_|weight)": "_"}),
        ("pipe.dit.", comfyui.TRANSFORMER | {r"\.weight": ".default.weight"}),
    ],
    ids=["OneTrainer", "DiffSynth"],
)
def test_a_loras_prefix_does_not_matter(tiny_wan, foreign, prefix, rules, tmp_path):
    _, weights = foreign
    file = comfyui.save(comfyui.renamed(weights, rules), tmp_path / "lora.safetensors", prefix)
    project = load_project(tmp_path, LORA | {"model.name": tiny_wan, "train.init_from": file})
    stored, found = load_file(file), {}
    for layer, adapter in read_adapters(file, project.model.spec).items():
        found |= {f"{layer}.lora_A.weight": stored[adapter.down], f"{layer}.lora_B.weight": stored[adapter.up]}
    assert_close(found, weights, atol=0, rtol=0)


def test_a_lora_that_cannot_be_taken_whole_is_refused(bench, foreign, tmp_path):
    _, weights = foreign
    first = next(iter(weights))
    for changed, settings, message in [
        (weights, {"train.lora.rank": 1}, "train.lora.rank: .* Nearest valid: 2"),
        (weights, {"train.lora.targets": "to_q"}, r"train.lora.targets: .* \[to_q, attn2.to_out.0\]"),
        (weights, {"train.method": "full"}, "train.method: .* Nearest valid: lora"),
        (weights, {"train.init_optimizer": True}, "train.init_optimizer: "),
        (weights | {"blocks.0.attn1.to_q.dora_scale": torch.ones(1)}, {}, "train.init_from: .* not a plain LoRA"),
        (weights | {f"pipe.dit.{first}": weights[first].clone()}, {}, "train.init_from: .* twice"),
        (comfyui.renamed(weights, {"blocks.1": "blocks.7"}), {}, "train.init_from: .* adapts blocks.7"),
        ({name: each for name, each in weights.items() if name != first}, {}, "train.init_from: .* does not fit"),
    ]:
        with pytest.raises(ParamsError, match=message):
            bench.project(LORA | {"train.init_from": comfyui.save(changed, tmp_path / "lora.safetensors")} | settings)
