"""A checkpoint that is not as it was written raises, naming the file."""

import copy
import os
import re
import shutil

import numpy as np
import pytest
import xxhash

import sparsetable as st
from tests.checkpoints.common import chain, everything, listed, manifest_of, rewrite, trained
from tests.helpers import run_python


def flipped(data, at, mask=1):
    return data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]


HARMS = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "cut by a byte": lambda data: data[:-1],
    "lengthened": lambda data: data + b"\0",
    "flipped in the header": lambda data: flipped(data, 22),
    "flipped at the end": lambda data: flipped(data, len(data) - 3),
    "missing": None,
}


def raises_naming(name):
    return pytest.raises(st.CheckpointError, match=re.escape(name))


def each_harmed(folder, harm):
    """Each file's name, while it alone is damaged."""
    for name in listed(folder):
        data = (folder / name).read_bytes()
        (folder / name).unlink()
        if HARMS[harm]:
            (folder / name).write_bytes(HARMS[harm](data))
        yield name
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("harm", HARMS)
def test_damage_to_any_file_is_found(tmp_path, harm):
    table = chain(tmp_path)
    for name in each_harmed(tmp_path, harm):
        for read in st.load, st.io.verify:
            with raises_naming(name):
                read(tmp_path)
    assert everything(st.load(tmp_path)) == everything(table)


@pytest.mark.parametrize("harm", [harm for harm in HARMS if harm != "flipped at the end"])
def test_a_mapped_open_checks_sizes_and_headers(tmp_path, harm):
    trained(admit_after=2).save(tmp_path)
    for name in each_harmed(tmp_path, harm):
        with raises_naming(name):
            st.load(tmp_path, mmap=True)


def test_a_lost_index_is_rebuilt_as_its_error_says(tmp_path):
    table = chain(tmp_path)
    next(tmp_path.glob("*index.npy")).unlink()
    with raises_naming(f"sparsetable compact {tmp_path}"):
        st.load(tmp_path)
    st.io.compact(tmp_path)
    assert everything(st.load(tmp_path)) == everything(table)


def test_a_flip_in_a_large_file_is_found(tmp_path):
    table = st.SparseTable(64)
    table.set(np.arange(40_000), 1)
    table.save(tmp_path)
    path = next(tmp_path.glob("*values.npy"))
    path.write_bytes(flipped(path.read_bytes(), 5_000_000))
    for read in st.load, st.io.verify:
        with raises_naming(path.name):
            read(tmp_path)


def test_a_flip_of_any_byte_of_the_manifest_is_found(tmp_path):
    trained().save(tmp_path, metadata={"offset": 7})
    data = (tmp_path / "manifest.json").read_bytes()
    for at in range(len(data)):
        (tmp_path / "manifest.json").write_bytes(flipped(data, at))
        with raises_naming("manifest.json"):
            st.load(tmp_path)


def test_swapped_files_are_found(tmp_path):
    trained().save(tmp_path)
    source, target = tmp_path.glob("*exp_avg*")
    shutil.copy(source, target)
    with raises_naming(target.name):
        st.load(tmp_path)


@pytest.mark.parametrize("read", [st.load, st.io.verify, st.io.info, st.io.compact])
def test_what_is_no_checkpoint_is_refused(tmp_path, read):
    (tmp_path / "file").write_text("text")
    for path in tmp_path, tmp_path / "file", tmp_path / "absent":
        with raises_naming(str(path)):
            read(path)
    assert os.listdir(tmp_path) == ["file"]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "sparsetable", "version": 2}')
    with pytest.raises(st.CheckpointError, match=r"manifest\.json.*newer.*Upgrade"):
        st.load(tmp_path)


def rows_piece(document):
    return document["saves"][0]["parts"][0]["stores"]["rows"]


@pytest.mark.parametrize("lead", ["../", "{outside}/", "st-0000000000000000-0-a-b.npy/../../"])
def test_a_manifest_cannot_reach_outside_its_folder(tmp_path, lead):
    table, folder = trained(), tmp_path / "checkpoint"
    table.save(folder)
    document = manifest_of(folder)
    entry = rows_piece(document)["columns"]["values"]
    outside = (folder / entry["name"]).rename(tmp_path / entry["name"])
    entry["name"] = lead.format(outside=tmp_path) + entry["name"]
    rewrite(folder, document)
    for read in st.load, st.io.verify, st.io.compact:
        with raises_naming("manifest.json"):
            read(folder)
    table.save(folder, overwrite=True)
    assert outside.exists()


def test_a_manifest_cannot_claim_more_rows_than_its_files_hold(tmp_path):
    trained().save(tmp_path)
    document = manifest_of(tmp_path)
    longer, repeated = copy.deepcopy(document), copy.deepcopy(document)
    for entry in rows_piece(longer)["columns"].values():
        entry["rows"] = rows_piece(longer)["total"] = 2**40
    repeated["saves"][0]["parts"] *= 1000
    for forged, fault in (longer, "bytes, not"), (repeated, "a file twice"):
        rewrite(tmp_path, forged)
        with raises_naming(fault):
            st.load(tmp_path)


def paths_in(value, path=()):
    items = value.items() if isinstance(value, dict) else ()
    for name, item in enumerate(value) if isinstance(value, list) else items:
        yield (*path, name)
        yield from paths_in(item, (*path, name))


@pytest.mark.parametrize("mmap", [False, True])
def test_any_wrong_value_in_a_manifest_raises_checkpoint_error_or_still_works(tmp_path, mmap):
    table = trained(admit_after=2, optimizer=st.optim.Adagrad())
    table.save(tmp_path)
    document, refused = manifest_of(tmp_path), 0
    for *path, last in paths_in(document):
        for value in None, -1, 2**70, "x", [], {}, ...:
            parent = forged = copy.deepcopy(document)
            for name in path:
                parent = parent[name]
            parent[last] = value
            if value is ...:
                del parent[last]
            rewrite(tmp_path, forged)
            try:
                loaded = st.load(tmp_path, mmap=mmap)
            except st.CheckpointError:
                refused += 1
            else:
                np.testing.assert_array_equal(loaded[table.keys()], table.values(), str(path))
    assert refused > 400


@pytest.mark.parametrize("count", [2, 100_000])
def test_a_full_save_that_repeats_a_key_is_refused(tmp_path, count):
    table = st.SparseTable(1)
    table.set(np.arange(100_000), 1)
    table.save(tmp_path)
    document = manifest_of(tmp_path)
    entry = rows_piece(document)["columns"]["keys"]
    path = tmp_path / entry["name"]
    data = path.read_bytes()[: -8 * count] + np.full(count, 5).tobytes()
    path.write_bytes(data)
    entry["xxh3"] = xxhash.xxh3_64_hexdigest(data)
    rewrite(tmp_path, document)
    with raises_naming(path.name):
        st.load(tmp_path)


def test_a_mapped_damaged_index_neither_crashes_nor_hangs(tmp_path):
    printed = run_python(f"""
        import pathlib, numpy as np, sparsetable as st
        folder, rng = pathlib.Path({str(tmp_path)!r}), np.random.default_rng(0)
        table = st.EmbeddingTable(4)
        table.insert(np.arange(5000))
        table.save(folder)
        words = np.load(next(folder.glob("*index.npy")), "r+").view(np.uint32)
        whole = words.copy()
        for columns, value in [
            (slice(10, 15), 2**32 - 1),  # slots
            (15, 5),  # every bucket is full
            (15, 2**32 - 1),
            (slice(None), rng.integers(0, 2**32, words.shape)),
            (slice(None), 0),
        ]:
            words[:] = whole
            words[:, columns] = value
            mapped, asked = st.load(folder, mmap=True), np.arange(-1000, 5000)
            mapped.lookup(asked), mapped.pool(asked[None]), mapped.usage(asked), -1 in mapped
            print(mapped.index(asked).max() < 5000 and len(mapped.copy()) == 5000)
    """)
    assert printed.split() == ["True"] * 5
