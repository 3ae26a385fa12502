import pickle
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import strategies as some
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import sparsetable as st
from tests.gpu.devices import GPUS, maker
from tests.helpers import contents, train


@pytest.fixture(params=["cpu", *GPUS])
def new(request):
    """Makes tables in which a row counts the gradients that reached it, one for each occurrence."""
    new_table = maker(st.EmbeddingTable, request.param)

    def make(**settings):
        defaults = {"optimizer": st.optim.SGD(1), "init": st.init.Constant(0), "seed": 0}
        return new_table((), **{**defaults, **settings})

    return make


def step(table, keys):
    table.update(keys, np.full(len(keys), -1))


class Model:
    """The policies in plain Python. Which of equally ranked keys go, it takes from the table."""

    def __init__(self, admit_after, max_rows, evict):
        self.admit_after, self.max_rows, self.evict = admit_after, max_rows, evict
        self.values, self.usage, self.waiting = {}, {}, {}
        self.step = self.writes = self.admitted = self.evicted = self.clock = 0
        self.ticks = {}

    def write(self, key, count, in_step=False):
        self.ticks[key] = 0 if in_step else 1 + int(self.clock)
        self.admitted += key not in self.values
        self.values.setdefault(key, 0)
        self.usage[key] = self.step, self.usage.get(key, (0, 0))[1] + count
        self.waiting.pop(key, None)

    def update(self, keys):
        self.step, self.clock = self.step + 1, 0
        for key, count in Counter(keys).items():
            total = count + self.waiting.get(key, (0, 0))[1]
            if key in self.values or total >= self.admit_after:
                self.write(key, total, in_step=True)
                self.values[key] += count
            else:
                self.waiting[key] = self.step, total

    def drop(self, keys):
        for key in keys:
            for held in self.values, self.usage, self.waiting:
                held.pop(key, None)

    def check_choice(self, usage, gone, limit, order, batch):
        def rank(key):
            last_step, count = usage[key]
            recency = last_step, self.ticks[key] if usage is self.usage else 0
            return key in batch, *((recency, count) if order == "lru" else (count, recency))

        if len(usage) <= limit:
            assert not gone
            return
        kept = usage.keys() - gone
        assert limit - limit // 32 <= len(kept) <= limit
        assert max(map(rank, gone)) <= min(map(rank, kept))
        assert len(kept) == limit or not gone & set(batch)

    def settle(self, batch, gone, still_waiting):
        self.check_choice(self.usage, gone.keys(), self.max_rows, self.evict, batch)
        assert gone == {key: self.values[key] for key in gone}
        left = self.waiting.keys() - still_waiting
        self.check_choice(self.waiting, left, 4 * self.max_rows, "lru", batch)
        self.drop([*gone, *left])
        self.evicted += len(gone)

    def age(self, batch):
        self.writes += len(batch) if self.evict == "lfu" else 0
        if self.writes >= 10 * self.max_rows:
            self.usage = {key: (last, (n + 1) // 2) for key, (last, n) in self.usage.items()}
            self.writes = 0


def test_the_policies_agree_with_a_plain_model(new):
    keys = some.lists(some.integers(-5, 15), min_size=1, max_size=12) | some.builds(
        lambda start, n: list(range(start, start + n)), some.integers(0, 200), some.integers(1, 80)
    )
    limits = some.sampled_from([1, 3, 8, 70])

    class Machine(RuleBasedStateMachine):
        @initialize(k=some.integers(1, 3), rows=limits, evict=some.sampled_from(["lru", "lfu"]))
        def start(self, k, rows, evict):
            self.table = new(admit_after=k, max_rows=rows, evict=evict, on_evict=self.record)
            self.model, self.gone = Model(k, rows, evict), {}

        def record(self, keys, rows):
            self.gone.update(zip(keys.tolist(), rows.tolist(), strict=True))

        def settle(self, batch):
            waiting = self.table._backend.stores.logs["waiting"].store.column("keys").tolist()
            self.model.settle(batch, self.gone, waiting)
            self.gone = {}

        @rule(keys=keys)
        def update(self, keys):
            step(self.table, keys)
            self.model.update(keys)
            self.settle(keys)
            self.model.age(keys)

        @rule(keys=keys, call=some.sampled_from(["set", "add", "insert", "touch"]))
        def write(self, keys, call):
            getattr(self.table, call)(keys, *([100] if call in ("set", "add") else []))
            keys = [key for key in keys if call != "touch" or key in self.model.values]
            for key in keys:
                self.model.write(key, 1)
                if call in ("set", "add"):
                    self.model.values[key] = 100 + (call == "add") * self.model.values[key]
            self.model.clock += min(1, 2**36 * len(keys) // self.model.max_rows / 2**32)
            self.settle(keys)
            self.model.age(keys)

        @rule(keys=keys)
        def read(self, keys):
            assert self.table[keys].tolist() == [self.model.values.get(key, 0) for key in keys]

        @rule(keys=keys)
        def erase(self, keys):
            self.table.erase(keys)
            self.model.drop(keys)

        @rule(age=some.integers(0, 4))
        def expire(self, age):
            model = self.model
            old = {
                k
                for k, (last, _) in (model.usage | model.waiting).items()
                if model.step - last > age
            }
            rows = {key: model.values[key] for key in old & model.values.keys()}
            assert self.table.expire(older_than=age) == len(rows)
            assert self.gone == rows
            model.drop(old)
            model.evicted, self.gone = model.evicted + len(rows), {}

        @rule(rows=limits)
        def limit(self, rows):
            self.table.max_rows = self.model.max_rows = rows
            self.settle([])

        @rule()
        def pickle(self):
            self.table = pickle.loads(pickle.dumps(self.table))
            self.table.on_evict = self.record

        @invariant()
        def agrees(self):
            table, model, keys = self.table, self.model, self.table.keys().tolist()
            assert dict(zip(keys, table.values().tolist(), strict=True)) == model.values
            assert dict(zip(keys, zip(*table.usage(keys), strict=True), strict=True)) == model.usage
            assert table.stats() == {
                "rows": len(model.values),
                "nbytes": table.nbytes,
                "waiting": len(model.waiting),
                "admitted": model.admitted,
                "evicted": model.evicted,
            }

    run_state_machine_as_test(Machine)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_no_evicted_row_outranks_a_survivor_in_a_large_table(new, evict):
    rng, table = np.random.default_rng(0), new(max_rows=50_000, evict=evict)
    evictions = 0
    for _ in range(40):
        batch = rng.zipf(1.05, 6000) % 10**7
        others = np.setdiff1d(table.keys(), batch)
        last_step, count = table.usage(others)
        rank = last_step << 24 | count if evict == "lru" else count << 24 | last_step
        step(table, batch)
        kept = table.has_key(others)
        assert table.has_key(batch).all()
        if not kept.all():
            evictions += 1
            assert rank[~kept].max() <= rank[kept].min()
            assert 50_000 - 50_000 // 32 <= len(table) <= 50_000
    assert evictions > 10


@pytest.mark.parametrize("max_rows", [4, 1000])
def test_a_table_that_never_steps_is_still_a_cache(new, max_rows):
    table = new(max_rows=max_rows)
    table.insert(np.tile(np.arange(-max_rows, 0), 3))
    for key in range(12 * max_rows + 200):
        table[key] = 1
        table.touch(0)
        assert key < max_rows or key - max_rows // 2 in table
    assert table.keys().min() == 0


def test_eviction_among_equals_needs_little_memory(new):
    table = new(max_rows=1_000_000)
    table.insert(np.arange(1_000_000))
    tracemalloc.start()
    table.insert(-1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(table) < 1_000_000
    assert peak < (12 if table.device == "cpu" else 20) * 1_000_000


def test_ties_do_not_depend_on_the_order_of_the_rows(new):
    tables = new(), new()
    for table, keys in zip(tables, (np.arange(1000), np.arange(1000)[::-1]), strict=True):
        table.insert(keys)
        table.max_rows = 500
    assert contents(tables[0]) == contents(tables[1])


def test_evicted_key_returns_with_fresh_state(new):
    settings = {"optimizer": st.optim.Adagrad(0.5), "init": st.init.Normal()}
    table, fresh = new(max_rows=2, **settings), new(**settings)
    for key in 1, 1, 2, 3:
        step(table, [key])
    assert (table[1], table.usage(1)) == (fresh[1], (-1, 0))
    step(table, [1])
    step(fresh, [1])
    assert (table[1], table.state(1), table.usage(1)) == (fresh[1], {"sum": 1}, (5, 1))


@pytest.mark.parametrize("together", [True, False])
def test_keys_that_are_hot_now_displace_keys_that_once_were(new, together):
    table, hot = new(max_rows=64, evict="lfu"), np.arange(100, 110)
    for _ in range(3):
        step(table, np.arange(64))
    for _ in range(300):
        for keys in [hot] if together else hot[:, None]:
            step(table, keys)
    before = table[hot]
    for stranger in range(1000, 1030):
        step(table, [stranger])
        step(table, hot)
    assert (table[hot] == before + 30).all()


def test_a_batch_larger_than_the_table(new):
    table, keys = new(max_rows=4), np.arange(10)
    table.update(keys, -keys)
    assert len(table) == 4
    assert table.values().tolist() == table.keys().tolist()
    assert np.count_nonzero(table.insert(keys + 50) >= 0) == 4


def test_memory_stays_flat_while_keys_stream_through(new):
    table, sizes = new(max_rows=20_000, admit_after=2), []
    for start in range(0, 3_000_000, 10_000):
        step(table, np.arange(start, start + 12_000))
        sizes.append(table.nbytes)
    assert max(sizes[50:]) <= max(sizes[:50])


def test_a_bad_gradient_is_refused_even_for_a_waiting_key(new):
    table = new(admit_after=3)
    with pytest.raises(FloatingPointError, match="key 2 "):
        table.update([1, 2], [1, np.nan])
    assert (table.step, table.stats()["waiting"]) == (0, 0)


def test_a_callback_may_use_the_table_from_any_thread(new):
    seen = []

    def on_evict(keys, rows):
        other = threading.Thread(target=lambda: seen.append((keys.tolist(), table.erase(2))))
        other.start()
        other.join(30)
        table[9] = rows[0]

    table = new(max_rows=2, on_evict=on_evict)
    for key in 1, 2, 3:
        step(table, [key])
    assert seen == [([1], 1)]
    assert (sorted(table), table[9]) == ([3, 9], 1)


def test_an_exception_in_the_callback_leaves_the_step_taken(new):
    table, plain = new(max_rows=20, on_evict=lambda keys, rows: 1 / 0), new(max_rows=20)
    for number in range(3):
        with pytest.raises(ZeroDivisionError):
            train(table, [number])
    assert contents(table) == contents(train(plain, 3))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("admit_after", 0, ValueError),
        ("admit_after", 1.5, TypeError),
        ("admit_after", 2**30, ValueError),
        ("max_rows", 0, ValueError),
        ("max_rows", 1e6, TypeError),
        ("max_rows", True, TypeError),
        ("on_evict", "log", TypeError),
        ("missing", None, ValueError),
        ("optimizer", "adam", TypeError),
        ("optimizer", st.optim.Adam, TypeError),
    ],
)
def test_senseless_settings_are_refused_when_given(new, name, value, error):
    with pytest.raises(error, match=name):
        new(**{name: value})
    table = new()
    before = getattr(table, name)
    with pytest.raises(error, match=name):
        setattr(table, name, value)
    assert getattr(table, name) == before
