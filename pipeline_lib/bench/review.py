"""How quickly the review page's server answers for a large dataset, beside the same for a small one."""

import csv
import os
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from werkzeug.test import TestResponse

from pipeline_lib.bench.footage import caption, distinct_copy, write_footage
from pipeline_lib.bench.timing import Comparison
from pipeline_lib.console import silenced
from pipeline_lib.footage import curate_footage
from pipeline_lib.project import Project
from pipeline_lib.review.server import review_app

_CAPTION_BYTES = 500
_LINKS_EACH = 1000
_PARAMS = """
data: {source: data/raw/clips.csv}
curate: {find_duplicates: false}
train: {}
"""


def bench_review(folder: Path, repeats: int, clips: int = 100_000, few: int = 1000) -> Iterator[Comparison]:
    small = _seconds(folder / "few", few, repeats)
    for work, seconds in _seconds(folder / "many", clips, repeats).items():
        yield Comparison(f"review: {work}, {clips:,} clips", seconds, f"{few:,} clips", small[work])


def _seconds(root: Path, clips: int, repeats: int) -> dict[str, float]:
    (root / "data/raw").mkdir(parents=True)
    (root / "params.yaml").write_text(_PARAMS)
    _write_dataset(root / "data/raw", clips)
    project = Project.load(root / "params.yaml", root)
    with silenced():
        curate_footage(project)  # as `dvc repro caption` has
    started = time.perf_counter()
    with review_app(project, "token") as app:
        found = {"start": time.perf_counter() - started}
        client = app.test_client()
        client.environ_base["HTTP_X_TOKEN"] = "token"
        clip_id = client.get("/clips").get_json()["clips"][0]["id"]
        numbers = count()

        def timed(work: str, request: Callable[[], TestResponse], times: int = repeats) -> None:
            seconds = []
            for _ in range(times):
                started = time.perf_counter()
                response = request()
                seconds.append(time.perf_counter() - started)
                assert response.status_code == 200, work
            found[work] = statistics.median(seconds)

        def edit() -> TestResponse:
            return client.post("/change", json={"id": clip_id, "caption": f"caption {next(numbers)}"})

        timed("turn a page", lambda: client.get("/clips?page=3"))
        timed("search and sort", lambda: client.get("/clips?search=a+e&sort=caption length"))
        timed("save an edit", edit)
        timed("replace in all", lambda: client.post("/replace", json={"find": " ", "replacement": "  "}), 1)
        timed("edit after that", edit)
    return found


def _write_dataset(folder: Path, rows: int) -> None:
    """Each row has a path and a caption of its own. A thousand paths link to each file, so that it fits a disk."""
    content = write_footage(folder / "original.mp4", 2, 64, 64).read_bytes()
    with (folder / "clips.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "text"])
        for row in range(rows):
            subfolder = f"videos/{row // _LINKS_EACH:04}"
            name = f"{subfolder}/{row:08}.mp4"
            first = f"{subfolder}/{row - row % _LINKS_EACH:08}.mp4"
            if name != first:
                os.link(folder / first, folder / name)
            else:
                (folder / name).parent.mkdir(parents=True)
                (folder / name).write_bytes(distinct_copy(content, row))
            writer.writerow([name, (caption(row) * 3)[:_CAPTION_BYTES]])
