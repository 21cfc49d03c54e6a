"""`reelmill review`: the real command, and its page in Chromium."""

import io
import json
import re
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import Error, expect

from pipeline_lib.dataset.edits_file import EditsFile
from pipeline_lib.media.read import read_window
from pipeline_lib.window import Window
from tests.support.browser import opened
from tests.support.captioners import caption_server
from tests.support.footage import add_clip, add_scenes, pan, write_video
from tests.support.projects import SMALL, Workspace, wait_for

HOSTILE = "=<img src=x onerror=alert(1)>"
SETTINGS = {
    "curate.enabled": True,
    "curate.holdout": 0,
    "buckets.table": [{"resolution": 64, "frames": 5}, {"resolution": 64, "frames": 1}],
    "buckets.aspect_ratios": "1:1",
    "runtime.workers": 1,
}
expect.set_options(timeout=30_000)


@pytest.fixture
def workspace(tmp_path):
    """The cards are: the three scenes of film.mp4, frozen.mp4, still.png, zero.mp4 with no caption, and broken.mp4."""
    workspace = Workspace(tmp_path / "project", SMALL | SETTINGS)
    add_scenes(workspace.raw, "film.mp4", 0, caption="a cat walks")
    write_video(workspace.raw / "frozen.mp4", pan(20, speed=0), 12).with_suffix(".txt").write_text(HOSTILE)
    add_clip(workspace.raw, "still.png", 3, size=(72, 128), caption="a cat sits")
    add_scenes(workspace.raw, "zero.mp4", 4, (12,))
    (workspace.raw / "broken.mp4").write_bytes(b"not a video")
    return workspace


@contextmanager
def reviewing(workspace):
    process = workspace.start("reelmill", "review", "--no-browser")
    try:
        said = ""
        while not (address := re.search(r"http://\S+", said)):
            said += (line := process.stdout.readline())
            assert line, said
        listening = [each.laddr.ip for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
        yield address[0]
    finally:
        process.send_signal(signal.SIGTERM)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 0 and "Traceback" not in output, output


@contextmanager
def page_of(workspace):
    with reviewing(workspace) as address, opened(address) as (page, surprises):
        expect(page.locator("article").first).to_be_focused()
        yield page, surprises


def rows(workspace):
    edits = EditsFile.read(workspace.root / "edits.csv")
    return [{name: cell for name, cell in row.cells.items() if cell} for row in edits.rows]


def press(page, *keys):
    """Returns once the last key's change is saved."""
    page.locator("#message").evaluate("element => element.textContent = ''")
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#message")).to_have_text(re.compile("Saved|done|Replaced"))


def test_each_clip_plays_with_its_facts_and_text_stays_text(workspace):
    with page_of(workspace) as (page, surprises):
        cards = page.locator("article")
        expect(page.locator("#counts")).to_have_text("4 training · 0 validation · 3 dropped")
        expect(cards.nth(1)).to_contain_text(
            re.compile(r"2\.00 s, 24 frames.*bucket 64×64, 5 frames.*motion", re.DOTALL)
        )
        assert [cards.nth(1).locator(side).input_value() for side in (".start", ".end")] == ["1", "3"]
        for place, reason in {3: "static", 5: "it has no caption", 6: "not a video"}.items():
            expect(cards.nth(place).locator(".reason")).to_contain_text(reason)
        expect(cards.nth(3).locator("textarea")).to_have_value(HOSTILE)
        expect(cards.nth(1).locator("video")).to_have_js_property("duration", 2)
        expect(cards.nth(1).locator("video")).not_to_have_js_property("currentTime", 0)

        page.locator("#show").select_option("in use")
        page.locator("#sort").select_option("length")
        page.locator("#descending").check()
        page.locator("#search").fill("CAT walks")
        expect(cards.locator(".length")).to_have_text([re.compile(f"^{seconds}") for seconds in (2, 1, 1)])
        assert not surprises and not (workspace.root / "edits.csv").exists()


def test_the_keyboard_edits_and_each_step_can_be_undone(workspace):
    first, second = ({"path": "film.mp4", "start": f"{a}.000", "end": f"{b}.000"} for a, b in ((0, 1), (1, 3)))
    with page_of(workspace) as (page, surprises):
        press(page, "d")
        assert rows(workspace) == [first | {"keep": "no"}]
        press(page, "k")
        assert rows(workspace) == []
        press(page, "ArrowRight", "e", "Control+a", *"a dog", "Enter")
        press(page, "v")
        assert rows(workspace) == [second | {"caption": "a dog", "split": "validation"}]
        press(page, "t", *"1.5", "Enter")
        expect(page.locator("article:focus .start")).to_have_value("1.5")
        expect(page.locator("article").nth(1)).to_contain_text("trimmed off")
        trimmed = rows(workspace)
        assert trimmed == [second | {"start": "1.500", "join": "yes", "caption": "a dog", "split": "validation"}]

        press(page, "h", *"cat", "Tab", *"fox", "Enter")
        expect(page.locator("#message")).to_have_text("Replaced in 3 captions.")
        press(page, "u")
        assert rows(workspace) == trimmed
        press(page, "Shift+U")
        page.locator("article", has_text="trimmed off").focus()
        press(page, "v")  # and it stays out
        page.locator("article", has_text="zero.mp4").locator("textarea").fill("typed in")
        press(page, "Enter")
        expect(page.locator("#counts")).to_have_text("4 training · 1 validation · 3 dropped")
        assert not surprises
    workspace.run_stages("prepare", "scan", "curate", "caption", "plan")
    samples = workspace.table("samples").sort_values(["path", "start"]).drop_duplicates("clip_id")
    assert samples["captions"].explode().tolist() == ["a fox walks", "a dog", "a fox walks", "a fox sits", "typed in"]
    assert samples.iloc[1][["start", "split"]].tolist() == [1.5, "holdout"]


def test_typing_ahead_of_a_slow_server_loses_nothing(workspace):
    with page_of(workspace) as (page, surprises):
        held = []
        page.route("**/change", lambda route: held.append(route))
        keys = ["ArrowRight", "t", *"1.5", "Enter", "v", "e", "Control+a", *"one", "Enter", "e", "Control+a", *"sec"]
        for key in keys:
            page.keyboard.press(key)
        page.unroute("**/change")
        for route in held:
            with suppress(Error):  # Unrouting may have let it go already.
                route.continue_()
        wait_for(lambda: page.title() and rows(workspace) and rows(workspace)[0].get("caption") == "one", seconds=30)
        press(page, *"ond", "Enter")
        wait_for(lambda: rows(workspace)[0]["caption"] != "one", seconds=30)
        [row] = rows(workspace)
        assert (row["start"], row["split"], row["caption"]) == ("1.500", "validation", "second")
        expect(page.locator("article:focus video")).to_have_js_property("duration", 1.5)
        assert not surprises


def test_the_picture_is_the_crop_that_training_gets(workspace):
    def trained():
        workspace.run_stages("prepare", "scan", "curate", "caption", "plan")
        [row] = workspace.table("samples").query("path == 'still.png'").itertuples()
        return read_window(workspace.raw / "still.png", Window.of(row))[0].astype(int)

    with page_of(workspace) as (page, surprises):
        card = page.locator("article", has_text="still.png")
        card.focus()
        expect(card.locator("img")).to_have_js_property("naturalWidth", 128)

        def shown():
            picture = Image.open(io.BytesIO(card.locator(".window").screenshot())).convert("RGB")
            return np.asarray(picture.resize((64, 64)), int)

        centred = trained()
        assert np.abs(shown() - centred).mean() < 15
        for key in ("Shift+ArrowLeft", "Shift+ArrowLeft", "+"):
            press(page, key)
        box = card.locator(".window").bounding_box()
        page.locator("#message").evaluate("element => element.textContent = ''")
        page.mouse.move(box["x"] + 50, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + 350, box["y"] + 50)
        page.mouse.up()
        expect(page.locator("#message")).to_have_text("Saved to edits.csv")
        [row] = rows(workspace)
        assert row["crop_left"] == "0"
        moved = trained()
        assert np.abs(shown() - moved).mean() < 15 < 40 < np.abs(centred - moved).mean()
        assert not surprises


def test_a_spreadsheets_changes_are_kept_and_a_wrong_file_is_never_written_over(workspace):
    path = workspace.root / "edits.csv"
    with page_of(workspace) as (page, _):
        press(page, "d")
        path.write_text("path;keep;notes\nfrozen.mp4;yes;my favourite\ngone.mp4;no;\n")
        press(page, "v")
        assert rows(workspace)[:2] == [
            {"path": "frozen.mp4", "keep": "yes", "notes": "my favourite"},
            {"path": "gone.mp4", "keep": "no"},
        ]
        assert path.read_text("utf-8-sig").startswith("path;keep;notes;") and len(rows(workspace)) == 3
        expect(page.locator("#unmatched")).to_contain_text("gone.mp4")
        path.write_text("path,keep\nfilm.mp4,perhaps\n")
        for _ in range(2):
            page.keyboard.press("d")
            expect(page.locator("#message")).to_contain_text("edits.csv, line 2: keep is 'perhaps'")
        assert path.read_text() == "path,keep\nfilm.mp4,perhaps\n"


def test_it_shows_the_models_captions_and_the_losses_of_a_run(workspace):
    with caption_server() as server:
        workspace.set(
            {"caption.model": "a", "caption.url": server.url, "train.steps": 8, "evaluate.samples_per_prompt": 0}
        )
        (workspace.root / "edits.csv").write_text("path,split\nstill.png,validation\n")
        workspace.run_stages("prepare", "scan", "curate", "caption", "plan", "extract", "buckets", "train", "evaluate")
    with page_of(workspace) as (page, _):
        card = page.locator("article", has_text="zero.mp4")
        expect(card.locator("textarea")).to_have_value(server.asked[0].caption)
        expect(page.locator(".scores", has_text="loss ")).to_have_count(5)
        card.focus()
        press(page, "t", *"0.25", "Enter")
        assert rows(workspace)[-1]["caption"] == server.asked[0].caption


def test_it_answers_only_with_the_token_and_serves_only_clips(workspace):
    with reviewing(workspace) as address:
        parts = urlsplit(address)

        def status(path, content=None, **headers):
            request = urllib.request.Request(f"http://{parts.netloc}{path}", content, headers)
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                    return response.status
            except urllib.error.HTTPError as error:
                return error.code

        drop = json.dumps({"id": "0_0.0_1.0", "keep": False}).encode()
        for query in ("", "?token=wrong", "?token=%C3%A9"):
            assert {status(path + query) for path in ("/", "/clips", "/preview/0_0.0_1.0", "/static/review.js")} == {
                403
            }
            assert status(f"/change{query}", drop) == 403
        assert status(f"/clips?{parts.query}", Host="elsewhere.example") == 400
        assert not (workspace.root / "edits.csv").exists()
        assert status(f"/preview/0_0.0_1.0?{parts.query}") == status(f"/change?{parts.query}", drop) == 200
        for path in ("/preview/params.yaml", "/preview/..%2Fparams.yaml", "/static/..%2Fserver.py", "/edits.csv"):
            assert status(f"{path}?{parts.query}") in (404, 409)
        for wrong in (b"{", b'{"id": "0_0.0_1.0", "crop": [0, 0, 500, 0]}', b'{"id": "0_0.0_1.0", "times": [9, 10]}'):
            assert status(f"/change?{parts.query}", wrong) in (400, 409)
        assert len(rows(workspace)) == 1


def test_a_clips_extra_inputs_play_beside_it(tmp_path, zoo):
    settings = zoo.settings("vace") | {"train.control.file": 1, "train.control.references": 1}
    workspace = Workspace(tmp_path / "project", SMALL | SETTINGS | settings)
    add_scenes(workspace.raw, "film.mp4", 0, (12,), caption="a cat walks")
    add_scenes(workspace.raw, "control/film.mp4", 1, (12,))
    Image.new("RGB", (30, 60), "red").save(workspace.raw / "film_ref.png")
    with page_of(workspace) as (page, surprises):
        expect(page.locator("article")).to_have_count(1)
        expect(page.locator(".inputs figcaption")).to_have_text(["control video", "reference image"])
        expect(page.locator(".inputs video")).to_have_js_property("paused", False)
        expect(page.locator(".inputs img")).to_have_js_property("naturalWidth", 256)
    assert surprises == []
