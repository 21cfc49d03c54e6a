"""Captions from an OpenAI-compatible server, several requests at a time."""

import base64
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import openai
from PIL import Image

from pipeline_lib.captioning.request import Answer, CaptionJob, decoded
from pipeline_lib.config.schema import Caption
from pipeline_lib.console import pluralize, printable, progress, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.store import Store
from pipeline_lib.utils.ray_tasks import Workers

_KEY_VARIABLE = "OPENAI_API_KEY"
_NO_KEY = "none"  # The client insists on one, and a local server ignores it.
_REFUSAL_CODES = ("content_filter", "content_policy_violation")
_REJECTED_STATUSES = (400, 413, 422)
_REJECTIONS_IN_A_ROW = 8
_IDLE_S = 20.0
_WAITS_BETWEEN_NOTES = 6
_JPEG_QUALITY = 90
_KEPT = "The captions so far are kept."


class _Rejected(Exception):
    """The server will not take this request. Its set-up may be the cause, so this is not stored as the clip's."""


def caption_on_server(
    settings: Caption, store: Store, jobs: Sequence[CaptionJob], workers: Workers
) -> dict[str, Answer]:
    """Stores the answers. Returns the requests that the server rejected, by key."""
    say(f"Sending frames of {pluralize(len(jobs), 'clip')} to {settings.url} (caption.url)")
    rejected = {}
    in_a_row = 0
    with (
        store.captions.writer({"model": settings.model}) as writer,
        progress("caption", len(jobs)) as bar,
        closing(decoded(jobs, workers)) as ready,
    ):
        server = _Server(settings, when_idle=writer.flush)
        for job, outcome in server.answers(ready):
            if isinstance(outcome, Answer):
                job.store(outcome, writer, settings)
                in_a_row = 0
            else:
                rejected[job.key] = Answer(f"the server rejected it: {outcome}", failed=True)
                in_a_row += 1
                if in_a_row == _REJECTIONS_IN_A_ROW or len(rejected) == len(jobs):
                    cause = f"{settings.url} (caption.url) rejects the request for {job.file.path.name}: {outcome}"
                    fix = (
                        "Check that its model takes images; or lower caption.max_images or caption.resolution; or, if "
                        "the clip is the cause, write its caption in edits.csv"
                    )
                    server.stop(ReelmillError(f"{cause}. {fix}. {_KEPT}"))
            bar.update()
    return rejected


class _Server:
    def __init__(self, settings: Caption, when_idle: Callable[[], None]) -> None:
        """`when_idle` is called whenever no answer has come for a while."""
        self._settings = settings
        self._when_idle = when_idle
        self._key = os.environ.get(_KEY_VARIABLE, "").strip() or _NO_KEY
        if not (self._key.isascii() and self._key.isprintable()):
            raise ReelmillError(f"{_KEY_VARIABLE} has a character that no API key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=settings.url, api_key=self._key, timeout=settings.timeout, max_retries=settings.retries
        )
        self._error: Exception | None = None

    def stop(self, error: Exception) -> None:
        """Send no more. `answers` raises the error once the requests that are under way have ended."""
        self._error = self._error or error

    def answers(
        self, ready: Iterable[tuple[CaptionJob, np.ndarray | Answer]]
    ) -> Iterator[tuple[CaptionJob, Answer | _Rejected]]:
        finished: SimpleQueue[tuple[CaptionJob, Answer | Exception]] = SimpleQueue()
        running = 0

        def send(job: CaptionJob, frames: np.ndarray) -> None:
            try:
                finished.put((job, self._ask(job, frames)))
            except Exception as error:
                finished.put((job, error))

        def collect(leave_running: int) -> Iterator[tuple[CaptionJob, Answer | _Rejected]]:
            nonlocal running
            waits = 0
            while running > leave_running or not finished.empty():
                try:
                    job, outcome = finished.get(timeout=_IDLE_S)
                except Empty:
                    waits += 1
                    self._wait(waits, running)
                    continue
                waits = 0
                running -= 1
                if isinstance(outcome, Answer | _Rejected):
                    yield job, outcome
                else:
                    self.stop(outcome)

        for job, frames in ready:
            if isinstance(frames, Answer):
                yield job, frames
                continue
            # Daemons, so that Ctrl-C need not wait for a server that does not answer.
            threading.Thread(target=send, args=(job, frames), daemon=True).start()
            running += 1
            yield from collect(leave_running=self._settings.concurrency - 1)
            if self._error:
                break
        yield from collect(leave_running=0)
        if self._error:
            raise self._error

    def _wait(self, waits: int, running: int) -> None:
        """The client tries again without a word, so a server that is stuck would look like one at work."""
        self._when_idle()
        if waits % _WAITS_BETWEEN_NOTES == 0:
            say(
                f"No answer for {waits * _IDLE_S:g} s to {pluralize(running, 'request')}. If the server is slow, lower "
                "caption.concurrency or caption.max_images, or raise caption.timeout."
            )

    def _ask(self, job: CaptionJob, frames: np.ndarray) -> Answer:
        images = [{"type": "image_url", "image_url": {"url": _data_url(frame)}} for frame in frames]
        messages = [{"role": "user", "content": [*images, {"type": "text", "text": job.prompt}]}]
        try:
            choice = self._complete(messages).choices[0]
            refusal, text = choice.message.refusal, choice.message.content or ""
            if refusal or choice.finish_reason == "content_filter":
                return Answer.refusal(self._scrubbed(refusal or "its content filter"))
            return Answer.of(text, was_cut_off=choice.finish_reason == "length")
        except openai.APIStatusError as error:
            if error.code in _REFUSAL_CODES:
                return Answer.refusal(self._words_of(error))
            if error.status_code in _REJECTED_STATUSES:
                raise _Rejected(self._words_of(error)) from None
            raise self._failure(job, self._explain_status(error)) from None
        except openai.APITimeoutError:
            cause = f"it did not answer in {self._settings.timeout:g} s"
            raise self._failure(job, f"{cause}. Raise caption.timeout, or lower caption.concurrency") from None
        except openai.APIConnectionError as error:
            cause = f"it cannot be reached ({self._scrubbed(str(error.__cause__ or error))})"
            raise self._failure(job, f"{cause}. Start the server, or correct the URL") from None
        except (openai.APIError, AttributeError, IndexError, TypeError, ValueError):
            cause = "its answer is no chat completion"
            raise self._failure(job, f"{cause}. Check the URL, which mostly ends in /v1") from None

    def _complete(self, messages: list[Any]) -> Any:
        settings = self._settings
        assert settings.model
        return self._client.chat.completions.create(
            model=settings.model, messages=messages, max_tokens=settings.max_tokens, temperature=0
        )

    def _explain_status(self, error: openai.APIStatusError) -> str:
        status = error.status_code
        if status in (401, 403):
            fix = f"Put its API key in the environment variable {_KEY_VARIABLE}"
        elif status == 404:
            fix = "Check that caption.model is a name that it serves, and the URL, which mostly ends in /v1"
        elif status == 429:
            fix = "Lower caption.concurrency or raise caption.retries, and check your quota"
        else:
            fix = "See the server's log. If only this clip fails, write its caption in edits.csv"
        return f"it answers {status} ({self._words_of(error)}). {fix}"

    def _failure(self, job: CaptionJob, explanation: str) -> ReelmillError:
        name = printable(job.file.path.name)
        return ReelmillError(f"{self._settings.url} (caption.url) gave no caption for {name}: {explanation}. {_KEPT}")

    def _words_of(self, error: openai.APIStatusError) -> str:
        body = error.body
        return self._scrubbed(str(body.get("message", body) if isinstance(body, dict) else body or error.message))

    def _scrubbed(self, text: str) -> str:
        """A server may repeat the key in its error, which is shown and kept."""
        if self._key != _NO_KEY:
            text = text.replace(self._key, f"${_KEY_VARIABLE}")
        return printable(" ".join(text.split())[:300])


def _data_url(frame: np.ndarray) -> str:
    content = io.BytesIO()
    Image.fromarray(frame).save(content, "jpeg", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
