"""First values and hashed keys are part of the stored format. The pinned numbers never change."""

import numpy as np
import pytest
import xxhash
from scipy import stats

import sparsetable as st

NORMAL, UNIFORM = st.init.Normal(0.5, 2), st.init.Uniform(-1, 3)


def first_values(init, keys, width, seed=0, dtype="float32"):
    return st.EmbeddingTable(width, init=init, seed=seed, dtype=dtype)[keys]


@pytest.mark.parametrize(
    ("init", "bits", "digest"),
    [
        (
            NORMAL,
            [3225292002, 1061996511, 3204756510, 3198055012, 1068871780, 1037725872],
            "9a8bd2f2df003e33",
        ),
        (
            UNIFORM,
            [3212527540, 3195293424, 1060936412, 1076381069, 1075604981, 1066226402],
            "d19505a9130f7aca",
        ),
    ],
)
def test_first_values_are_pinned(init, bits, digest):
    assert first_values(init, [0, -1, 2**63 - 1], 2, seed=7).view("u4").ravel().tolist() == bits
    many = first_values(init, np.arange(-5000, 5000), 100, seed=2**64 - 1)
    assert xxhash.xxh3_64_hexdigest(many) == digest


def test_hashed_keys_are_pinned():
    values = [0, -1, "a", "Łódź"]
    assert st.hash_keys(values).tolist() == [
        5627194300713089401,
        -620884082152133292,
        -1817709641818812897,
        167602998407750358,
    ]
    assert st.hash_keys(values, salt="user").tolist() == [
        -1112208590124637143,
        -4064602446684539378,
        6840845366835451021,
        8684704139572673611,
    ]


@pytest.mark.parametrize(
    ("init", "law"), [(NORMAL, stats.norm(0.5, 2)), (UNIFORM, stats.uniform(-1, 4))]
)
@pytest.mark.parametrize("shift", [0, 45])
def test_first_values_follow_their_law_independently(init, law, shift):
    keys = np.arange(200_000) << shift
    values, next_seed = first_values(init, keys, 4), first_values(init, keys, 4, seed=1)
    assert stats.kstest(values.ravel(), law.cdf).pvalue > 0.001
    neighbours = np.hstack([values[:-1], values[1:], next_seed[:-1], next_seed[1:]])
    for series in neighbours, (neighbours - law.mean()) ** 2:
        assert abs(np.corrcoef(series.T) - np.eye(16)).max() < 0.01


@pytest.mark.parametrize("init", [NORMAL, UNIFORM, st.init.Constant(0.1)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_other_dtypes_round_the_same_values(init, dtype):
    double, single, half = (
        first_values(init, np.arange(99), 300, dtype=d) for d in ("float64", "float32", dtype)
    )
    assert np.array_equal(double.astype("float32"), single)
    assert np.array_equal(single.astype(dtype).astype("float32"), half)
