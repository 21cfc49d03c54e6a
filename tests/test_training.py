import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import WanTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.testing import assert_close

from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.checkpoint.weights import load_into, write_weights
from pipeline_lib.config.schema import Train
from pipeline_lib.errors import ReelmillError
from pipeline_lib.export import export, probe_inputs, verify
from pipeline_lib.fileio import read_json
from pipeline_lib.models.inputs import PackedText
from pipeline_lib.models.registry import open_family
from pipeline_lib.randomness import Draws
from pipeline_lib.store.tensors import read_tensor, to_bytes
from pipeline_lib.tables import usable_rows
from pipeline_lib.training.loss import sample_sigma
from pipeline_lib.training.optimizers.base import learning_rate
from pipeline_lib.utils.hashing import digest
from tests.support.training import LORA, METHODS, assert_same_run, log_of, on, text_of, weights_of

CPU = torch.device("cpu")


def pieces_of(tensors):
    return {name: FlatShard.whole(each) for name, each in tensors.items()}


def test_training_is_plain_adamw_on_the_mean_loss_of_each_steps_samples(bench):
    optimizer = {"lr": 1e-3, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.5}
    settings = {"train.optimizer": optimizer, "train.max_grad_norm": 0.3, "train.ema.decay": 0.25}
    result = bench.train(settings)

    model = WanTransformer3DModel.from_pretrained(bench.model / "transformer")
    matrices = [each.weight for each in model.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv3d)]
    others = [each for each in model.parameters() if not any(each is matrix for matrix in matrices)]
    adamw = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], **optimizer)
    warm_up = torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: min(1, (step + 1) / 2))
    ema, expected = {name: each.detach().clone() for name, each in model.named_parameters()}, []
    for number, step in enumerate(bench.steps(settings, 6), 1):
        losses = []
        for batch in step.batches:
            texts = text_of(batch)
            for clean, noise, sigma, text in zip(batch.clean, batch.noise, batch.sigma, texts, strict=True):
                prediction = model(((1 - sigma) * clean + sigma * noise)[None], 1000 * sigma[None], text[None]).sample
                losses.append(torch.nn.functional.mse_loss(prediction[0], noise - clean))
        adamw.zero_grad()
        (loss := torch.stack(losses).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        expected.append([number, loss.item(), warm_up.get_last_lr()[0], norm.item()])
        adamw.step()
        warm_up.step()
        decay = min(0.25, number / (number + 9))
        ema = {name: decay * ema[name] + (1 - decay) * each.detach() for name, each in model.named_parameters()}

    assert log_of(result).grad_norm.min() > 0.3
    assert log_of(result)[["step", "loss", "lr", "grad_norm"]].to_numpy() == pytest.approx(np.array(expected), rel=1e-4)
    assert_close(weights_of(result), {"raw": dict(model.state_dict()), "ema": ema}, atol=1e-5, rtol=0)


@pytest.mark.parametrize(**METHODS)
def test_saving_memory_and_evaluating_do_not_change_the_model(bench, method):
    frugal = {"runtime.max_batch": 1, "runtime.activation_checkpointing": True}
    assert_same_run(plain := bench.train(method), bench.train(method | frugal), 1e-4)
    assert_same_run(plain, bench.train(method | {"runtime.evaluate_every": 2}))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", [on("single", 1), on("zero2", 2), on("fsdp2", 3)], ids=["single", "zero2", "fsdp2"])
def test_a_non_finite_step_is_skipped_by_all_ranks_by_name_and_a_streak_stops_the_run(bench, runtime):
    rows, shelf = usable_rows(bench.latents, "train"), bench.project({}).store.latents
    poisoned = rows.assign(latent_key=[digest(key) for key in rows.latent_key])
    with shelf.writer({}) as writer:
        for key in rows.latent_key:
            writer.add(digest(key), to_bytes(read_tensor(shelf, key) * torch.nan))
    culprit = rows.path.iloc[0]
    mixed = pd.concat([rows[rows.path != culprit], poisoned[rows.path == culprit]])
    alone, result = bench.train({}, mixed), bench.train(runtime, mixed)
    told = "".join(path.read_text() for path in bench.root.glob("data/store/runs/*/logs/*"))
    skipped = log_of(result).step[log_of(result).loss.isna()]
    assert 0 < len(skipped) < 6
    assert all(f"Step {step} was skipped: the loss is not finite for {culprit}\n" in told for step in skipped)
    assert all(each.isfinite().all() for each in weights_of(result)["raw"].values())
    assert_same_run(alone, result, 1e-4)
    with pytest.raises(ReelmillError, match="20 steps in a row"):
        bench.train(runtime | {"train.steps": 30}, poisoned)


def test_a_run_that_ends_diverged_is_no_success(bench):
    with pytest.raises(ReelmillError, match="diverged"):
        bench.train({"train.optimizer.lr": 1e9, "train.precision": "fp16", "train.steps": 12})
    with pytest.raises(ReelmillError, match="nothing was trained"):
        bench.train({"train.precision": "fp16", "train.loss_scale": 2**24, "train.steps": 2})


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_captions_are_dropped_as_often_as_asked(bench, probability):
    steps = bench.steps({"train.caption_dropout": probability}, 60)
    tokens = torch.cat([text_of(batch).any(-1).sum(1) for step in steps for batch in step.batches])
    assert (tokens == 1).float().mean() == pytest.approx(probability, abs=0.08 * (0 < probability < 1))


def test_timesteps_follow_their_distribution_and_shift():
    def quartiles(shift, distribution="uniform"):
        return np.quantile([sample_sigma(Draws(0, 0, each), distribution, shift) for each in range(3000)], [0.25, 0.5])

    assert quartiles(shift=1) == pytest.approx([0.25, 0.5], abs=0.03)
    assert quartiles(shift=3) == pytest.approx([0.5, 0.75], abs=0.03)
    assert quartiles(shift=1, distribution="logit_normal") == pytest.approx([0.337, 0.5], abs=0.02)


@pytest.mark.parametrize(
    ("name", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(name, rates):
    settings = Train(steps=6, optimizer={"lr": 1}, schedule={"name": name, "warmup_steps": 2})
    assert [learning_rate(step, settings) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates], abs=1e-4)


def test_large_weights_are_sharded_and_a_missing_shard_is_noticed(tmp_path):
    tensors = {f"t{number}": torch.randn(10) for number in range(5)}

    def fill(pieces):
        for name, piece in pieces.items():
            piece.values.copy_(tensors[name])

    write_weights(dict.fromkeys(tensors, (10,)), fill, tmp_path, shard_bytes=80)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3
    assert_close({name: each for shard in shards for name, each in load_file(shard).items()}, tensors)
    shards[1].unlink()
    with pytest.raises(ReelmillError, match="lacks t2"):
        load_into(pieces_of(tensors), tmp_path)


def test_the_held_out_loss_is_comparable_between_experiments(bench):
    def summary(settings, weights):
        return read_json(bench.evaluate(LORA | settings, weights) / "summary.json")

    other = {"seed": 5, "train.timesteps": {"distribution": "logit_normal", "shift": 1}, "train.caption_dropout": 1}
    weights = bench.train(LORA | {"train.optimizer.lr": 0.02})
    first, second = summary({}, weights), summary(other, weights)
    assert first == second
    assert first["val_loss"] < first["base_loss"]
    assert summary({"export.weights": "raw"}, weights)["val_loss"] != first["val_loss"]


def test_samples_are_made_when_no_clips_largest_bucket_could_be_decoded(bench):
    latents = bench.latents.assign(status=np.where(bench.latents.choice == 0, "failed", "ok"))
    folder = bench.evaluate({"evaluate.prompts": "auto"}, bench.train({}, latents), latents)
    prompts = {entry["prompt"] for entry in read_json(folder / "summary.json")["samples"]}
    assert prompts == set(latents[latents.status == "ok"].captions.explode())


@pytest.mark.parametrize(**METHODS)
def test_the_export_check_passes_a_true_export_and_fails_a_wrong_one(bench, method):
    project, weights = bench.project(method), bench.train(method | {"train.optimizer.lr": 0.01}) / "weights"
    export(project, bench.identity, weights, folder := weights.parent / "model")
    assert read_json(folder / "verified.json")["error"] < 1e-5
    assert str(bench.model) not in "".join(path.read_text() for path in folder.glob("transformer/*.json"))

    family = open_family(project.model)
    denoiser = family.denoiser(CPU, torch.float32, project.params.train.adapter, seed=0)
    load_into(pieces_of(denoiser.trainable()), weights / "ema")
    [file] = folder.glob("*.safetensors" if method else "transformer/*.safetensors")
    # What forgetting alpha would do to a LoRA.
    save_file(
        {name: each / (1.5 if "lora_B" in name or "proj_out" in name else 1) for name, each in load_file(file).items()},
        file,
    )
    inputs = probe_inputs(project.model.spec, family)
    with pytest.raises(ReelmillError, match="predicts otherwise"):
        verify(family, folder, bool(method), inputs, denoiser(inputs)["video"].detach())


@given(st.lists(st.integers(0, 7), min_size=1, max_size=5))
def test_text_travels_as_it_is_stored_and_is_padded_on_the_device(lengths):
    embeddings = [torch.randn(length, 3, generator=torch.Generator().manual_seed(0)).bfloat16() for length in lengths]
    packed = PackedText.of(embeddings, padded_length=7)
    assert packed.tokens.nbytes == sum(each.nbytes for each in embeddings)
    text = packed.padded()
    assert torch.equal(
        text.values, torch.stack([functional.pad(each, (0, 0, 0, 7 - len(each))) for each in embeddings])
    )
    assert text.lengths.tolist() == lengths
    assert torch.equal(text.mask, text.values.any(-1))
