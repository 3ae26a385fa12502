import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as some
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.helpers import EDGE_KEYS, is_undivided

keys = some.one_of(
    some.lists(some.sampled_from(EDGE_KEYS) | some.integers(-30, 30), max_size=40),
    some.builds(lambda n, shift: [k << shift for k in range(n)], *[some.integers(0, 50)] * 2),
)


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_table_behaves_like_a_dict(new_table, dtype):
    is_local = is_undivided(new_table(1))  # so it has an order, and positions

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.table, self.model, self.in_order = new_table((), dtype=dtype), {}, is_local

        def teardown(self):
            if hasattr(self.table, "close"):
                self.table.close()

        @rule(keys=keys, start=some.integers(0, 1000))
        def set(self, keys, start):
            expected = []
            for value, key in enumerate(keys, start):
                expected.append(key not in self.model)
                self.model[key] = value
            assert self.table.set(keys, np.arange(len(keys)) + start).tolist() == expected

        @rule(keys=keys, value=some.integers(-5, 5))
        def add(self, keys, value):
            self.table.add(keys, value)
            for key in keys:
                self.model[key] = self.model.get(key, 0) + value

        @rule(keys=keys)
        def erase(self, keys):
            gone = sum(self.model.pop(key, None) is not None for key in keys)
            assert self.table.erase(keys) == gone
            self.in_order &= not gone

        @rule(keys=keys)
        def read(self, keys):
            assert self.table.get(keys, -9).tolist() == [self.model.get(key, -9) for key in keys]

        @precondition(lambda self: is_local)
        @rule(keys=keys)
        def index(self, keys):
            order = self.table.keys().tolist()
            assert self.table.index(keys).tolist() == [
                order.index(key) if key in self.model else -1 for key in keys
            ]

        @rule(rows=some.integers(0, 3000))
        def reserve(self, rows):
            self.table.reserve(rows)

        @rule()
        def shrink(self):
            self.table.shrink()

        @rule()
        def pickle(self):
            pickled = pickle.dumps(self.table)
            self.teardown()
            self.table = pickle.loads(pickled)
            self.in_order &= self.table.cache_rows is None  # which streams in the order of its log

        @invariant()
        def agrees(self):
            items = list(zip(self.table.keys().tolist(), self.table.values().tolist(), strict=True))
            assert items == list(self.model.items()) if self.in_order else dict(items) == self.model
            assert len(self.table) == len(self.model)
            assert self.table.has_key(list(self.model)).all()

    run_state_machine_as_test(Machine, settings=None if is_local else settings(max_examples=8))


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("shift", [0, 41])
def test_a_large_table_stays_right_while_its_index_grows(new_local_table, threads, count, shift):
    threads(count)
    rng, table = np.random.default_rng(shift), new_local_table((), dtype="int64")
    model = np.zeros(2_500_000, np.int64)  # 0: absent
    for turn in range(1, 8 if table.cache_rows else 70):  # that has the same index
        written, erased = (
            rng.integers(0, len(model), rng.integers(1, n)) for n in (120_000, 20_000)
        )
        table[written << shift] = model[written] = written + turn
        assert table.erase(erased << shift) == np.count_nonzero(model[np.unique(erased)])
        model[erased] = 0
        sample = rng.integers(0, len(model), 50_000)
        assert np.array_equal(table.get(sample << shift), model[sample])
    assert np.array_equal(table.get(np.arange(len(model)) << shift), model)
    assert np.array_equal(table.index(table.keys()), np.arange(np.count_nonzero(model)))
