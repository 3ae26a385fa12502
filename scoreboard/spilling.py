"""Tables larger than memory. The files go under TMPDIR, which must be on the disk to be timed."""

import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np

import sparsetable as st
from asv_benchmarks.workload import BATCH, ROWS, draw_rows, filled, random_keys, random_rows
from scoreboard.checkpoints import new_folders, numpy_save
from scoreboard.contest import Case, contest, gauge, race, time_each
from scoreboard.memory import resident
from scoreboard.steps import EPS, LR, step

SIZE, WIDTH = 2 * ROWS, 64
CACHED, ROW_BYTES = SIZE // 10, 4 * WIDTH + 4
MIB = 1 << 20


def new_table(folder: str | None, cache_rows: int = CACHED) -> st.EmbeddingTable:
    tiers = {"cache_rows": cache_rows, "spill": folder} if folder else {}
    return st.EmbeddingTable(WIDTH, optimizer=st.optim.RowwiseAdagrad(LR, eps=EPS), seed=0, **tiers)


class Training:
    """A full table in its steady state: its cache is warm, and its log is being compacted."""

    def __init__(self, folder: str) -> None:
        self.keys, self.grad = random_keys(SIZE), random_rows(BATCH, WIDTH)
        self.table = filled(new_table(folder), self.keys)
        self.step = partial(step, self.table, self.grad)
        for start in range(0, 2 * SIZE // 3, BATCH):  # in the order of the log, which is quick
            self.table.add(self.keys[start : start + BATCH], 0)
        for _ in range(100):
            self.step(self.draw())

    def draw(self) -> Any:
        return self.keys[draw_rows("zipf", SIZE)]

    def mean_step(self, steps: int = 40) -> tuple[float, float]:
        """Its seconds, and the rows that it fetched. A mean, since only some steps compact."""
        batches, before = [self.draw() for _ in range(steps)], self.table.stats()["cache_misses"]
        seconds = statistics.mean(time_each(self.step, batches))
        return seconds, (self.table.stats()["cache_misses"] - before) / steps


class Rocks:
    """A row and its state under each key."""

    def __init__(self, folder: str, table: st.EmbeddingTable, keys: Any) -> None:
        import rocksdict

        blocks, options = rocksdict.BlockBasedOptions(), rocksdict.Options(raw_mode=True)
        blocks.set_block_cache(rocksdict.Cache(CACHED * ROW_BYTES))
        blocks.set_bloom_filter(10, False)
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        self.db, self.new_batch = rocksdict.Rdict(folder, options), rocksdict.WriteBatch
        self.unlogged = rocksdict.WriteOptions()
        self.unlogged.disable_wal = True
        for part in np.array_split(np.sort(keys.view(np.uint64)).view(np.int64), 64):
            writer = rocksdict.SstFileWriter(options)
            writer.open(path := f"{folder}/part")
            records = np.pad(table.lookup(part), [(0, 0), (0, 1)])
            for key, record in zip(self.encoded(part), self.encoded(records), strict=True):
                writer[key] = record
            writer.finish()
            self.db.ingest_external_file([path])

    @staticmethod
    def encoded(array: Any) -> list[bytes]:
        array = array.astype(">i8")[:, None] if array.ndim == 1 else array
        return array.view(f"V{array[0].nbytes}").ravel().tolist()

    def step(self, grad: Any, keys: Any) -> Any:
        """It is given our own kernel to sum the gradient with."""
        distinct, inverse = np.unique(keys, return_inverse=True)
        names, batch = self.encoded(distinct), self.new_batch(raw_mode=True)
        records = np.frombuffer(bytearray().join(self.db[names]), np.float32).reshape(-1, WIDTH + 1)
        rows, sums = records[inverse, :-1], st.SelectedRows(inverse, grad).merge().value
        records[:, -1] += np.square(sums).mean(1)
        records[:, :-1] -= LR * sums / (np.sqrt(records[:, -1:]) + EPS)
        for name, record in zip(names, self.encoded(records), strict=True):
            batch.put(name, record)
        self.db.write(batch, self.unlogged)
        return rows


@contest("spilled step", "RocksDB", 8)
def against_rocksdb() -> Iterator[Case]:
    with TemporaryDirectory() as folder:
        ours, twin = Training(folder), new_table(None)
        peer = Rocks(mkdtemp(dir=folder), twin, ours.keys)
        batches = [ours.draw() for _ in range(16)]
        times = time_each(partial(peer.step, ours.grad), batches)[6:]  # once its cache is full
        for batch in batches:
            twin.update(batch, ours.grad)
        np.testing.assert_allclose(peer.step(ours.grad, batch), twin[batch], rtol=1e-3, atol=1e-5)
        peer.db.close()
        yield Case("", ours.mean_step()[0] / BATCH, statistics.mean(times) / BATCH)


def fio_seconds(folder: str) -> float:
    """For one random read, by its best engine and size."""
    if not shutil.which("fio"):
        raise ModuleNotFoundError(name="fio")
    common = (
        f"--name=a --size={SIZE * ROW_BYTES} --direct=1 --rw=randread --iodepth=256 --runtime=2"
    )
    rates = []
    for options in ("libaio", 512), ("libaio", 4096), ("io_uring", 512), ("io_uring", 4096):
        line = f"fio {common} --output-format=json --ioengine={options[0]} --bs={options[1]}"
        done = subprocess.run(line.split(), cwd=folder, capture_output=True, text=True)
        if not done.returncode:
            rates.append(json.loads(done.stdout)["jobs"][0]["read"]["iops"])
    return 1 / max(rates)


@contest("spilled step", "fio's random reads", 0.7, "row fetched")
def against_fio() -> Iterator[Case]:
    with TemporaryDirectory() as folder:
        peer, (seconds, rows) = fio_seconds(folder), Training(folder).mean_step()
        yield Case(f"{rows:,.0f} rows a step", seconds / rows, peer)


@contest("spilled step, rows cached", "our table in memory", 1 / 1.25)
def all_cached() -> Iterator[Case]:
    keys, grad = random_keys(SIZE), random_rows(BATCH, WIDTH)
    with TemporaryDirectory() as folder:
        tables = [filled(new_table(each), keys) for each in (folder, None)]
        hot, steps = keys[: CACHED * 9 // 10], [partial(step, table, grad) for table in tables]
        tables[0].lookup(hot)
        before = tables[0].stats()["cache_misses"]
        for draw in "uniform", "zipf":
            yield race(draw, *steps, lambda: 2 * (hot[draw_rows(draw, len(hot))],), BATCH)
        assert tables[0].stats()["cache_misses"] == before
        assert np.array_equal(tables[0][hot], tables[1][hot])


@contest("spilled fill, save, load", "np.save + fsync", 1 / 2, "row")
def whole_tables() -> Iterator[Case]:
    with TemporaryDirectory() as root:
        training, draw = Training(root), partial(new_folders, root, [])
        columns = filled(new_table(None), training.keys).__getstate__()["stores"]["rows"]
        training.table.save(saved := Path(root, "saved"))

        for label, work in {
            "fill": lambda folder: filled(new_table(folder), training.keys),
            "save": training.table.save,
            "load": lambda folder: st.load(saved, cache_rows=CACHED, spill=folder),
        }.items():
            yield race(label, work, partial(numpy_save, columns), draw, SIZE, 1)


def wait_left() -> float:
    """The time that a step still waits after `prefetch`, as a percentage of that without."""
    with TemporaryDirectory() as folder:
        training = Training(folder)
        plain, batches = training.mean_step()[0], [training.draw() for _ in range(21)]
        ahead, cached = [], []
        for batch in batches:
            start = time.perf_counter()
            training.table.prefetch(batch)
            time.sleep(2 * plain)
            training.step(batch)
            ahead.append(time.perf_counter() - start - 2 * plain)
            cached += time_each(training.step, [batch])
        return 100 * (np.mean(ahead) - np.mean(cached)) / (plain - np.mean(cached))


def files_in(folder: str) -> list[Path]:
    """By their descriptors, since gauges run in a worker, whose files have no names."""
    paths = list(Path(f"/proc/{os.getpid()}/fd").iterdir())
    return [path for path in paths if os.path.realpath(path).startswith(folder)]


def bytes_a_spilled_row() -> float:
    """Resident memory and page cache, beyond the cache's own rows."""
    with TemporaryDirectory() as folder:
        draw_rows("zipf", SIZE)  # which keeps its distribution
        before = resident()
        cache = filled(new_table(None), random_keys(CACHED)).nbytes
        training = Training(folder)
        command = ["fincore", "--bytes", "--noheadings", "--output=RES", *files_in(folder)]
        paged = sum(map(int, subprocess.check_output(command).split()))
        own = training.keys.nbytes + training.grad.nbytes
        return (resident() - before - own + paged - cache - 128 * MIB) / SIZE


def disk_over_live() -> float:
    """The most, while a tenth of the rows are written 30 times and the others never."""
    with TemporaryDirectory() as folder:
        keys, most = random_keys(SIZE), 0
        table = filled(new_table(folder, CACHED // 10), keys)
        for batch in 30 * np.array_split(keys[:CACHED], CACHED // BATCH):
            table.add(batch, 1)
            most = max(most, sum(path.stat().st_size for path in files_in(folder)))
        return most / (SIZE * (ROW_BYTES + 8))


gauge("spilled: wait that prefetch leaves", 10, "%", wait_left)
gauge("spilled: bytes a row in memory, beyond the cache and 128 MiB", 40, "", bytes_a_spilled_row)
gauge("spilled: disk over live bytes", 2, "×", disk_over_live)
