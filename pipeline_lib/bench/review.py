"""How quickly the review page's server answers for a large dataset, beside the same for a small one."""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from werkzeug.test import TestResponse

from pipeline_lib.bench.scale import write_dataset
from pipeline_lib.bench.timing import Comparison
from pipeline_lib.console import silenced
from pipeline_lib.footage import curate_footage
from pipeline_lib.project import Project
from pipeline_lib.review.server import review_app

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
    write_dataset(root / "data/raw", clips)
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
