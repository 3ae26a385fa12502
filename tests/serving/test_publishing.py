import json
import re
import sys

import numpy as np
import pytest

import sparsetable as st
from sparsetable import cli
from tests.gpu.devices import GPUS, open_gpu
from tests.helpers import ROOT, contents, run_python, train
from tests.serving.common import each_quantization, random_table, rows_of

each_dtype = pytest.mark.parametrize("dtype", ["qint8", "qint4", "bfloat16", "float64"])


def trainer(**settings):
    table = st.EmbeddingTable(9, optimizer=st.optim.Adagrad(0.1), seed=0, **settings)
    table.insert(np.arange(3000))
    return train(table, 2)


@each_dtype
@pytest.mark.parametrize("state", [False, True])
def test_a_replica_follows_converted_deltas(tmp_path, dtype, state):
    table = trainer(admit_after=2, max_rows=3010)
    table.save(tmp_path, dtype=dtype, state=state, incremental=True)
    replica = st.load(tmp_path)
    for step in range(2, 5):
        train(table, range(step, step + 1)).erase([step, 1000 + step])
        table.set([9000 + step], 0.5)
        table.save(tmp_path, dtype=dtype, state=state, incremental=True)
        assert replica.refresh()
        assert rows_of(replica) == rows_of(st.load(tmp_path)) == rows_of(table.astype(dtype))
    assert (st.io.verify(tmp_path)["deltas"], replica.step) == (3, 5)
    assert table.stats()["evicted"]
    if state and dtype[0] != "q":
        assert contents(replica) == contents(table.astype(dtype))


def test_another_dtype_starts_a_full_save_which_a_replica_refuses(tmp_path):
    table = trainer()
    table.save(tmp_path, dtype="qint8")
    replica = st.load(tmp_path)
    for dtype in "qint4", None:
        train(table, 1).save(tmp_path, dtype=dtype, incremental=True)
        assert st.io.info(tmp_path)["deltas"] == 0
        assert rows_of(st.load(tmp_path)) == rows_of(table.astype(dtype))
        with pytest.raises(st.CheckpointError, match=f"is {dtype or 'float32'}, not qint8"):
            replica.refresh()


def test_a_row_that_is_not_finite_leaves_the_folder_and_the_next_delta_whole(tmp_path):
    table = trainer()
    table.save(tmp_path, dtype="qint8")
    before, names = rows_of(st.load(tmp_path)), set(tmp_path.iterdir())
    train(table, 1).set([7], np.nan)
    with pytest.raises(ValueError, match="key 7 is not finite"):
        table.save(tmp_path, dtype="qint8", incremental=True)
    assert (rows_of(st.load(tmp_path)), set(tmp_path.iterdir())) == (before, names)
    del table[7]
    table.save(tmp_path, dtype="qint8", incremental=True)
    assert rows_of(st.load(tmp_path)) == rows_of(table.astype("qint8"))


@each_quantization
@pytest.mark.parametrize("kind", [st.SparseTable, st.EmbeddingTable])
def test_a_quantized_table_is_saved_mapped_and_refreshed(tmp_path, dtype, kind):
    table = kind((2, 3))
    table.save(tmp_path / "a", dtype=dtype)
    mapped = st.load(tmp_path / "a", mmap=True)
    table.set(np.arange(50), np.random.default_rng(0).random((50, 2, 3)))
    (small := table.astype(dtype)).save(tmp_path / "a")
    assert mapped.refresh()
    assert (type(mapped), rows_of(mapped)) == (kind, rows_of(small))
    for state in False, True:
        mapped.save(tmp_path / "b", dtype="float32", state=state)
        assert rows_of(st.load(tmp_path / "b")) == rows_of(small.astype("float32"))


@each_quantization
def test_a_collection_publishes_deltas(tmp_path, dtype):
    tables = st.TableCollection({"a": trainer(), "b": trainer(dtype="float16")})
    tables.save(tmp_path)
    tables.save(tmp_path, dtype=dtype, incremental=True)
    replica, batch = st.load(tmp_path), {"a": [1, -5], "b": [[2, 3], [4, -6]]}
    tables.update_pooled(batch, np.ones((2, 18)))
    tables.save(tmp_path, dtype=dtype, incremental=True)
    assert (replica.refresh(), st.io.info(tmp_path)["deltas"]) == (True, 1)
    st.io.compact(tmp_path)
    for served in replica, st.load(tmp_path, mmap=True):
        np.testing.assert_array_equal(served.pool(batch), tables.astype(dtype).pool(batch))


def test_shards_publish_deltas_and_refuse_to_serve_them(tmp_path, new_sharded):
    with new_sharded(9, optimizer=st.optim.SGD(0.1), seed=0) as table:
        table.insert(np.arange(3000))
        table.save(tmp_path, dtype="qint8", state=False, incremental=True)
        replica = st.load(tmp_path)
        train(table, 2).save(tmp_path, dtype="qint8", state=False, incremental=True)
        assert (replica.refresh(), st.io.info(tmp_path)["deltas"]) == (True, 1)
        assert rows_of(replica) == rows_of(table.astype("qint8"))
        assert contents(table.astype("float32")) == contents(table)
        with pytest.raises(st.CheckpointError, match="shards do not serve"):
            table.restore(tmp_path)
    with pytest.raises(ValueError, match="qint8 table is read-only"):
        new_sharded(9, dtype="qint8")


@each_dtype
def test_spilled_tables_convert_publish_and_serve_the_same_rows(tmp_path, dtype):
    tiers, keys = {"cache_rows": 100, "spill": tmp_path / "spill"}, np.arange(-20, 3020)
    table, spilled = trainer(), trainer(**tiers)
    spilled.save(tmp_path / "a", dtype=dtype)
    replica = st.load(tmp_path / "a", **tiers)
    (
        train(table, 2, seed=1),
        train(spilled, 2, seed=1).save(tmp_path / "a", dtype=dtype, incremental=True),
    )
    assert replica.refresh()
    expected = table.astype(dtype)
    for served in replica, spilled.astype(dtype):
        assert served.stats()["spill_bytes"]
        assert rows_of(served) == rows_of(expected)
        np.testing.assert_array_equal(
            served.values(), expected[served.keys()].astype(served.values().dtype)
        )
        np.testing.assert_array_equal(served.prefetch(keys).result(), expected[keys])
        np.testing.assert_array_equal(*(t.pool(keys.reshape(-1, 4)) for t in (served, expected)))


@pytest.mark.parametrize("name", GPUS)
def test_a_gpu_table_converts_and_publishes_but_does_not_serve(tmp_path, name):
    here = trainer()
    there = here.to(open_gpu(name)[0])
    half = there.astype("float16")
    assert (half.device, contents(half.to("cpu"))) == (there.device, contents(here.astype("f2")))
    there.save(tmp_path, dtype="qint8")
    assert rows_of(st.load(tmp_path)) == rows_of(here.astype("qint8"))
    for call in lambda: there.astype("qint8"), lambda: st.load(tmp_path, device=there.device):
        with pytest.raises(ValueError, match="only be on the CPU"):
            call()


def test_the_command_works_on_a_quantized_checkpoint(tmp_path, capsys):
    table, folder = random_table(6), str(tmp_path / "a")
    table.erase(table.keys()[table.keys() < 0])
    table.save(folder, dtype="qint4")
    assert cli.main(["info", folder, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dtype"] == "qint4"
    for arguments in ["verify", folder], ["compact", folder], ["convert", folder, f"{folder}.rows"]:
        assert cli.main(arguments) == 0
    rows = st.io.read_paddle(f"{folder}.rows")
    np.testing.assert_array_equal(rows.value, table.astype("qint4")[rows.rows])


@each_quantization
def test_the_format_page_decodes_the_rows(tmp_path, dtype, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "checkpoint-format.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    (table := random_table(7)).save("small", dtype=dtype)
    small = table.astype(dtype)
    for key, row in names["read_checkpoint"]("small").items():
        np.testing.assert_array_equal(names["decode"](row["values"], int(dtype[-1]), 7), small[key])


@pytest.mark.parametrize("rows", [1, 4, 1000, 122_881, 400_000])
def test_a_saved_index_is_packed_and_finds_every_key_and_no_other(tmp_path, rows):
    table, keys = st.SparseTable(1, capacity=3 * rows), np.arange(2 * rows) << 8
    table.set(keys[:rows], 1)
    table.save(tmp_path / "a")
    st.load(tmp_path / "a", mmap=True).save(tmp_path / "b")
    for name in "ab":
        assert next((tmp_path / name).glob("*index.npy")).stat().st_size < 17.1 * rows + 4400
        mapped = st.load(tmp_path / name, mmap=True)
        np.testing.assert_array_equal(mapped.index(keys), table.index(keys))


@pytest.mark.measures_memory
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_publishing_holds_no_column_and_a_mapped_row_costs_18_bytes_more(tmp_path):
    printed = run_python(f"""
        import numpy as np, sparsetable as st
        from scoreboard.memory import resident
        table, keys = st.EmbeddingTable(128), np.arange(1_000_000)
        for batch in np.split(keys, 100):
            table.insert(batch)
        before = resident()
        table.save({str(tmp_path)!r}, dtype="qint8")
        print(resident("VmHWM") - before)
        before, mapped = resident("RssFile"), st.load({str(tmp_path)!r}, mmap=True)
        for batch in np.split(keys, 100):
            mapped.lookup(batch)
        print((resident("RssFile") - before) / len(keys) - (128 + 8))
    """)
    extra, overhead = map(float, printed.split())
    assert extra < 48 << 20
    assert overhead < 18
