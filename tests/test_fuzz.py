"""Damaged manifests, packs and params give a result or a plain error. FUZZ_ROUNDS and FUZZ_SEED make a longer run."""

import io
import json
import os
import random
import struct
import zlib
from contextlib import suppress

import pandas as pd
import pytest

from pipeline_lib.config.schema import Columns
from pipeline_lib.dataset.captions import list_entries
from pipeline_lib.errors import ReelmillError
from pipeline_lib.project import Project
from pipeline_lib.store import Store
from pipeline_lib.store.pack_store import CacheMiss
from pipeline_lib.utils.archives import source_sha256
from pipeline_lib.utils.hashing import digest
from tests.support.projects import REPOSITORY
from tests.test_manifests import CAPTIONS, FORMS, records

ROUNDS, SEED = int(os.environ.get("FUZZ_ROUNDS", "150")), os.environ.get("FUZZ_SEED", "0")
TOKENS = [
    *(each.encode() for each in "\n\r\t ,;:\"'[]{}#&*!|>?-\\/\0\ufeff\u2028é"),
    *b"null true NaN .inf -1 1e999 0x1f 1_0 1:2:3 2026-13-45 99999999999999999999999 \\ud800 \\u0000 ../ ~ ~a".split(),
    *(b"&a ", b"*a", b"<<: ", b"? [1]\n", b"!!set ", b"!!binary ", b"!!int ", b"!!timestamp ", b"!!bool ", b"---\n"),
    *(b"[]", b"{}", b"[[1, 2]]", b'{"path": 1}', b"\xff", b"\xff\xfe", b"9" * 5000, b"%YAML 1.1\n", b"!!omap "),
]


def mutated(content, rng, in_place=False):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, kind = rng.randrange(len(content)), 0 if in_place else rng.randrange(5)
        if kind == 0:
            content[at] = rng.choice([content[at] ^ 1 << rng.randrange(8), 0, 255])
        elif kind == 1:
            content[at:at] = content[(other := rng.randrange(len(content))) : other + rng.randrange(30)]
        elif kind == 2:  # a value
            at = content.find(b": ", at) + 2
            end = min((found for each in b",}\n" if (found := content.find(each, at)) >= 0), default=at)
            content[at:end] = rng.choice(TOKENS) + rng.choice([b"", *TOKENS[::3]])
        else:
            content[at : at + rng.choice([0, 1, 8])] = rng.choice(TOKENS)
    return bytes(content)


def written(table, method):
    getattr(table, method)(file := io.BytesIO(), index=False)
    return file.getvalue()


def test_manifests(tmp_path):
    (tmp_path / "videos").mkdir()
    for name in CAPTIONS:
        (tmp_path / name).touch()
    timed = [{"start": "0:01.5", "duration": 2}, {"cut": [0, 9]}, {"timestamp": [["0:00:01", "0:00:02"]]}]
    timed = [times | row for times, row in zip(timed, records("path", "text"), strict=True)]
    embedded = pd.DataFrame({"video": [{"bytes": b"a", "path": "a"}, {"path": "videos/a.mp4"}], "text": "a"})
    forms = {name: text.encode() for name, text in FORMS.items()} | {
        "timed.json": json.dumps(timed).encode(),
        "timed.csv": written(pd.DataFrame(timed), "to_csv"),
        "timed.parquet": written(pd.DataFrame(timed), "to_parquet"),
        "embedded.parquet": written(embedded, "to_parquet"),
        "timed.xlsx": written(pd.DataFrame(timed), "to_excel"),
    }
    rng, read = random.Random(SEED), 0
    for name in rng.choices([*forms, *list(forms)[-5:] * 4], k=2 * ROUNDS):
        (path := tmp_path / name).write_bytes(mutated(forms[name], rng, in_place=name.endswith(".parquet")))
        with suppress(ReelmillError):
            table, _ = list_entries(rng.choice([path, tmp_path]), Columns(), [])
            table.validate(full=True)
            for member in (each for each in table["path"].to_pylist() if each.startswith("embedded.parquet/")):
                with suppress(OSError):  # which a scan lists
                    source_sha256(tmp_path / member)
            read += 1
        path.unlink()
    assert ROUNDS / 2 < read < 2 * ROUNDS


@pytest.mark.parametrize("has_its_checksum", [False, True])
def test_packs(has_its_checksum, tmp_path):
    """With its checksum, a pack's index may give an item another's key. It still gives no bytes of its own making."""
    Store(tmp_path).create()
    items = {digest(number): b"item %d" % number for number in range(3)}
    with Store(tmp_path).latents.writer({"made by": "a test"}) as writer:
        for key, payload in items.items():
            writer.add(key, payload)
    [pack] = tmp_path.rglob("*.pack")
    sound, rng, found = pack.read_bytes(), random.Random(SEED), 0
    for _ in range(ROUNDS):
        content = bytearray(mutated(sound, rng, in_place=rng.random() < 0.7))
        if has_its_checksum:
            struct.pack_into("<I", content, len(content) - 16, zlib.crc32(content[sum(map(len, items.values())) : -32]))
        pack.write_bytes(content)
        shelf = Store(tmp_path).latents
        for key, payload in items.items():
            with suppress(CacheMiss, ReelmillError):
                if shelf.lookup([key])[0][0]:
                    assert shelf.read(key) in (items.values() if has_its_checksum else [payload])
                    found += 1
        for each in pack.parent.iterdir():
            each.unlink()
    assert 0 < found < ROUNDS * len(items)


def test_params(tmp_path):
    lines = (line.partition(b" #")[0] for line in (REPOSITORY / "params.yaml").read_bytes().splitlines())
    sound = b"\n".join(line for line in lines if line.strip() and not line.startswith(b"#")) + b"\n"
    rng, read = random.Random(SEED), 0
    for _ in range(ROUNDS):
        (tmp_path / "params.yaml").write_bytes(mutated(sound, rng))
        with suppress(ReelmillError, OSError):  # such as for a path that is too long
            Project.load(tmp_path / "params.yaml", tmp_path).warnings()
            read += 1
    assert 0 < read < ROUNDS


@pytest.mark.parametrize("text", ["train: {null: 1}", "train: {steps: !!bool maybe}", r'data: {source: "D:\0ld"}'])
def test_params_that_longer_runs_found(text, tmp_path):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(ReelmillError, match=r"params\.yaml"):
        Project.load(tmp_path / "params.yaml", tmp_path)
