"""float16 rows never saturate in silence, whatever Adam's betas were earlier."""

import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as some

import sparsetable as st
from sparsetable._store import overflow
from tests.helpers import contents, train


def reloaded(table, folder):
    table.save(folder)
    return st.load(folder)


@pytest.mark.parametrize(
    "carry",
    [lambda t, _: t, lambda t, _: t.copy(), lambda t, _: pickle.loads(pickle.dumps(t)), reloaded],
)
def test_a_step_after_extreme_betas_raises_rather_than_saturates(carry, tmp_path):
    table = st.EmbeddingTable(1, optimizer=st.optim.Adam(0, betas=(0.9, 0)), dtype="float16")
    table.update([1], [[1]])
    table.update([1], [[0]])  # leaves a mean, and no square to divide it by
    table = carry(table, tmp_path)
    table.optimizer = st.optim.Adam(0.1)
    before = contents(table)
    with pytest.raises(FloatingPointError, match="key 1"):
        table.update([1], [[0]])
    assert contents(table) == before


def test_usual_betas_need_no_trial():
    table = st.EmbeddingTable(4, optimizer=st.optim.Adam(0.01), dtype="float16")
    for betas in (0.9, 0.999), (0.85, 0.999), (0.95, 0.98), (0, 0.9):
        table.optimizer.betas = betas
        train(table, 2)
    assert (table.step, table._backend.store.trials) == (8, 0)
    table.optimizer.betas = 0.9, 0
    assert train(table, 1)._backend.store.trials == 1


BETAS = some.sampled_from([0, 0.011, 0.1, 0.5, 0.9, 0.99, 0.999, 0.99998])


@given(some.lists(some.tuples(BETAS, BETAS), min_size=1, max_size=6))
def test_tame_betas_in_any_order_keep_the_ratio_within_its_bound(history):
    history = [b for b in history if overflow.is_tame(st.optim.Adam(betas=b).rule(1))]
    assume(history)
    table, rng = st.EmbeddingTable(256, optimizer=st.optim.Adam(0)), np.random.default_rng(0)
    for betas in np.repeat(history, 10, axis=0):
        table.optimizer.betas = betas
        table.update([1], 10 ** rng.uniform(-9, 9, (1, 256)) * (rng.random(256) < 0.2))
        mean, square = table.state(1).values()
        assert (abs(mean) <= overflow.TAME_RATIO * np.sqrt(square) + 1e-15).all()
