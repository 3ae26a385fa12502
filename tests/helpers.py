"""What tests in several files need."""

import subprocess
import sys
import textwrap
from os import environ
from pathlib import Path

import numpy as np
import pytest

import sparsetable as st
from sparsetable._backend.local import LocalBackend

ROOT = Path(__file__).parent.parent
EDGE_KEYS = [0, -1, -2, 1, 2**63 - 1, -(2**63), 2**32, -(2**32)]
FLOAT_DTYPES = ["float16", "bfloat16", "float32", "float64"]
DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *FLOAT_DTYPES,
    "complex64",
    "complex128",
]
OPTIMIZERS = [
    st.optim.SGD(0.1),
    st.optim.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    st.optim.Adagrad(0.1, initial_accumulator_value=0.1, weight_decay=0.01),
    st.optim.RowwiseAdagrad(0.1),
    st.optim.Adam(0.01),
    st.optim.AdamW(0.01),
    st.optim.FTRL(0.1, l1=0.05, l2=0.1),
]
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda o: type(o).__name__)


def outside_data(name):
    """A file that is not ours to ship, from ../shared/data or the folder in SPARSETABLE_DATA."""
    path = Path(environ.get("SPARSETABLE_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"needs {name}, in the folder that SPARSETABLE_DATA names")
    return path


def is_undivided(table):
    return isinstance(table._backend, LocalBackend)


def contents(table):
    """All that a table holds for its rows, as bytes in order of key: equal means same bits."""
    keys = np.sort(table.keys())
    columns = {"keys": keys, "rows": table[keys]}
    if isinstance(table, st.EmbeddingTable):
        last_step, count = table.usage(keys)
        columns |= table.state(keys)
        columns |= {"step": np.array(table.step), "last_step": last_step, "count": count}
    return {name: np.asarray(column).tobytes() for name, column in columns.items()}


def train(table, steps, seed=0, keys=200, batch=64):
    """Steps that depend on the seed and their own number alone, so a run can be split anywhere."""
    for step in range(steps) if isinstance(steps, int) else steps:
        rng = np.random.default_rng([seed, step])
        batch_keys = (rng.zipf(1.2, batch) % keys - keys // 2) * 1_000_003
        table.update(batch_keys, rng.standard_normal((batch, *table.row_shape), np.float32))
    return table


def run_python(code, **variables):
    """Run code in a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**environ, **variables},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
