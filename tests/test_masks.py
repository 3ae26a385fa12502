"""A masked element is never taken for the number under it."""

import numpy as np
import pytest

import sparsetable as st
from tests.helpers import contents

KEYS, BAGS = [1, 2], [[1, 2], [3, 4]]
CALLS = {
    "set": lambda table, x: table.set(KEYS, x),
    "set from a list of rows": lambda table, x: table.set(KEYS, list(x)),
    "set from a list of elements": lambda table, x: table.set(1, list(x[0])),
    "set from nested lists": lambda table, x: table.set([KEYS], [list(x)]),
    "add": lambda table, x: table.add(KEYS, x),
    "default": lambda table, x: table.get(KEYS, x),
    "gradient": lambda table, x: table.update(KEYS, x),
    "pooled gradient": lambda table, x: table.update_pooled(BAGS, x),
    "weights": lambda table, x: table.pool(BAGS, weights=x),
    "weights of a step": lambda table, x: table.update_pooled(BAGS, np.ones((2, 2)), weights=x),
    "SelectedRows": lambda table, x: st.SelectedRows(KEYS, x).value,
    "fill": lambda table, x: st.ops.fill([4], x),
}


def new_table():
    return st.EmbeddingTable(2, optimizer=st.optim.SGD(1), seed=0)


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_masked_elements_are_refused(call, dtype):
    table = new_table()
    with pytest.raises(ValueError, match=r"masked elements.*filled"):
        call(table, np.ma.array([[1, 2], [3, 4]], dtype, mask=[[0, 1], [0, 0]]))
    assert contents(table) == contents(new_table())


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_masked_array_with_nothing_masked_is_an_array(call):
    table, twin, plain = new_table(), new_table(), np.array([[1.0, 2], [3, 4]])
    np.testing.assert_array_equal(call(table, np.ma.array(plain, mask=False)), call(twin, plain))
    assert contents(table) == contents(twin)
