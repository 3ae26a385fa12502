"""The format is a promise. The folders in version_1/ must open for ever: never write them anew."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

import sparsetable as st
from tests.checkpoints.common import chain, manifest_of
from tests.helpers import EDGE_KEYS, ROOT, train

PINNED = Path(__file__).parent / "version_1"


@pytest.fixture(scope="module")
def read_checkpoint():
    """The reader in the manual, which uses NumPy alone."""
    page, names = (ROOT / "docs" / "checkpoint-format.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    return names["read_checkpoint"]


def as_bytes(rows):
    return {key: {name: a.tobytes() for name, a in row.items()} for key, row in rows.items()}


def assert_holds(table, folder, read_checkpoint):
    for store, columns in table.__getstate__()["stores"].items():
        keys = columns.pop("keys").tolist()
        rows = {k: {n: c[i] for n, c in columns.items() if c.size} for i, k in enumerate(keys)}
        assert rows
        assert as_bytes(read_checkpoint(folder, store)) == as_bytes(rows)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_numpy_alone_reads_a_checkpoint(tmp_path, read_checkpoint, dtype):
    assert_holds(chain(tmp_path, dtype=dtype), tmp_path, read_checkpoint)


def test_a_checksum_is_of_the_whole_file(tmp_path):
    chain(tmp_path)
    file = manifest_of(tmp_path)["saves"][1]["parts"][0]["stores"]["rows"]["erased"]
    assert file["xxh3"] == xxhash.xxh3_64_hexdigest((tmp_path / file["name"]).read_bytes())


@pytest.mark.parametrize("mmap", [False, True])
def test_the_pinned_plain_table_opens(mmap):
    table = st.load(PINNED / "plain", mmap=mmap)
    assert (type(table), table.dtype, table.metadata) == (st.SparseTable, np.int16, None)
    assert table[EDGE_KEYS].tolist() == np.arange(16).reshape(8, 2).tolist()
    assert table.index(np.arange(100, 300)).tolist() == list(range(8, 208))


def test_the_pinned_shards_and_delta_open_and_train_on(tmp_path, read_checkpoint):
    folder = shutil.copytree(PINNED / "trained", tmp_path / "trained")
    table = st.load(folder)
    assert_holds(table, folder, read_checkpoint)
    assert (table.optimizer, table.init) == (st.optim.Adam(0.01), st.init.Uniform(-1, 1))
    assert (table.seed, table.step, table.dtype.name, table.padding_key) == (7, 6, "bfloat16", 0)
    assert (table.admit_after, table.max_rows, table.evict) == (2, 100, "lfu")
    assert table.metadata == {"offset": 6}
    train(table, [6]).save(folder, incremental=True)
    assert st.io.verify(folder)["deltas"] == 2
    assert_holds(table, folder, read_checkpoint)
