"""A clip's control video, masks and reference images: how they are found, read, cached and weighed."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.conditioning.cached_inputs import draw_kind
from pipeline_lib.conditioning.control import GREY, Control
from pipeline_lib.conditioning.extra import loss_weights
from pipeline_lib.dataset.extra_inputs import ExtraInputs
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import extract
from pipeline_lib.footage import scan_project
from pipeline_lib.media.read import read_fitted, read_window
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.randomness import Draws
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.training.loss import add_noise, mse_loss
from pipeline_lib.training.run_key import RunKey
from pipeline_lib.window import Window
from tests.support.footage import add_clip, clock_frames, frame_numbers, noise_frames, quadrants, write_video
from tests.support.projects import load_project, planned_samples
from tests.support.training import log_of

EVERYTHING = {"train.control.file": 1, "train.control.references": 2, "train.loss_mask.enabled": True}


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "data/raw").mkdir(parents=True)
    return tmp_path / "data/raw"


def add(folder, *names, frames=5, size=(32, 32)):
    """Without captions."""
    for seed, name in enumerate(names):
        add_clip(folder, name, seed, frames=frames, size=size).with_suffix(".txt").unlink()


def scanned(raw, zoo, settings=None):
    """Each listed file's inputs, by role and in order; or else why it is left out."""
    project = load_project(raw.parents[1], zoo.settings("vace") | EVERYTHING | (settings or {}))
    return {
        row.path: row.reason or [f"{each.role} {each.path}" for each in ExtraInputs.parse(row.extra_inputs).every]
        for row in scan_project(project).files.itertuples()
    }


@pytest.mark.parametrize(
    ("clip", "inputs"),
    [
        ("a.mp4", ["control a_reference.mp4"]),
        ("a.mp4", ["control a_control.mkv", "mask a_mask.png", "reference a_ref1.png", "reference a_ref2.png"]),
        ("a.mp4", ["control control/a.mp4", "mask masks/a.mp4", "loss_mask loss_masks/a.png"]),
        ("videos/a.mp4", ["control control_videos/a.mp4", "reference references/a_0.png"]),
        ("videos/cats/a.mp4", ["control control/cats/a.mp4", "loss_mask videos/cats/a-masklabel.png"]),
        ("a.mp4", ["mask ../masks/a.png"]),
        ("images/a.png", ["control control/a_0.png"]),
        ("a.mp4", ["control a.control.mp4"]),
    ],
    ids=[
        "LTX's trainer",
        "endings",
        "folders within",
        "folders beside",
        "a mirrored tree",
        "beside the source",
        "numbered",
        "dotted",
    ],
)
def test_files_and_folders_beside_a_clip_are_its_inputs_and_no_clips(raw, zoo, clip, inputs):
    add_clip(raw, clip, 9)
    add(raw, *(each.split()[1] for each in inputs))
    assert scanned(raw, zoo) == {clip: inputs}


def test_a_folder_and_a_column_of_any_name_can_be_chosen(raw, zoo):
    add_clip(raw, "a.mp4", 9)
    add(raw, "../depth/a.mp4", "../pose/x.mp4")
    assert scanned(raw, zoo, {"data.folders.control": "../depth"}) == {"a.mp4": ["control ../depth/a.mp4"]}
    (raw / "rows.csv").write_text("video,caption,skeleton\na.mp4,a cat,../pose/x.mp4\n")
    assert scanned(raw, zoo, {"data.columns.control": "skeleton"}) == {"a.mp4": ["control ../pose/x.mp4"]}


@pytest.mark.parametrize(
    ("name", "content", "inputs"),
    [
        ("a.jsonl", '{"video_path": "a.mp4", "caption": "a cat", "control_path": "x.mp4"}', ["control x.mp4"]),
        (
            "metadata.csv",
            "video,prompt,vace_video,vace_video_mask,vace_reference_image\na.mp4,a cat,x.mp4,y.mp4,z.png\n",
            ["control x.mp4", "mask y.mp4", "reference z.png"],
        ),
        (
            "dataset.json",
            json.dumps([{"media_path": "a.mp4", "caption": "a cat", "reference_path": "x.mp4"}]),
            ["control x.mp4"],
        ),
    ],
    ids=["musubi-tuner", "DiffSynth", "LTX's trainer"],
)
def test_other_trainers_manifests_name_them(raw, zoo, name, content, inputs):
    add(raw, "a.mp4", *(each.split()[1] for each in inputs))
    (raw / name).write_text(content)
    assert scanned(raw, zoo) == {"a.mp4": inputs}


def test_one_that_is_missing_or_does_not_fit_is_listed_with_its_reason(raw, zoo):
    for seed, name in enumerate(["good", "none", "short", "narrow", "broken", "named"]):
        add_clip(raw, f"{name}.mp4", seed)
    add(raw, "control/good.mp4", size=(64, 64))
    add(raw, "control/short.mp4", frames=4)
    add(raw, "control/narrow.mp4", size=(32, 16))
    (raw / "control/broken.mp4").write_bytes(b"no video")
    (raw / "rows.csv").write_text("video,caption,control\nnamed.mp4,a cat,gone.mp4\n")
    found = scanned(raw, zoo)
    assert found.pop("good.mp4") == ["control control/good.mp4"]
    causes = {
        "none.mp4": "it has no control video or mask",
        "short.mp4": "control/short.mp4 has 4 frames, and the clip 5",
        "narrow.mp4": "control/narrow.mp4 is 16×32, and the clip 32×32",
        "broken.mp4": "control/broken.mp4 cannot be used",
        "named.mp4": "gone.mp4 is missing",
    }
    assert found.keys() == causes.keys()
    assert all(cause in found[path] for path, cause in causes.items()), found


def test_without_the_keys_they_are_not_looked_for(raw):
    add_clip(raw, "a.mp4", 0)
    add_clip(raw, "a_control.mp4", 1)
    files = scan_project(load_project(raw.parents[1])).files
    assert files[["status", "extra_inputs"]].to_numpy().tolist() == [["ok", ""]] * 2


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("wan2.1", {"train.control.edges": 0.5}, "train.control.edges: this model takes no control video"),
        ("ltx-2.3", {"train.control.references": 1}, "only Wan VACE takes reference images"),
        ("vace", {"train.control.edges": 0.6, "train.control.holes": 0.6}, "add up to 1.2"),
        ("vace", {"train.masks.v2v_head_noisy": 0.5}, "cannot be degraded"),
        ("wan2.1", {"train.loss_mask.enabled": True}, "no clip has a loss mask"),
    ],
)
def test_settings_that_cannot_work_are_refused(raw, zoo, name, settings, message):
    add_clip(raw, "a.mp4", 0)
    with pytest.raises(ReelmillError, match=message):
        project = load_project(raw.parents[1], zoo.settings(name) | settings)
        extract(project, planned_samples(project))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The same frames, at another size and stamped with another rate."""
    folder = tmp_path_factory.mktemp("pair")
    clip = write_video(folder / "a.mp4", clock_frames(50, 48, 96), 30)
    return clip, write_video(folder / "b.mkv", clock_frames(50, 96, 192), 25)


@given(st.floats(0, 0.4), st.sampled_from([8, 16, 24, 30, 60]), st.sampled_from([(32, 32), (32, 64)]), st.booleans())
def test_they_are_cut_cropped_and_resampled_with_their_clip(pair, start, fps, size, has_bars):
    window = Window("seconds", start, 1 / fps, 9, *size, crop=(4, 4, 8, 0) if has_bars else (0, 0, 0, 0))
    own, aligned = read_window(pair[0], window), read_window(pair[0], window, aligned=pair[1])
    assert frame_numbers(aligned) == frame_numbers(own)
    assert abs(quadrants(aligned[0]) - quadrants(own[0])).max() < 12
    assert abs(aligned.astype(int) - own).mean() < 4


def test_they_are_keyed_by_their_own_bytes(raw, zoo):
    def extracted():
        project = load_project(raw.parents[1], zoo.settings("vace") | {"train.control.file": 1, "curate.holdout": 0})
        latents, identity = extract(project, planned_samples(project))
        return set(project.store.latents.keys()), RunKey.of(project, latents, identity)

    for seed, name in enumerate("ab"):
        add_clip(raw, f"{name}.mp4", 5 + seed)
    add(raw, "control/a.mp4", "control/b.mp4")
    held, run = extracted()
    shutil.move(raw / "control/a.mp4", raw / "a_control.mp4")
    assert extracted() == (held, run)
    write_video(raw / "control/b.mp4", noise_frames(99, 5, 32, 32))
    now_held, now_run = extracted()
    assert (len(now_held - held), now_run == run) == (1, False)


def test_each_derived_control_is_what_its_name_says():
    clip = np.zeros((3, 64, 64, 3), np.uint8)
    clip[:, :, 32:] = 255, 120, 0
    edges, grey, blur = (Control(kind).pixels(clip)[0].astype(int) for kind in ("edges", "grey", "blur"))
    assert np.flatnonzero(edges.any((0, 1, 3))).tolist() in ([31], [32])
    assert np.unique(grey).tolist() == [0, round(0.299 * 255 + 0.587 * 120)]
    assert blur[0, 0, [0, -1], 0].tolist() == [0, 255]
    assert np.diff(blur[0, 0, :, 0]).max() < 60


@given(st.integers(0, 2**63), st.integers(1, 9), st.sampled_from([(16, 16), (32, 80)]))
def test_holes_are_grey_in_every_frame_and_the_rest_is_the_clip(seed, frames, size):
    clip = noise_frames(0, frames, *size)
    video, generated = Control("holes", seed).pixels(clip)
    assert (video[generated] == GREY).all()
    assert (video[~generated] == clip[~generated]).all()
    assert generated.any((1, 2)).all()
    assert (Control("holes", seed).pixels(clip)[1] == generated).all()


def test_kinds_are_drawn_with_their_probabilities():
    shares = {"file": 0.5, "edges": 0.1, "none": 0.4}
    drawn = [draw_kind(shares, Draws(0, 0, sample)) for sample in range(3000)]
    assert {kind: drawn.count(kind) / 3000 for kind in shares} == pytest.approx(shares, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scratch", "wan2.2-5b", "cog-1.5", "ltx-2.3", "vace"])
def test_a_loss_mask_weights_the_loss_by_region(benches, name):
    """The masks are white on the right."""
    masked = {"train.loss_mask.enabled": True}
    bench = benches(name, masked)
    schedule = open_family(bench.project({}).model).noise_schedule
    has_mask = (bench.latents.extra_inputs != "").to_numpy()

    def loss(row, column, floor=0.0):
        """Of a prediction that is wrong by 1 in that column of latents."""
        reader = BatchReader(bench.latents, bench.cache({"train.loss_mask.floor": floor}), MaskGenerator({}))
        batch = add_noise(reader.read([SampleRef(row, Draws(0, 0, 0), 0.5, reader.text_key(row))]), schedule, CPU)
        wrong = batch.target["video"].clone()
        wrong[..., column] += 1
        return float(mse_loss(lambda inputs: batch.target | {"video": wrong}, batch)) * wrong.shape[-1]

    for row in np.flatnonzero(has_mask):
        assert [loss(row, 0), loss(row, -1)] == pytest.approx([0, 2], abs=0.02)
        assert loss(row, 0, floor=0.25) == pytest.approx(0.25 / 0.625, abs=0.02)
    assert loss(np.flatnonzero(~has_mask)[0], 0) == pytest.approx(1)
    plain = log_of(bench.train({"train.loss_mask.enabled": False})).loss
    assert (log_of(bench.train({})).loss - plain).abs().max() > 1e-4


def test_a_mask_that_is_all_black_gives_no_loss_and_finite_gradients(bench):
    [batch, *_] = next(iter(bench.steps({}, 1))).batches
    black = replace(batch, loss_weights=torch.zeros_like(batch.clean[:, :1]))
    noised = add_noise(black, open_family(bench.project({}).model).noise_schedule, CPU)
    prediction = torch.ones_like(batch.clean, requires_grad=True)
    mse_loss(lambda inputs: {"video": prediction}, noised).sum().backward()
    assert_close(prediction.grad, torch.zeros_like(prediction))


def test_the_mask_of_ltxs_trainer_is_white_where_the_clip_is_kept(raw, zoo):
    add(raw, "a.mp4")
    Image.new("L", (32, 32), 255).save(raw / "keep.png")
    (raw / "rows.csv").write_text("media_path,caption,video_mask\na.mp4,a cat,keep.png\n")
    project = load_project(raw.parents[1], zoo.settings("vace") | {"train.control.file": 1})
    assert ExtraInputs.parse(scan_project(project).files.extra_inputs[0]).mask.is_inverted


def test_files_that_are_named_as_inputs_never_become_footage_and_captioned_ones_never_inputs(raw, zoo):
    for seed, name in enumerate(["a.mp4", "a_seg_001.mp4", "a_mask.mp4"]):
        add_clip(raw, name, seed)
    add(raw, "a_control.mp4", "control/a.mp4", "control/stray.mp4", "a_seg_002.mp4")
    derived = {"train.control.file": 0, "train.control.edges": 1, "data.default_caption": "a cat"}
    found = scanned(raw, zoo, derived)
    assert [path for path, inputs in found.items() if inputs == []] == [
        "a.mp4",
        "a_mask.mp4",
        "a_seg_001.mp4",
        "a_seg_002.mp4",
    ]
    assert sum("no clip uses it" in each for each in found.values()) == 3


def test_one_control_for_clips_of_one_name_in_two_folders_is_refused(raw, zoo):
    for seed, name in enumerate(["cats/1.mp4", "dogs/1.mp4", "dogs/2.mp4"]):
        add_clip(raw, name, seed)
    add(raw, "control/1.mp4", "control/2.mp4")
    found = scanned(raw, zoo)
    assert found.pop("dogs/2.mp4") == ["control control/2.mp4"]
    assert ["has the name of both cats/1.mp4 and dogs/1.mp4" in each for each in found.values()] == [True, True]


def test_a_clip_with_only_a_mask_among_controlled_ones_is_warned_of(raw, zoo, capsys):
    for seed, name in enumerate("ab"):
        add_clip(raw, f"{name}.mp4", seed)
    add(raw, "control/a.mp4", "b_mask.png")
    scanned(raw, zoo)
    assert "1 clip only a mask, such as b.mp4" in "".join(capsys.readouterr())


def test_a_mask_may_be_of_any_colour_and_one_that_marks_nothing_is_listed(raw):
    for seed, (name, colour) in enumerate({"black": (0, 0, 0), "labels": (1, 1, 1), "red": (255, 0, 0)}.items()):
        add_clip(raw, f"{name}.mp4", seed)
        Image.new("RGB", (32, 32), colour).save(raw / f"{name}_loss_mask.png")
    project = load_project(raw.parents[1], {"train.loss_mask.enabled": True, "curate.holdout": 0})
    latents, _ = extract(project, planned_samples(project))
    assert set(latents.path[latents.reason.str.contains("marks nothing")]) == {"black.mp4", "labels.mp4"}
    red = read_window(raw / "red_loss_mask.png", Window("frames", 0, 1, 1, 32, 32))
    assert Control("file").pixels(red, mask=red)[1].all()
    assert (loss_weights(red, project.model.spec) == 1).all()


def test_a_cut_out_reference_image_is_on_white(tmp_path):
    pixels = np.zeros((32, 16, 4), np.uint8)
    pixels[8:24, 4:12] = 200, 0, 0, 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    [canvas] = read_fitted(tmp_path / "a.png", (32, 32))
    assert [canvas[16, column].tolist() for column in (0, 9, 16)] == [[255] * 3, [255] * 3, [200, 0, 0]]
