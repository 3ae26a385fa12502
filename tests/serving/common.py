import numpy as np
import pytest

import sparsetable as st
from tests.helpers import EDGE_KEYS

LEVELS = {"qint8": 255, "qint4": 15}
each_quantization = pytest.mark.parametrize("dtype", LEVELS)


def random_table(width, rows=300, **settings):
    """It has the extreme keys, and rows of many magnitudes."""
    rng = np.random.default_rng(0)
    table = st.EmbeddingTable(width, seed=1, **settings)
    keys = np.concatenate([EDGE_KEYS, rng.integers(-(2**63), 2**63, rows)])
    sizes = 10 ** rng.uniform(-2, 2, (len(keys), *[1] * len(table.row_shape)))
    table.set(keys, sizes * rng.normal(0.5, 1, (len(keys), *table.row_shape)))
    return table


def rows_of(table):
    """Equal means the same keys and the same bits."""
    keys = np.sort(table.keys())
    return str(table.dtype), keys.tobytes(), table[keys].tobytes()
