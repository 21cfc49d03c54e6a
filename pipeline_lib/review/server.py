"""`reelmill review`: the page's server. It listens on loopback, and answers only requests that carry its token."""

import gc
import secrets
import signal
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from flask import Flask, Response, abort, render_template, request, send_file
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from waitress import create_server

from pipeline_lib.console import pluralize, say, silenced
from pipeline_lib.dataset.edits import TRIMMED
from pipeline_lib.errors import ReelmillError
from pipeline_lib.footage import edits_of
from pipeline_lib.project import UPGRADE_STAGES, Project
from pipeline_lib.review.catalogue import Catalogue
from pipeline_lib.review.editing import Cells, EditedClips
from pipeline_lib.review.previews import Previews
from pipeline_lib.review.selection import FILTERS, SORTS, matching, ordered
from pipeline_lib.tables import CaptionFrom
from pipeline_lib.utils import input_limits
from pipeline_lib.window import CROP_COLUMNS

_HOST = "127.0.0.1"
_PAGE = 24
_UNMATCHED_SHOWN = 200
_THREADS = 12
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; media-src blob:; "
    "img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

Seconds = Annotated[float, Field(ge=0, lt=1e9)]
Pixels = Annotated[int, Field(ge=0, lt=10**6)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Selection(_Request):
    show: Literal[tuple(FILTERS)] = "all"  # type: ignore[valid-type]
    search: str = ""


class _Listing(_Selection):
    sort: Literal[tuple(SORTS)] = "file"  # type: ignore[valid-type]
    descending: bool = False
    page: Annotated[int, Field(ge=0)] = 0


class _Replacement(_Selection):
    find: Annotated[str, Field(min_length=1)]
    replacement: str


class _Change(_Request):
    id: str
    keep: bool | None = None
    caption: str | None = None
    split: Literal["train", "validation"] | None = None
    crop: tuple[Pixels, Pixels, Pixels, Pixels] | None = None
    times: tuple[Seconds, Seconds] | None = None
    reset: bool = False

    def cells(self) -> dict[str, str]:
        cells = {}
        if self.keep is not None:
            cells["keep"] = "yes" if self.keep else "no"
        if self.caption is not None:
            cells["caption"] = self.caption.strip()
        if self.split:
            cells["split"] = self.split
        if self.crop:
            cells |= dict(zip(CROP_COLUMNS, map(str, self.crop), strict=True))
        return cells


def review(root: Path, port: int, opens_browser: bool) -> None:
    project = Project.load(root / "params.yaml", root)
    project.check_sources(root / "params.yaml")
    if not project.has_caption_stage:
        raise ReelmillError(f"this project's stages would ignore edits.csv. {UPGRADE_STAGES}")
    say("Reading the footage")
    token = secrets.token_urlsafe(24)
    with review_app(project, token) as app:
        try:
            server: Any = create_server(app, host=_HOST, port=port, threads=_THREADS)
        except OSError as error:
            raise ReelmillError(f"port {port} cannot be used ({error.strerror}). Give another --port.") from error
        address = f"http://{_HOST}:{server.effective_port}/?token={token}"
        gc.freeze()  # Or each collection would go through every clip.
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the previews are deleted
        with closing(server), suppress(KeyboardInterrupt):
            say(f"Review the clips at {address}\nEach change is saved to edits.csv at once. Ctrl-C ends.")
            if opens_browser:
                threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
            server.run()


@contextmanager
def review_app(project: Project, token: str) -> Iterator[Flask]:
    with silenced(progress=True):
        catalogue = Catalogue(project, edits_of(project))
    edited = EditedClips(catalogue, project.edits_path, project.params.data.encoding)
    with (
        tempfile.TemporaryDirectory(prefix="reelmill-review-") as folder,
        closing(Previews(Path(folder), project.workers)) as previews,
    ):
        yield _make_app(project.root.name, catalogue, edited, previews, token)


def _make_app(title: str, catalogue: Catalogue, edited: EditedClips, previews: Previews, token: str) -> Flask:
    app = Flask(__name__)
    app.config.update(TRUSTED_HOSTS=[_HOST, "localhost"], MAX_CONTENT_LENGTH=4 * input_limits.CAPTION_BYTES)
    lock = threading.Lock()

    @contextmanager
    def current() -> Iterator[None]:
        with lock:
            edited.follow_file()
            yield

    def state() -> dict[str, Any]:
        clips = edited.clips
        in_use = [each.clip["split"] for each in clips if not each.reason]
        unmatched = edited.unmatched
        return {
            "counts": {
                "training": in_use.count("train"),
                "validation": in_use.count("holdout"),
                "dropped": len(clips) - len(in_use),
            },
            "can_undo": edited.can_undo,
            "can_redo": edited.can_redo,
            "unmatched": [f"{row.path} {_times(row.cells)}: {why}" for row, why in unmatched[:_UNMATCHED_SHOWN]],
            "unmatched_count": len(unmatched),
        }

    @app.before_request
    def check_token() -> None:
        # No cookie: a browser would send it to every other port of this host, and with other sites' requests.
        given = request.headers.get("X-Token") or request.args.get("token", "")
        if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            abort(403, "Open the address that `reelmill review` printed, with its token.")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["Referrer-Policy"] = "no-referrer"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-store"
        return response

    @app.errorhandler(ReelmillError)
    def explain(error: ReelmillError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 409

    @app.errorhandler(ValidationError)
    def refuse(error: ValidationError) -> tuple[dict[str, str], int]:
        first = error.errors()[0]
        return {"error": f"Not saved: {'.'.join(map(str, first['loc'][:1]))}: {first['msg']}."}, 400

    @app.get("/")
    def page() -> str:
        return render_template("review.html", title=title, token=token, filters=FILTERS, sorts=SORTS)

    @app.get("/clips")
    def list_clips() -> dict[str, Any]:
        asked = _Listing.model_validate({name: value for name, value in request.args.items() if name != "token"})
        with current():
            found = ordered(matching(edited.clips, asked.show, asked.search), asked.sort, asked.descending)
            pages = max(1, -(-len(found) // _PAGE))
            number = min(asked.page, pages - 1)
            clips = [each.as_json() for each in found[number * _PAGE : (number + 1) * _PAGE]]
            return state() | {"clips": clips, "found": len(found), "page": number, "pages": pages}

    @app.get("/preview/<clip_id>")
    @app.get("/preview/<clip_id>/<int:extra_input>")
    def preview(clip_id: str, extra_input: int | None = None) -> Response:
        with lock:  # By a clip's id, so that no request names a file.
            clip = catalogue.preview_of(edited.find(clip_id), extra_input)
        return send_file(previews.get(clip))

    @app.post("/change")
    def change() -> dict[str, Any]:
        asked = _Change.model_validate_json(request.get_data())
        with current():
            shown = edited.find(asked.id)
            cells = asked.cells()
            if cells.get("caption") == "":
                raise ReelmillError("Not saved: a caption cannot be empty. Reset takes back your own.")
            message = "Saved to edits.csv"
            if asked.reset:
                edited.reset(shown)
            elif asked.times:
                if shown.caption_from == CaptionFrom.MODEL:  # Or it would be asked for again, for the new times.
                    cells.setdefault("caption", shown.captions[0])
                if joined := edited.move_ends(shown, *asked.times, cells):
                    message = f"Saved, and joined with {pluralize(joined, 'other clip')}"
            elif cells:
                edited.change([(shown, cells)])
                if asked.keep and edited.find(asked.id).reason:
                    message = "It is kept, but still not used: see its reason"
            return state() | {"message": message, "clips": [each.as_json() for each in edited.of_file(shown.file)]}

    @app.post("/replace")
    def replace() -> dict[str, Any]:
        asked = _Replacement.model_validate_json(request.get_data())
        with current():
            listed = (
                each for each in matching(edited.clips, asked.show, asked.search) if "is_rejected" not in each.clip
            )
            listed = (each for each in listed if each.reason != TRIMMED)
            found = [each for each in listed if any(asked.find in caption for caption in each.captions)]
            texts = ((each, each.captions[0].replace(asked.find, asked.replacement).strip()) for each in found)
            wishes = [(each, {"caption": text}) for each, text in texts if text and len(each.captions) == 1]
            edited.change(wishes)
            message = f"Replaced in {pluralize(len(wishes), 'caption')}."
            if skipped := len(found) - len(wishes):
                message += f" Skipped {skipped:,} that would be empty or have several captions."
            return {"message": message}

    @app.post("/<any(undo, redo):direction>")
    def travel(direction: str) -> dict[str, Any]:
        with current():
            if direction == "undo":
                edited.undo()
            else:
                edited.redo()
            return state()

    return app


def _times(cells: Cells) -> str:
    start, end = cells.get("start", ""), cells.get("end", "")
    return f"({start or '…'} to {end or '…'})" if start or end else "(all of it)"
