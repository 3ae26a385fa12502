"""What the CPU store alone promises: the same bits everywhere, its memory, and failing cleanly."""

import os
import sys
from functools import cache

import numpy as np
import pytest
import torch
import xxhash

import sparsetable as st
from sparsetable._backend.routing import RoutedBatch, Routing
from sparsetable._store.base import Gradient
from sparsetable._store.cpu import runtime
from sparsetable._store.cpu.threads import OPENMP
from tests.helpers import FLOAT_DTYPES, OPTIMIZERS, contents, each_optimizer, run_python, train


def measures_memory(test):
    linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    return pytest.mark.measures_memory(linux_only(test))


def fingerprint():
    """A digest of much training and pooling, in batches large enough to be shared out."""
    digest, rng = xxhash.xxh3_64(), np.random.default_rng(0)
    for i, optimizer in enumerate(OPTIMIZERS):
        for dtype in FLOAT_DTYPES:
            width = [1, 21, 64][i % 3]
            table = st.EmbeddingTable(
                width, optimizer=optimizer, dtype=dtype, seed=i, max_rows=3000
            )
            train(table, 3, keys=10**6, batch=12_000)
            keys, weights = rng.choice(table.keys(), (900, 9)), rng.random((900, 9))
            pooled = table.pool(keys, mode="mean", weights=weights)
            table.update_pooled(keys, pooled * 1e-20, weights=weights)  # squares are subnormal
            table.add(keys + 1, weights[..., None])
            for part in pooled.tobytes(), table.keys().tobytes(), *contents(table).values():
                digest.update(part)
    return digest.hexdigest()


@pytest.fixture(scope="module")
def expected():
    return fingerprint()


@pytest.mark.parametrize("count", [1, 3, 7])
def test_same_bits_at_any_thread_count(threads, expected, count):
    threads(count)
    assert fingerprint() == expected


@pytest.mark.parametrize("name", runtime.INSTRUCTION_SETS)
def test_same_bits_on_every_instruction_set(expected, name):
    if name not in runtime.usable_instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    code = "from tests.test_cpu import *; print(runtime.kernels.__name__, fingerprint())"
    module, digest = run_python(code, SPARSETABLE_ISA=name).split()
    assert (module.rpartition("_")[2], digest) == (name, expected)


def test_same_bits_when_the_caller_flushes_subnormals():
    def run():
        table = st.EmbeddingTable(4, optimizer=st.optim.Adagrad(), seed=0)
        table.update(np.arange(50_000), np.full((50_000, 4), 1e-20, np.float32))
        return contents(table)

    expected = run()
    torch.set_flush_denormal(True)
    try:
        assert run() == expected
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 16])  # by formula and by instruction
def test_rounding_to_half_precision_matches_numpy(dtype, width):
    values = (np.arange(2**20, dtype=np.uint32) << 12).view(np.float32).reshape(-1, width)
    table = st.SparseTable(width, dtype=dtype)
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).astype(np.float32)
    overflows = np.isinf(expected) & np.isfinite(values)  # which `add` refuses
    values[overflows] = expected[overflows]
    table.add(np.arange(len(values)), values)
    np.testing.assert_array_equal(table.values().astype(np.float32), expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("width", [1, 2, 4, 7, 16, 100, 256, 300])
def test_an_unseen_key_reads_the_same_in_any_company(dtype, width):
    table, rng = st.EmbeddingTable(width, dtype=dtype, padding_key=0), np.random.default_rng(0)
    keys = rng.integers(0, 400, 5000)
    alone = np.array([table[key] for key in range(400)])
    table.insert(np.arange(0, 400, 3))
    assert np.array_equal(table[keys], alone[keys])
    bags = keys.reshape(2, -1)
    assert np.array_equal(table.pool(bags), alone[bags].cumsum(axis=1)[:, -1])


@pytest.mark.parametrize("width", [1, 64])  # in order, and by groups
def test_a_scatter_of_any_width_keeps_the_last(threads, width):
    threads(3)
    dst, positions = np.zeros((1000, width), np.int64), np.arange(20_000)
    st.ops.copy_matrix_rows(np.repeat(positions[:, None], width, 1), positions % 1000, dst, False)
    assert (dst == positions[-1000:, None]).all()


@pytest.mark.parametrize("width", [1, 3, 4, 8, 16, 32, 48, 64, 100, 528])
@pytest.mark.parametrize("distinct", [10, 3000, 2**40])
def test_a_step_of_any_width_has_the_bits_of_numpys(threads, width, distinct):
    threads(3)
    rng = np.random.default_rng(width)
    keys = rng.integers(0, distinct, 4000)
    grad = rng.standard_normal((len(keys), width), np.float32)
    unique, inverse = np.unique(keys, return_inverse=True)
    rows = rng.standard_normal((len(unique), width), np.float32)
    grad[::7], rows[::3] = -0.0, -0.0  # a sum that starts from zero loses that sign
    np.add.at(sums := np.zeros_like(rows), inverse, grad)
    table = st.EmbeddingTable(width, optimizer=st.optim.SGD(0.5))
    table.set(unique, rows)
    table.update(keys, grad)
    assert table[unique].tobytes() == (rows - np.float32(0.5) * sums).tobytes()
    assert np.array_equal(table.usage(unique)[1], 1 + np.bincount(inverse))
    dense = st.ops.add_to_dense(st.SelectedRows(inverse, grad), rows.copy())
    assert dense.tobytes() == (rows + sums).tobytes()


@each_optimizer
@pytest.mark.parametrize("width", [1, 4, 8, 16, 32, 64])
def test_rows_that_are_stepped_in_place_have_the_bits_of_those_in_tiles(optimizer, width):
    if isinstance(optimizer, st.optim.RowwiseAdagrad):
        optimizer = st.optim.Adagrad(0.1)  # the only rule in which a column depends on others
    narrow, wide = (st.EmbeddingTable(w, optimizer=optimizer) for w in (width, width + 2))
    rng, keys = np.random.default_rng(0), np.arange(500)
    wide.set(keys, rng.standard_normal((len(keys), width + 2)))
    narrow.set(keys, wide[keys][:, :width])
    for _ in range(3):
        batch, grad = rng.choice(keys, 700), rng.standard_normal((700, width + 2), np.float32)
        wide.update(batch, grad)
        narrow.update(batch, grad[:, :width])
    expected = {"rows": wide[keys], **wide.state(keys)}
    for name, column in {"rows": narrow[keys], **narrow.state(keys)}.items():
        assert column.tobytes() == expected[name][:, :width].tobytes()


@pytest.mark.parametrize("width", [1, 4, 8, 16, 32, 64])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_rowwise_adagrad_in_place_follows_its_formula(width, decay):
    table = st.EmbeddingTable(width, optimizer=st.optim.RowwiseAdagrad(0.1, weight_decay=decay))
    keys, rng = np.arange(300), np.random.default_rng(0)
    rows, sums = table.lookup(keys).astype(float), 0
    for _ in range(3):
        table.update(keys, grad := rng.standard_normal(rows.shape, np.float32))
        sums += np.square(grad := grad + decay * rows).mean(axis=1, keepdims=True)
        rows -= 0.1 * grad / (np.sqrt(sums) + table.optimizer.eps)
    np.testing.assert_allclose(table[keys], rows, atol=1e-5)


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("length", [1, 5, 3000])
def test_narrow_rows_are_pooled_in_order(width, length):
    table, keys = st.EmbeddingTable(width), np.arange(6000).reshape(-1, length) % 777
    table.insert(keys[:, ::2])
    sums = table.lookup(keys).cumsum(axis=1)[:, -1]
    assert np.array_equal(table.pool(keys), sums)
    assert np.array_equal(table.pool(keys, mode="mean"), sums / np.float32(length))


@pytest.mark.parametrize("rows", [0, 5, 40_000])
def test_a_gradient_is_measured_as_it_is_copied(threads, rows):
    threads(3)
    wide = np.random.default_rng(0).standard_normal((rows, 24), np.float32)
    for given in wide, wide[:, 3:9], wide[::-1, ::2], np.broadcast_to(wide[-1:], wide.shape):
        copy, largest = runtime.kernels.copy_and_largest(given)
        assert np.array_equal(copy, given) and not np.shares_memory(copy, wide)
        assert largest == np.abs(given).max(initial=0)


def test_add_to_dense_reads_values_that_are_in_the_target_first():
    dense = np.arange(12.0).reshape(6, 2)
    expected = dense + dense[::-1]
    st.ops.add_to_dense(st.SelectedRows(np.arange(6), dense[::-1]), dense)
    assert np.array_equal(dense, expected)


def test_churn_leaves_nothing_behind():
    table = st.SparseTable(1)
    table[np.arange(-5, 0)] = 0
    before = table.nbytes
    for key in range(100_000):
        table[key] = 0
        del table[key]
    assert (len(table), 7 in table, table.nbytes) == (5, False, before)
    assert before < 64 * 1024


def test_offsets_past_31_bits():
    width, rows = 2**14, 2**17 + 2
    table = st.SparseTable(width, dtype="uint8")
    table[np.arange(rows - 1)] = 1
    table[rows - 1] = last = np.arange(width) % 251
    assert np.array_equal(table[rows - 1], last)
    assert table.erase(0) == 1  # which moves the last row
    assert np.array_equal(table[[rows - 1, 1]], [last, np.ones(width)])


@pytest.mark.parametrize(("kind", "target"), [(st.SparseTable, 32), (st.EmbeddingTable, 40)])
def test_bytes_a_row_at_every_size(kind, target):
    table = kind(1)
    for start in range(0, 5_000_000, 50_000):
        table[np.arange(start, start + 50_000)] = 0
        assert len(table) < 1_000_000 or table.nbytes / len(table) - 4 <= target


@measures_memory
def test_nbytes_is_near_the_resident_size_and_growth_has_no_peak():
    nbytes, resident, peak = map(
        int,
        run_python("""
            import numpy as np, sparsetable as st
            def status(name):
                return int(open("/proc/self/status").read().split(name)[1].split()[0]) * 1024
            keys = np.arange(16384)
            st.SparseTable(1)[keys] = 0
            table, before = st.SparseTable(8), status("VmRSS:")
            for i in range(250):
                table[keys + i * len(keys)] = 0
            print(table.nbytes, status("VmRSS:") - before, status("VmHWM:") - before)
        """).split(),
    )
    assert resident == pytest.approx(nbytes, rel=0.08)
    assert peak <= 1.15 * resident


@pytest.mark.slow
@measures_memory
def test_a_table_is_unchanged_and_usable_after_a_memory_error():
    failures = run_python("""
        import resource, numpy as np, sparsetable as st
        from tests.helpers import contents, train
        keys, grad = np.arange(1, 300_001), np.ones((300_000, 16), np.float32)
        def adam(table): table.optimizer = st.optim.AdamW()
        calls = [
            lambda t: t.update(-keys, grad), lambda t: t.set(-keys, grad), lambda t: t.erase(keys),
            lambda t: t.add(-keys, 1), lambda t: t.insert(-keys), lambda t: t.reserve(10**6), adam,
        ]
        bounded = {"max_rows": 300_000, "on_evict": lambda keys, rows: None}
        for call, bounds in [*((call, {}) for call in calls), (calls[0], bounded)]:
            table = st.EmbeddingTable(16, optimizer=st.optim.Adam(), seed=0, **bounds)
            table.update(keys, grad)
            before, twin = contents(table), table.copy()
            call(twin)
            for failures in range(100):
                size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (size + (1 + 6 * failures << 20), -1))
                try:
                    call(table)
                    break
                except MemoryError:
                    pass
                finally:
                    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
                assert contents(table) == before
            assert contents(train(table, 1)) == contents(train(twin, 1))
            print(failures)
    """, MALLOC_MMAP_THRESHOLD_="65536")  # fmt: skip
    assert min(map(int, failures.split())) > 0


def test_show_config_names_what_is_in_use(capsys, threads):
    threads(1)
    st.show_config()
    facts = {line[:16].strip(): line[16:] for line in capsys.readouterr().out.splitlines()}
    assert facts["numpy"] == np.__version__
    assert facts["instruction set"].startswith(runtime.kernels.__name__.rpartition("_")[2])
    assert facts["threads"].startswith("1, ")


def test_an_erased_key_leaves_no_trace_in_the_stored_index():
    table = st.SparseTable(1)
    table[np.arange(5000)] = 0
    table.erase(np.arange(1, 5000))
    hashes = table._backend.store.live_index().buckets.view(np.uint64)[:, :5]
    assert np.count_nonzero(hashes) == 1


def live_index(table):
    """Its seed, and its number of homes."""
    buckets, numbers = table._backend.store.live_index()
    return numbers["seed"], len(buckets) - 64


def keys_with_hashes(table, hashes):
    """What someone who has read the table's last save can work out."""
    for _ in range(2):
        hashes = (hashes ^ hashes >> 32) * np.uint64(0xCFEE444D8B59A89B)
    return (hashes ^ hashes >> 32 ^ np.uint64(live_index(table)[0])).view(np.int64)


def crowd(table, shape, count):
    steps = np.arange(count, dtype=np.uint64)
    if shape == "one run":  # no entry is far from its home, so inserting them is quick
        bucket = np.uint64(2**64 // live_index(table)[1])
        return keys_with_hashes(table, steps // 5 * bucket + bucket // 2 + steps)
    return keys_with_hashes(table, steps if shape == "first bucket" else ~steps)


THEN = {
    "erase": lambda table, keys: table.erase(keys[::2]),
    "grow": lambda table, keys: [table.insert(part) for part in np.arange(400_000).reshape(8, -1)],
    "grow at once": lambda table, keys: table.insert(np.arange(400_000)),
    "reserve": lambda table, keys: [table.reserve(rows) for rows in (400_000, 10**6)],
    "leap": lambda table, keys: (table.reserve(400_000), table.insert(np.arange(10**6))),
    "shrink": lambda table, keys: table.shrink(),
}


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("shape", ["first bucket", "last bucket", "one run"])
def test_keys_chosen_against_the_stored_seed_do_no_harm(shape, then):
    table, twin = (
        st.EmbeddingTable(1, optimizer=st.optim.SGD(1), seed=0, capacity=90_000) for _ in range(2)
    )
    keys, seed = crowd(table, shape, 40_000), live_index(table)[0]
    for each in table, twin:
        each.update(keys, np.ones((len(keys), 1), np.float32))
        THEN[then](each, keys)
    assert live_index(table)[0] != seed  # so the keys did crowd it
    assert np.array_equal(table.keys(), twin.keys())
    assert np.array_equal(table.index(table.keys()), np.arange(len(twin)))
    assert np.array_equal(table.index(keys), twin.index(keys))
    assert np.array_equal(table.values(), twin.values())


def test_keys_that_crowd_only_the_smaller_saved_index_are_still_mapped(tmp_path):
    table = st.SparseTable(1, dtype="int64", capacity=1_000_000)
    seed, homes = live_index(table)
    keys = keys_with_hashes(table, np.arange(20_000, dtype=np.uint64) * np.uint64(2**64 // homes))
    table[keys] = keys[:, None]
    assert live_index(table)[0] == seed
    table.save(tmp_path)
    assert len(list(tmp_path.glob("*index.npy"))) == 1
    assert np.array_equal(st.load(tmp_path, mmap=True)[keys].ravel(), keys)


def test_it_needs_no_framework():
    run_python("""
        import sys
        for name in "torch", "cupy", "ray", "pandas", "scipy":
            sys.modules[name] = None
        import sparsetable as st
        table = st.EmbeddingTable(1, optimizer=st.optim.SGD(1), init=st.init.Constant(0))
        table.update(st.hash_keys(["a"]), [[1]])
        assert table.values().tolist() == [[-1]]
    """)


def test_the_benchmarks_are_found_without_any_extra():
    """asv times other commits in an environment of its own, which has none."""
    run_python("""
        import importlib, pkgutil, sys
        for name in "torch", "cupy", "ray", "pandas", "scipy", "pyarrow", "fsspec":
            sys.modules[name] = None
        for module in pkgutil.iter_modules(["asv_benchmarks"], "asv_benchmarks."):
            importlib.import_module(module.name)
        assert "asv_benchmarks.bench_columns" in sys.modules
    """)


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (10**6, ValueError), (1.5, TypeError)]
)
def test_a_bad_thread_count_is_refused(count, error):
    with pytest.raises(error, match="thread count"):
        st.set_num_threads(count)


@cache
def threads_when_unbound(code):
    return run_python(code, OMP_NUM_THREADS="2")


@pytest.mark.skipif(not OPENMP or sys.platform != "linux", reason="needs OpenMP on Linux")
@pytest.mark.parametrize("first", ["numpy", "torch"])
@pytest.mark.parametrize(
    "binding", [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}], ids=str
)
def test_binding_threads_to_cores_does_not_lower_their_number(binding, first):
    code = f"import {first}, sparsetable as st; print(st.get_num_threads())"
    if threads_when_unbound(code) != "2\n":
        pytest.skip("needs two CPUs")
    assert run_python(code, OMP_NUM_THREADS="2", **binding) == "2\n"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_threads_are_no_more_than_the_cpus_that_are_allowed():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import sparsetable as st
        print(st.get_num_threads())
    """
    assert run_python(code, OMP_NUM_THREADS="2", OMP_PROC_BIND="close") == "1\n"


def every_kernel():
    """A digest of calls that reach each kernel, in batches large enough to be shared out."""
    rng, digest = np.random.default_rng(0), xxhash.xxh3_64()
    for dtype in "float16", "float64":
        table = st.EmbeddingTable(3, optimizer=st.optim.Adam(), dtype=dtype, seed=0)
        for size in 1000, 400_000, 400_000:  # the index grows a little at a time, then in parallel
            keys, rows = rng.integers(0, 2**21, size), rng.random((size, 3))
            results = [table[keys], table.pool(keys.reshape(-1, 4)), table.index(keys)]
            table.update(keys, rows)
            table.update_pooled(keys.reshape(-1, 4), rows[::4], mode="max")
            table.set(keys + 1, rows)
            table.add(keys + 2, rows)
        table.erase(keys)
        table.max_rows = 100_000
        table.shrink()
        batch = RoutedBatch(keys, Routing(3))
        results += [batch.sums(Gradient(keys, rows))[0], st.SelectedRows(keys, rows).merge().value]
        for result in *results, *st.ops.split_ids(keys, 2), *contents(table.copy()).values():
            digest.update(result)
    return digest.hexdigest()


@pytest.fixture(scope="module")
def on_a_usual_stack():
    return every_kernel()


@pytest.mark.slow
@pytest.mark.measures_memory  # sanitizers make stack frames larger
@pytest.mark.parametrize("name", runtime.usable_instruction_sets())
def test_every_kernel_runs_on_a_stack_of_128_kib(on_a_usual_stack, name):
    code = """
        import threading
        from tests.test_cpu import every_kernel, st

        def main():
            for count in 1, 64:
                st.set_num_threads(count)
                print(every_kernel())

        threading.stack_size(128 << 10)
        threading.Thread(target=main).start()
    """
    printed = run_python(code, OMP_STACKSIZE="128K", SPARSETABLE_ISA=name)
    assert printed.split() == [on_a_usual_stack] * 2
