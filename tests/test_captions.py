"""The stage `caption`, against a server that is made to misbehave and against real models."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from PIL import Image, ImageDraw

from pipeline_lib.captioning import server as server_module
from pipeline_lib.captioning.caption import caption_clips
from pipeline_lib.captioning.request import Answer
from pipeline_lib.cli.main import main
from pipeline_lib.config.load import ParamsError
from pipeline_lib.errors import ReelmillError
from pipeline_lib.footage import curate_footage
from pipeline_lib.media import read_frames
from pipeline_lib.store import Store
from tests.support.captioners import caption_server, completion, error, save_tiny_qwen
from tests.support.footage import add_clip, add_scenes, write_video
from tests.support.hub import local_hub
from tests.support.projects import SMALL, Workspace, load_project, stages_run, wait_for

SETTINGS = {"curate.enabled": True, "runtime.workers": 1}
KEY = "sk-not-to-be-written-down"


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def server():
    with caption_server() as captioner:
        yield captioner


def served_by(server, **settings):
    own = {f"caption.{key}": value for key, value in settings.items()}
    return SETTINGS | {"caption.model": "some/model", "caption.url": server.url} | own


def captioned(root, settings):
    project = load_project(root, settings)
    return caption_clips(project, curate_footage(project))


def texts(clips):
    return [each.reason or each.captions[0] for each in clips.itertuples()]


def is_written_anywhere(text, root):
    return any(text.encode() in path.read_bytes() for path in root.rglob("*") if path.is_file())


def test_only_clips_without_a_persons_caption_are_asked_for_and_none_twice(server, tmp_path):
    raw = tmp_path / "data/raw"
    film = add_scenes(raw, "bare.mp4", 0)
    add_scenes(raw, "shared.mp4", 1, (12, 12), caption="two scenes")
    add_scenes(raw, "single.mp4", 2, (12,), caption="one scene")
    (tmp_path / "edits.csv").write_text("path,start,caption\nbare.mp4,0,mine\nshared.mp4,1,mine too\n")
    settings = served_by(server, concurrency=1) | {"runtime.workers": 1}  # so that clips are asked for in order
    first = texts(captioned(tmp_path, settings))
    assert first == ["mine", *(each.caption for each in server.asked), "two scenes", "mine too", "one scene"]
    middle = server.asked[0]
    assert np.abs(middle.frames.astype(int) - read_frames(film, [1.25, 1.75, 2.25, 2.75])).mean() < 6
    assert (middle.body["model"], middle.body["temperature"]) == ("some/model", 0)
    assert f"Bearer {KEY}" in middle.headers.values() and not is_written_anywhere(KEY, tmp_path)

    film.rename(raw / "a renamed.mp4")
    (tmp_path / "edits.csv").write_text("path,start,caption,crop_left\na renamed.mp4,0,mine,\na renamed.mp4,1,,9\n")
    assert texts(captioned(tmp_path, settings | {"buckets.fps": 12}))[:3] == first[:3]
    assert len(server.asked) == 2
    replaced = texts(captioned(tmp_path, settings | {"caption.replace_shared": True}))
    assert replaced == [*first[:3], *(each.caption for each in server.asked[2:]), "one scene"] and len(replaced) == 6
    for change in ({"caption.prompt": "Say what you see."}, {"caption.model": "other"}, {"caption.fps": 4}):
        server.asked.clear()
        captioned(tmp_path, settings | change)
        assert len(server.asked) == 2
        assert (server.asked[0].parts[-1]["text"] == "Say what you see.") == ("caption.prompt" in change)


def test_the_default_prompt_suits_the_family_and_an_image(server, tmp_path, tiny_wan):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (12,))
    add_clip(tmp_path / "data/raw", "b.png", 1, size=(1024, 2048)).with_suffix(".txt").unlink()
    for model in ("scratch", tiny_wan):
        captioned(tmp_path, served_by(server, concurrency=1) | {"model.name": model})
    prompts = [each.parts[-1]["text"] for each in server.asked]
    assert [("this image" in each, "camera" in each) for each in prompts] == [(0, 0), (1, 0), (0, 1), (1, 1)]
    assert server.asked[1].frames.shape == (1, 362, 724, 3)


def test_a_bad_answer_costs_its_clip_and_is_listed_and_remembered(server, tmp_path, capsys):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (12,) * 8)
    answers = [
        completion(" \n"),
        completion("It goes on and", "length"),
        completion(None, refusal="No."),
        completion("I\u2019m sorry, but I can't help with that."),
        error(400, "Flagged.", "content_policy_violation"),
        error(400, f"Too many images for {KEY}"),
        completion("<think>Hm.</think>\nA dog\nruns."),
    ]
    server.answer = lambda number, _: answers[number] if number < len(answers) else None
    settings = served_by(server, concurrency=1)
    found = texts(captioned(tmp_path, settings))
    words = [
        "empty",
        "cut off",
        "refused: No.",
        "refused: I",
        "refused: Flagged",
        "Too many images for $OPENAI_API_KEY",
    ]
    # Which clip gets which answer depends on the order in which they are decoded.
    assert [sum(word in text for text in found) for word in words] == [1] * 6 and "A dog runs." in found
    said = capsys.readouterr().out
    assert "Dropped for want of a caption: 6" in said and said.count(".00 s): not captioned") == 6

    again = texts(captioned(tmp_path, settings))
    assert [words[-1] in text for text in found] == [now != text for now, text in zip(again, found, strict=True)]
    assert len(server.asked) == 9  # only the rejected request, which may have been the server's fault
    assert captioned(tmp_path, settings | {"caption.max_tokens": 800})["kept"].all()
    assert len(server.asked) == 14


def test_requests_run_side_by_side_and_wait_as_long_as_they_are_told(server, tmp_path):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (12,) * 6)
    together, times, running = threading.Barrier(3, timeout=60), {}, set()

    def answer(number, asked):
        running.add(number)
        times.setdefault(asked.caption, []).append((time.monotonic(), len(running)))
        if number < 3:
            together.wait()
        running.remove(number)
        return error(429, "Slow down", Retry_After=1) if number == 0 else None

    server.answer = answer
    assert captioned(tmp_path, served_by(server, concurrency=3))["kept"].all()
    (refused, _), (again, _) = times[server.asked[0].caption]
    assert again - refused >= 1
    assert max(at_once for each in times.values() for _, at_once in each) == 3


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: error(503, "Loading"), r"it answers 503 \(Loading\)"),
        (lambda: error(401, f"Wrong key {KEY}"), r"Wrong key \$OPENAI_API_KEY.*environment variable"),
        (lambda: error(404, "No such model"), "Check that caption.model"),
        (lambda: (200, ["something else"], {}), "no chat completion"),
        (lambda: time.sleep(3), "did not answer in 1 s. Raise caption.timeout"),
    ],
)
def test_a_failing_server_stops_the_stage_and_nothing_is_lost(server, tmp_path, answer, message):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (12,) * 4)
    server.answer = lambda number, _: answer() if number >= 2 else None
    with pytest.raises(ReelmillError, match=f"caption.url.*a.mp4: .*{message}"):
        captioned(tmp_path, served_by(server, concurrency=1, retries=0, timeout=1))
    server.answer = None
    assert captioned(tmp_path, served_by(server))["kept"].all()
    assert len(server.asked) == 5


def test_a_server_that_is_gone_or_takes_no_images_stops_the_stage(tmp_path):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (12, 12))
    with caption_server() as server:
        server.answer = lambda *_: error(400, "This model takes no images")
        with pytest.raises(ReelmillError, match=r"rejects the request .*takes no images"):
            captioned(tmp_path, served_by(server))
    with pytest.raises(ReelmillError, match=r"cannot be reached.*Start the server"):
        captioned(tmp_path, served_by(server, retries=0))


def test_captions_reach_the_disk_while_a_server_stalls(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(server_module, "_IDLE_S", 0.05)
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (12, 12))

    def stall(number, _):
        if number:
            wait_for(lambda: Store(tmp_path / "data/store").captions.keys(), seconds=10)
            time.sleep(0.6)

    server.answer = stall
    assert captioned(tmp_path, served_by(server, concurrency=1, retries=0))["kept"].all()
    assert "No answer for" in capsys.readouterr().out


@pytest.mark.parametrize("url", ["localhost:8000", "https://me:secret@host/v1", "https://host/v1?key=secret"])
def test_a_url_can_hold_no_secret(tmp_path, url):
    with pytest.raises(ParamsError, match=r"caption\.url: .*OPENAI_API_KEY"):
        load_project(tmp_path, {"caption.model": "a", "caption.url": url})


@pytest.mark.parametrize("text", ["I-beams rise over a site.", "Sorry-looking dogs wait.", "A man says I can't go."])
def test_a_caption_is_not_taken_for_a_refusal(text):
    assert Answer.of(text, was_cut_off=False) == Answer(text)


def test_a_preamble_is_taken_off_and_an_excuse_is_a_refusal():
    assert Answer.of("Sure! Here is a description of the video:\n\nA dog runs.", False) == Answer("A dog runs.")
    assert Answer.of("As an AI, I cannot describe this.", False).failed


def test_the_forecast_and_status_count_the_work_and_ask_for_none(server, tmp_path, monkeypatch, capsys):
    workspace = Workspace(tmp_path / "project", SMALL | served_by(server))
    add_scenes(workspace.raw, "a.mp4", 0)
    monkeypatch.chdir(workspace.root)
    main(["forecast", "--gpu-gib", "24"])
    main(["status"])
    said = capsys.readouterr().out
    assert "Captions to write: 3, from 8 frames" in said and "Captioning: 3 clips" in said and "and 4 texts" in said
    assert not server.asked
    assert workspace.newly_encoded()[1] == 4
    assert set(workspace.table("samples")["captions"].explode()) == {each.caption for each in server.asked}


@pytest.mark.slow
def test_a_hub_model_is_fetched_only_once_a_clip_needs_it_and_two_processes_write_the_same(tmp_path, monkeypatch):
    model = save_tiny_qwen(tmp_path / "qwen")
    root = tmp_path / "project"
    add_scenes(root / "data/raw", "a.mp4", 0, (12,), caption="mine")
    settings = SETTINGS | {"caption.model": "org/qwen"}
    with local_hub({"org/qwen": model}, tmp_path / "cache", monkeypatch) as fetched:
        assert texts(captioned(root, settings)) == ["mine"] and not fetched
        add_scenes(root / "data/raw", "b.mp4", 1)
        alone = texts(captioned(root, settings))
        assert "model.safetensors" in fetched
    assert len(set(alone)) == 4 and all(text.startswith("w") for text in alone[1:])
    assert texts(captioned(root, settings)) == alone  # with the hub gone
    assert texts(captioned(root, SETTINGS | {"caption.model": model, "runtime.processes": 2})) == alone
    cut_off = captioned(root, SETTINGS | {"caption.model": model, "caption.prompt": "w1", "caption.max_tokens": 3})
    assert all("cut off" in text for text in texts(cut_off)[1:])


def test_a_wrong_model_is_named(tmp_path, tiny_wan):
    add_scenes(tmp_path / "data/raw", "a.mp4", 0, (12,))
    with pytest.raises(ParamsError, match=r"caption\.model: there is no folder"):
        load_project(tmp_path, {"caption.model": "nothing"})
    with pytest.raises(ReelmillError, match=r"\(caption\.model\) cannot be loaded as a vision-language model"):
        captioned(tmp_path, SETTINGS | {"caption.model": tiny_wan / "text_encoder"})


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_server_and_dvc_goes_on_from_there(server, tmp_path):
    workspace = Workspace(tmp_path / "project", SMALL | served_by(server, concurrency=1))
    add_scenes(workspace.raw, "a.mp4", 0)
    released = threading.Event()
    server.answer = lambda number, _: number == 2 and released.wait(120) and None
    process = workspace.start("dvc", "repro", "plan")
    wait_for(lambda: len(server.asked) == 3, process)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[0]
    released.set()
    assert "Captions: asked for 1, reused 2" in workspace.dvc("repro", "plan")
    (workspace.root / "edits.csv").write_text("path,start,keep\na.mp4,0,no\n")
    output = workspace.dvc("repro", "plan")
    assert {"curate", "caption", "plan"} <= stages_run(output) and "asked for 0, reused 2" in output


@pytest.mark.slow
def test_a_real_model_tells_what_each_clip_shows(tmp_path, monkeypatch):
    """It downloads 0.5 GB, which is kept in the hub's usual cache."""
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.delenv("XDG_CACHE_HOME")
    asked = {"prompt": "What colour is the circle? Answer in one word.", "max_images": 2}
    own = {"caption": {"model": "HuggingFaceTB/SmolVLM-256M-Instruct"} | asked}
    workspace = Workspace(tmp_path / "project", SMALL | own)
    for colour in ("red", "blue"):
        frames = [Image.new("RGB", (128, 128), "white") for _ in range(8)]
        for number, frame in enumerate(frames):
            ImageDraw.Draw(frame).circle((40 + 6 * number, 64), 32, colour)
        write_video(workspace.raw / f"{colour}.mp4", np.stack(frames))
    workspace.dvc("repro", "plan")
    samples = workspace.table("samples")
    assert all(row.path.removesuffix(".mp4") in row.captions[0].lower() for row in samples.itertuples())
    assert samples["path"].nunique() == 2 and "SmolVLM" in (workspace.root / "models.lock").read_text()
