"""`sparsetable convert` and `info --plot`, which stream."""

import io
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from pyarrow import parquet

import sparsetable as st
from sparsetable._backend import snapshot
from sparsetable._checkpoint import progress
from sparsetable.cli import main
from sparsetable.io import _convert
from tests.checkpoints.common import chain, names, trained
from tests.checkpoints.stores import files_at, new_url
from tests.helpers import DTYPES, run_python, train

KEYS = [7, -1, 2**62 + 1, *range(100, 130)]
ROWS = np.random.default_rng(0).random((len(KEYS), 3), np.float32)
EXPECTED = dict(zip(KEYS, ROWS.tolist(), strict=True))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(snapshot, "CHUNK_BYTES", 2000)
    monkeypatch.chdir(tmp_path)


def as_dict(table):
    return dict(zip(table.keys().tolist(), table.values().tolist(), strict=True))


def read(path):
    return dict(zip(*parquet.read_table(path).to_pydict().values(), strict=True))


def test_deltas_are_resolved_with_no_table_of_rows(run, monkeypatch):
    monkeypatch.setattr(_convert, "scratch_table", None)
    table = train(trained(max_rows=150), 30, keys=1000)
    table.save("a")
    for step in range(4):
        table.erase(table.sample(5, step))
        train(table, [step], batch=16).save("a", incremental=True)
    assert st.io.info("a")["deltas"] == 4
    for line in "a a.parquet", "a.parquet b", "a paddle", "paddle c", "paddle b.parquet":
        assert f"wrote {len(table)} rows" in run("convert", *line.split())
    assert read("a.parquet") == read("b.parquet") == as_dict(table)
    for mapped in st.load("b", mmap=True), st.load("c", mmap=True):
        assert len(mapped) == len(table) and np.array_equal(mapped[table.keys()], table.values())


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if "complex" not in dtype])
def test_every_dtype_and_shape_comes_back_from_parquet(run, dtype):
    for shape, count in ((), 5), ((1,), 0), ((2, 3), 50):
        table = st.SparseTable(shape, dtype=dtype)
        table.set(
            range(count), 99 * np.random.default_rng(0).random((count, *shape)).astype(dtype) > 9
        )
        table.save("a", overwrite=True)
        run("convert", "a", "a.parquet", "--overwrite")
        run("convert", "a.parquet", "b", "--overwrite")
        np.testing.assert_array_equal(st.load("b").values(), table.values(), strict=True)


@pytest.mark.parametrize("dtype", ["qint8", "qint4"])
def test_quantized_rows_come_out_as_they_are_read(run, dtype):
    table, url = trained(), new_url("memory")
    for step in 4, 5:
        train(table, [step], batch=4).save(url, dtype=dtype, incremental=True)
    small = table.astype(dtype)
    rows = small.lookup(small.keys())
    expected = dict(zip(small.keys().tolist(), rows.tolist(), strict=True))
    run("convert", url, "a.parquet")
    run("info", url, "--plot", "a.png")
    assert st.io.info(url)["deltas"] == 1 and read("a.parquet") == expected
    st.io.compact(url)
    for served in small, st.load(url, mmap=True):
        assert dict(pl.DataFrame(served).rows()) == expected
        assert set(served.sample(5000, 0).tolist()) == expected.keys()
        largest = pytest.approx(np.linalg.norm(rows, axis=1).max())
        assert served.describe(quantiles=[1]) == {"norm": {1: largest}}


def frame(**columns):
    return pd.DataFrame({"id": KEYS, "embedding": list(ROWS), **columns})


def in_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number, part in enumerate([frame()[:0], frame()[:5], frame()[5:]]):
        part.to_parquet(path / f"part-{number}.snappy.parquet")


def in_partitions(path):
    """And then appended to, without any."""
    rows = frame(year=[2, 10, 10] * 11, day=[1, 1, 2] * 11)
    rows[:-3].to_parquet(path, partition_cols=["year", "day"])
    frame()[-3:].to_parquet(path / "more.parquet")


def with_newer_parts(path):
    path.mkdir()
    frame(embedding=list(ROWS + 1)).to_parquet(path / "part.9.parquet")
    frame().to_parquet(path / "part.10.parquet")


def by_duckdb(path):
    with duckdb.connect() as database:
        database.from_df(frame()).write_parquet(str(path))


def as_tensors(path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)
    parquet.write_table(pa.table({"key": KEYS, "value": tensors}), path)


SAVED = {
    "pandas": (frame().to_parquet, []),
    "its row numbers": (frame().sample(frac=1, random_state=0).to_parquet, []),
    "ids as the index": (frame().set_index("id").to_parquet, []),
    "categorical ids": (frame(id=pd.Categorical(KEYS)).to_parquet, []),
    "unsigned ids": (frame(id=np.array(KEYS).view(np.uint64)).to_parquet, []),
    "lists of doubles": (frame(embedding=ROWS.tolist()).to_parquet, []),
    "more columns": (frame(title="x", n=1).to_parquet, ["--key", "id"]),
    "a column an element": (
        pd.DataFrame(ROWS, pd.Index(KEYS, name="id")).add_prefix("dim_").to_parquet,
        ["--value", "dim_*"],
    ),
    "polars": (pl.DataFrame({"vector": ROWS, "item": KEYS}).write_parquet, []),
    "small groups": (
        lambda path: frame().to_parquet(path, row_group_size=4, compression="gzip"),
        [],
    ),
    "duckdb": (by_duckdb, []),
    "tensors": (as_tensors, []),
    "a folder of parts": (in_parts, []),
    "partitions": (in_partitions, []),
    "parts that repeat keys": (with_newer_parts, []),
}


@pytest.mark.parametrize("way", SAVED)
def test_parquet_as_people_save_it(run, tmp_path, way):
    write, options = SAVED[way]
    write(tmp_path / "vectors")
    run("convert", "vectors", "table", *options)
    assert as_dict(st.load("table")) == EXPECTED


def test_a_delta_lake_table_is_not_taken_for_its_files(run, tmp_path):
    in_parts(tmp_path / "lake")
    (tmp_path / "lake" / "_delta_log").mkdir()
    assert "Delta Lake" in run("convert", "lake", "table", status=1)


def with_row(number, row):
    return frame(embedding=[*ROWS[:number].tolist(), row, *ROWS[number + 1 :].tolist()])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (with_row(20, None), "row 20 of the column 'embedding' of x.parquet is null"),
        (with_row(0, None), "row 0 of the column 'embedding' of x.parquet is null"),
        (
            with_row(31, [1.0]),
            "row 31 of the column 'embedding' of x.parquet has 1 elements, not 3",
        ),
        (with_row(9, [1.0, None, 1.0]), "row 9 of the column 'embedding' of x.parquet has a null"),
        (frame(id=pd.array([*KEYS[1:], None], "Int64")), "row 32 of the column 'id'"),
        (frame(id=1.0), "floats lose digits"),
        (frame(id="a"), "hash_keys"),
        (frame(id="a", clicks=1), "clicks (int64). Name the keys with --key"),
        (frame(other=list(ROWS)), "Name the vectors with --value"),
        (frame(embedding="[1, 2]"), "Name the vectors with --value"),
        (frame(embedding=[["a"]] * len(KEYS)), "lists of numbers"),
    ],
)
def test_parquet_that_cannot_be_used_gets_the_cause_and_harms_nothing(run, given, message):
    given.to_parquet("x.parquet")
    trained().save("table")
    before = st.io.info("table")
    assert message in run("convert", "x.parquet", "table", "--overwrite", status=1)
    assert st.io.verify("table") == before


def test_a_cut_file_or_a_damaged_checkpoint_is_named_and_nothing_is_written(run, tmp_path):
    chain("a")
    (tmp_path / "cut").write_bytes(frame().to_parquet()[:-20])
    assert "cut cannot be read as Parquet" in run("convert", "cut", "b", status=1)
    values = next(tmp_path.glob("a/*values.npy"))
    values.write_bytes(values.read_bytes()[:-1] + b"?")
    for target in "b.parquet", "paddle":
        assert f"{values} is damaged" in run("convert", "a", target, status=1)
    assert names(tmp_path) == ["a", "cut"]


@pytest.mark.parametrize("memory", [1, 1 << 20])
def test_repeated_keys_are_summed_from_paddle_and_replaced_from_parquet(run, monkeypatch, memory):
    monkeypatch.setattr(_convert, "SCRATCH_BYTES", memory)
    keys, values = np.arange(300) % 3, np.full((300, 1), 16, np.float16)
    values[:3] = 32768  # to which float16 cannot add 16
    st.io.write_paddle(st.SelectedRows(keys, values, 5), "paddle")
    assert "297 more" in run("convert", "paddle", "a.parquet")
    run("convert", "a.parquet", "a")
    assert as_dict(st.load("a")) == {key: [np.float16(32768 + 99 * 16)] for key in range(3)}
    assert (st.load("a").dtype, st.load("a").metadata) == (np.float16, {"paddle_height": 5})
    assert "outside [0, 2)" in run("convert", "a", "b", "--height", 2, status=1)
    pd.concat([frame(embedding=list(-ROWS)), frame()]).to_parquet("b.parquet")
    assert "33 more had an earlier row's key, and replaced it" in run("convert", "b.parquet", "b")
    assert as_dict(st.load("b")) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_is_not_taken_for_paddles_file(run, tmp_path, encoding):
    (tmp_path / "rows.csv").write_text("key,value\n1,0.5\n", encoding)
    assert "write it as Parquet" in run("convert", tmp_path / "rows.csv", "table", status=1)


def test_every_source_and_target_may_be_a_url(run, s3):
    url = new_url("s3")
    table = chain(f"{url}/a")
    for line in "a a.parquet", "a.parquet b", "b paddle", "paddle c":
        run("convert", *(f"{url}/{name}" for name in line.split()))
    assert as_dict(st.load(f"{url}/c")) == as_dict(table)
    assert "--overwrite" in run("convert", f"{url}/a", f"{url}/paddle", status=1)
    run("info", f"{url}/a", "--plot", f"{url}/a.png")
    assert files_at(url)["a.png"].startswith(b"\x89PNG")
    assert not any(name.endswith(".tmp") for name in files_at(url))


def test_every_conversion_shows_progress(monkeypatch):
    chain("a")
    monkeypatch.setattr(progress, "DELAY", 0)
    for line in "a a.parquet", "a.parquet b", "a paddle", "paddle c":
        monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
        terminal.isatty = lambda: True
        assert main(["convert", *line.split()]) == 0
        assert f"ing {line.split()[1]}:" in terminal.getvalue()


@pytest.mark.slow
@pytest.mark.measures_memory
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_conversion_holds_a_small_part_of_the_table(tmp_path):
    table, keys = st.SparseTable(512), np.arange(150_000)
    table.set(keys, np.arange(512))
    table.save("a")
    table.set(5, 1)
    table.save("a", incremental=True)
    printed = run_python(f"""
        import os, re, pyarrow.compute, pyarrow.parquet, pandas
        from sparsetable.cli import main
        os.chdir({str(tmp_path)!r})
        status = lambda: open("/proc/self/status").read()
        peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status())[1])
        before = peak()
        for line in "a a.parquet", "a.parquet b", "b paddle", "paddle c":
            assert main(["convert", *line.split()]) == 0
        print(peak() - before)
    """)
    assert int(printed.split()[-1]) < table.nbytes / 2
    assert np.array_equal(st.load("c", mmap=True)[[5, 149_999]], table[[5, 149_999]])


@pytest.mark.parametrize(
    ("hidden", "line"),
    [("pyarrow.parquet", "convert a a.parquet"), ("matplotlib.figure", "info a --plot a.png")],
)
def test_a_missing_package_is_named(run, monkeypatch, hidden, line):
    chain("a")
    monkeypatch.setitem(sys.modules, hidden, None)
    assert f"pip install {hidden.split('.')[0]}" in run(*line.split(), status=1)


def test_the_plot_counts_every_row_and_marks_what_describe_gives(run, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    table = chain("a")
    run("info", "a", "--plot", "a.png")
    described = table.describe(quantiles=[0.5, 0.99])
    for axes, marks in zip(figures[0].axes, described.values(), strict=True):
        assert axes.patches[0].get_data().values.sum() == len(table)
        assert [line.get_xdata()[0] for line in axes.lines] == list(marks.values())


def test_the_plot_takes_empty_constant_and_infinite_rows(run, tmp_path):
    tables = {name: st.EmbeddingTable(2) for name in ("empty", "zeros", "$odd^$")}
    tables["zeros"].set(range(5), 0)
    tables["$odd^$"].set(range(3), [[np.inf, 0], [np.nan, 0], [1e30, 0]])
    st.TableCollection(tables).save("a", state=False)
    run("info", "a", "--plot", "a.svg")
    assert "2 are not finite" in (tmp_path / "a.svg").read_text()
    assert "name one with --table" in run("info", "a", "--plot", "b", "--table", "x", status=1)
