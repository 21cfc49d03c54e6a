import errno
import struct
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import latent_key, text_key
from pipeline_lib.fileio import atomic
from pipeline_lib.store import Store
from pipeline_lib.store import pack_store as pack_store_module
from pipeline_lib.store.merging import merge_small_packs
from pipeline_lib.store.pack import ENTRY, DamagedPack, PackWriter, read_index, read_item
from pipeline_lib.store.pack_store import MANY_PACKS, CacheMiss, PackStore
from pipeline_lib.tables import CLIPS, FILES, has_captions, read_table, write_table
from pipeline_lib.utils.hashing import digest
from pipeline_lib.window import Window
from tests.support.damage import flipped

A, B = digest("a"), digest("b")


def fill(folder, items, **limits):
    with PackWriter(folder, {}, **limits) as writer:
        for key, payload in items.items():
            writer.add(key, payload)


@given(st.dictionaries(st.integers().map(digest), st.binary(max_size=50), max_size=12), st.integers(1, 200))
def test_items_come_back_whatever_packs_they_fall_into(tmp_path_factory, items, max_bytes):
    folder = tmp_path_factory.mktemp("pack_store")
    fill(folder, items, max_bytes=max_bytes)
    pack_store = PackStore(folder)
    assert {key: pack_store.read(key) for key in pack_store.keys()} == items  # noqa: SIM118
    assert pack_store.lookup([*items, A])[0].tolist() == [True] * len(items) + [False]


def test_an_item_is_visible_only_once_its_pack_is_closed_by_size_or_age(tmp_path):
    for name, limits, visible in [("open", {}, []), ("large", {"max_bytes": 3}, [A]), ("old", {"max_seconds": 0}, [A])]:
        with PackWriter(tmp_path / name, {}, **limits) as writer:
            writer.add(A, b"abc")
            assert PackStore(tmp_path / name).keys() == visible


def test_a_later_success_overrides_a_stored_failure(tmp_path):
    with PackWriter(tmp_path, {}) as writer:
        writer.add(A, b"why", failed=True)
    assert [flags.tolist() for flags in PackStore(tmp_path).lookup([A, B])] == [[False, False], [True, False]]
    fill(tmp_path, {A: b"item"})
    assert [flags.tolist() for flags in PackStore(tmp_path).lookup([A])] == [[True], [False]]
    assert PackStore(tmp_path).read(A) == b"item"


def test_a_damaged_item_is_never_returned_and_then_counts_as_missing(tmp_path):
    fill(tmp_path, {A: b"first", B: b"second"})
    [pack] = tmp_path.glob("*.pack")
    pack.write_bytes(pack.read_bytes().replace(b"first", b"firsT"))
    for _reader in range(2):
        with pytest.raises(ReelmillError, match=f"Item {A} in .* is damaged"):
            PackStore(tmp_path).read(A)
    assert PackStore(tmp_path).keys() == [B]
    fill(tmp_path, {A: b"first"})
    assert PackStore(tmp_path).read(A) == b"first"


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-5], lambda raw: b"", lambda raw: raw.replace(A.encode(), B.encode())]
)
def test_a_damaged_pack_is_skipped_aloud(tmp_path, capsys, damage):
    fill(tmp_path, {A: b"first"})
    [pack] = tmp_path.glob("*.pack")
    pack.write_bytes(damage(pack.read_bytes()))
    assert PackStore(tmp_path).keys() == []
    assert pack.name in capsys.readouterr().out


def test_stored_data_of_a_later_format_is_refused(tmp_path):
    fill(tmp_path, {A: b"first"})
    [pack] = tmp_path.glob("*.pack")
    pack.write_bytes(pack.read_bytes()[:-16] + struct.pack("<II", 12345, 2) + b"REELPACK")  # with its own checksum
    with pytest.raises(ReelmillError, match="format version 2"):
        PackStore(tmp_path).keys()
    table = tmp_path / "files.parquet"
    write_table(table, pd.DataFrame(columns=FILES.names), FILES)
    pq.write_table(pq.read_table(table).replace_schema_metadata({"reelmill.format_version": "3"}), table)
    with pytest.raises(ReelmillError, match="format version 3"):
        read_table(table, FILES)


def test_no_flipped_bit_of_a_pack_gives_a_wrong_item_or_is_taken_for_a_later_format(tmp_path):
    fill(tmp_path, {A: b"first"})
    [pack] = tmp_path.glob("*.pack")
    sound = pack.read_bytes()
    for bit in range(8 * len(sound)):
        pack.write_bytes(flipped(sound, bit))
        with pytest.raises(DamagedPack):
            read_item(pack, read_index(pack)[0][0])


@pytest.mark.parametrize(("key", "offset", "size"), [("../" * 9 + "owned", 0, 1), (A, 0, 2**60), (A, 2**63, 2**63)])
def test_a_pack_whose_index_lies_under_a_right_checksum_is_damaged(tmp_path, key, offset, size):
    with PackWriter(tmp_path, {}) as writer:
        writer.add(A, b"first")
        writer._entries[:] = np.array([(key, offset, size, 0, False)], ENTRY).tobytes()
    assert [entries for _, entries in PackStore(tmp_path).packs()] == [None]


def test_a_store_opens_from_a_string(tmp_path):
    fill(tmp_path / "latents", {A: b"first"})
    assert Store(str(tmp_path)).latents.keys() == [A]


def test_a_table_of_format_1_reads_as_whole_uncropped_files(tmp_path):
    row = {"source": "raw", "path": "a.mp4", "sha256": "ab" * 32, "start": 0.0, "end": 2.0, "kept": True, "reason": ""}
    row |= {"split": "train", "is_image": False, "width": 64, "height": 64, "frames": 16, "captions": ["a", "b"]}
    old = pa.Table.from_pylist([row], metadata={"reelmill.format_version": "1"})
    pq.write_table(old, tmp_path / "clips.parquet")
    [read] = read_table(tmp_path / "clips.parquet", CLIPS).to_dict("records")
    assert row.items() <= read.items()
    assert (read["repeats"], read["first_frame"], read["crop_top"], read["duplicate_of"]) == (1, 0, 0, "")


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (target := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic(target) as partial:
        partial.write_text("half")
        raise ZeroDivisionError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


few = st.integers(1, 3)
windows = st.builds(Window, st.sampled_from(["seconds", "frames"]), few.map(float), few.map(float), few, few, few)
short = st.text('ab,"', max_size=2)


@given(st.lists(st.tuples(short, windows, short), max_size=30), st.lists(st.tuples(short, short), max_size=30))
def test_different_inputs_never_share_a_key(latents, texts):
    keys = {latent_key(*each) for each in latents} | {text_key(*each) for each in texts}
    assert len(keys) == len(set(latents)) + len(set(texts))


def test_keys_stay_as_they_are_or_every_users_store_is_encoded_again():
    window = Window("seconds", 0.0, 0.125, 9, 64, 64)
    assert (
        latent_key("file", window, "vae")
        == latent_key("file", replace(window, start=0), "vae")
        == "63d082ab9447fb938d26f823e07a0f84"
    )
    assert text_key("a café", "t5") == "cf61806900c4922977626c69bb3a0a33"


def many_packs(folder):
    items = {digest(number): b"item %d" % number for number in range(MANY_PACKS + 10)}
    fill(folder, items, max_bytes=1)
    return items


def test_with_many_packs_a_second_process_maps_the_index_and_opens_only_what_it_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    items = many_packs(tmp_path)
    assert PackStore(tmp_path).keys() == sorted(items)
    with monkeypatch.context() as patch:
        patch.delattr(pack_store_module, "read_index")
        assert {key: PackStore(tmp_path).read(key) for key in list(items)[:5]}.items() <= items.items()

    fill(tmp_path, {A: b"new"})
    assert PackStore(tmp_path).read(A) == b"new"
    shared, local = tmp_path.rglob("keys.npy")
    for each in (shared, local):
        each.write_bytes(b"cut")
    assert PackStore(tmp_path).read(A) == b"new"

    [pack] = (each for each in tmp_path.glob("*.pack") if each.read_bytes().startswith(b"new"))
    pack.write_bytes(b"")
    with pytest.raises(CacheMiss):
        PackStore(tmp_path).read(A)
    assert PackStore(tmp_path).keys() == sorted(items)


def test_few_packs_of_many_items_are_mapped_too_and_a_killed_copy_is_cleared_away(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(pack_store_module, "_MANY_ITEMS", 2)
    fill(tmp_path, {A: b"a", B: b"b"})
    assert PackStore(tmp_path).read(A) == b"a"
    [local] = tmp_path.glob("reelmill-indexes-*/*/.index-*")
    local.rename(leftover := local.with_name(f".{local.name}.killed.partial"))
    monkeypatch.delattr(pack_store_module, "read_index")
    assert PackStore(tmp_path).read(B) == b"b"
    assert local.is_dir() and not leftover.exists()


def test_without_room_for_its_own_copy_a_process_warns_and_leaves_the_stores_index(tmp_path, monkeypatch, capsys):
    items = many_packs(tmp_path)
    PackStore(tmp_path).keys()
    [shared] = tmp_path.glob(".index-*/keys.npy")
    written = shared.stat().st_mtime_ns

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("shutil.copyfile", no_room)
    monkeypatch.delattr(pack_store_module, "read_index")
    assert PackStore(tmp_path).keys() == sorted(items)
    assert "(TMPDIR) cannot take the index" in capsys.readouterr().out and shared.stat().st_mtime_ns == written


def test_small_packs_are_merged_under_a_reader_and_keep_their_metadata_and_failures(tmp_path):
    store = Store(tmp_path)
    items = many_packs(store.latents.folder)
    for key, failed in ((A, True), (B, False)):
        with store.latents.writer({"dtype": "bf16"}) as writer:
            writer.add(key, b"other", failed=failed)
    [damaged] = (each for each in store.latents.folder.glob("*.pack") if each.read_bytes().startswith(b"item 265"))
    damaged.write_bytes(b"X" + damaged.read_bytes()[1:])
    del items[digest(265)]
    reader = Store(tmp_path).latents
    assert reader.read(B) == b"other"

    merge_small_packs(store)
    packs = [read_index(each) for each in store.latents.folder.glob("*.pack") if each != damaged]
    assert {len(entries): metadata for entries, metadata in packs} == {len(items): {}, 2: {"dtype": "bf16"}}
    assert {key: reader.read(key) for key in items} == items
    assert [each.tolist() for each in reader.lookup([A, B, digest(265)])] == [
        [False, True, False],
        [True, False, False],
    ]


def test_rows_that_were_read_from_a_table_can_hold_over_2_gib_of_captions(tmp_path):
    rows = pd.DataFrame({"captions": [["x" * 2**20]], "path": ["a"]})
    schema = pa.schema([FILES.field("path"), FILES.field("captions")])
    write_table(tmp_path / "table.parquet", rows, schema)
    repeated = read_table(tmp_path / "table.parquet", schema).take([0] * 2100)
    assert has_captions(repeated).sum() == 2100
