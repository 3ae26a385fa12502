"""Every form of a batch gives the same result, and a wrong one names its feature."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal

import sparsetable as st

IDS, LISTS = [5, 2**63 - 1, 5], [[1, -(2**63)], [], [7, 7, 1]]
FLAT, OFFSETS = [1, -(2**63), 7, 7, 1], [0, 2, 2, 5]


def jagged(names, values, weights=None, **parts):
    parts = {"keys": names, "values": torch.tensor(values), "weights_or_none": weights, **parts}
    return SimpleNamespace(**{name: (lambda part=part: part) for name, part in parts.items()})


@pytest.fixture
def tables():
    tables = {"id": st.EmbeddingTable(2, seed=0), "list": st.EmbeddingTable(3, seed=1)}
    return st.TableCollection(tables, {"list": st.Feature("list", "mean"), "id": "id"})


COLUMNS = {"extra": list("abc"), "id": IDS, "list": LISTS}
ARROW = pa.table(COLUMNS)
FORMS = {
    "lists": COLUMNS,
    "tuples": {"id": (IDS, [0, 1, 2, 3]), "list": (FLAT, OFFSETS, [2.0] * 5)},
    "arrays": {
        "id": np.array(IDS, np.uint64)[:, None],
        "list": (np.array(FLAT), np.int32(OFFSETS)),
    },
    "tensors": {"id": torch.tensor(IDS), "list": (torch.tensor(FLAT), torch.tensor(OFFSETS))},
    "nested": {
        "id": (np.array(IDS), None, np.ones(3)),
        "list": torch.nested.nested_tensor_from_jagged(torch.tensor(FLAT), torch.tensor(OFFSETS)),
    },
    "LoDTensor": {"id": IDS, "list": st.LoDTensor(np.array(FLAT)[:, None], [OFFSETS])},
    "pandas": pd.DataFrame(COLUMNS, index=[9, 9, 0]),
    "pandas from Arrow": ARROW.to_pandas(),
    "pandas over Arrow": ARROW.to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.DataFrame(COLUMNS),
    "Polars, sliced": pl.concat([pl.DataFrame(COLUMNS)] * 2, rechunk=False)[3:],
    "Arrow": ARROW,
    "Arrow, in chunks": pa.concat_tables([ARROW, ARROW.slice(0, 1), ARROW.slice(1)]).slice(3),
    "Arrow batch": ARROW.to_batches()[0],
    "offsets": jagged(
        ["id", "extra", "list"], [*IDS, 0, *FLAT], offsets=[0, 1, 2, 3, 3, 4, 4, 6, 6, 9]
    ),
    "lengths": jagged(["list", "id"], FLAT + IDS, lengths=torch.tensor([2, 0, 3, 1, 1, 1]).int()),
}


@pytest.mark.parametrize("batch", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_rows(tables, batch):
    expected = tables["list"].pool(FLAT, OFFSETS, mode="mean"), tables["id"][IDS]
    assert_array_equal(tables.pool(batch), np.concatenate(expected, axis=1))


def test_an_array_has_a_column_for_each_feature():
    one = st.EmbeddingTable(2)
    tables = st.TableCollection(
        {"a": one, "b": st.EmbeddingTable(1)}, {"x": "a", "y": "b", "z": "a"}
    )
    keys = np.arange(12).reshape(4, 3)
    expected = np.concatenate([one[keys[:, 0]], tables["b"][keys[:, 1]], one[keys[:, 2]]], axis=1)
    for batch in keys, keys.tolist(), torch.from_numpy(keys).int(), np.asfortranarray(keys):
        assert_array_equal(tables.pool(batch), expected)


BIG = 2**63 - 1
FAULTS = [
    ({"id": IDS}, KeyError, "lacks the feature 'list'"),
    (pd.DataFrame({"list": LISTS}), KeyError, "lacks the feature 'id'"),
    (jagged(["id"], IDS, offsets=[0, 1, 2, 3]), KeyError, "lacks the feature 'list'"),
    ({"id": IDS[:2], "list": LISTS}, ValueError, "'id' has 2 samples, but 'list' has 3"),
    ({"id": [1.5] * 3, "list": LISTS}, TypeError, "feature 'id'.*must be integers"),
    ({"id": list("abc"), "list": LISTS}, TypeError, "feature 'id'.*hash_keys"),
    ({"id": 5, "list": LISTS}, ValueError, r"feature 'id'.*\(samples,\)"),
    ({"id": tuple(range(4)), "list": LISTS}, ValueError, "feature 'id'.*a tuple must be"),
    (pa.table({"id": IDS, "list": [[1], None, []]}), TypeError, "feature 'list'.*row 1 is null"),
    (pl.DataFrame({"id": IDS, "list": [[1], [None], []]}), TypeError, "feature 'list'.*null"),
    ({"id": IDS, "list": (FLAT, [0, 2, 2, 4])}, ValueError, r"'list'.*end at len\(keys\), 5"),
    ({"id": IDS, "list": (FLAT, [1, 2, 2, 5])}, ValueError, "'list'.*start at 0"),
    (
        {"id": IDS, "list": (FLAT, [0, 3, 2, 5])},
        ValueError,
        "'list' of the table 'list'.*never fall",
    ),
    ({"id": IDS, "list": (FLAT, [0, BIG, -BIG, 5])}, ValueError, "'list'.*never fall"),
    ({"id": IDS, "list": (FLAT, [0.0, 2, 2, 5])}, ValueError, "'list'.*offsets must be integers"),
    ({"id": IDS, "list": (FLAT, OFFSETS, [1])}, ValueError, "'list'.*weights must have shape"),
    (jagged(["list", "id"], FLAT, offsets=[0, 9, 5]), ValueError, "never fall"),
    (jagged(["list", "id"], FLAT, lengths=[1, 2, 2]), ValueError, "3 bags do not divide"),
    (jagged(["list", "id", "id"], FLAT, lengths=[1, 2, 2]), ValueError, "'id' twice"),
    (jagged(["list", "id"], FLAT, lengths=[], variable_stride_per_key=True), ValueError, "stride"),
    (np.zeros((3, 3), int), ValueError, r"shape \(samples, 2\)"),
]


@pytest.mark.parametrize(("batch", "error", "message"), FAULTS, ids=lambda x: str(x)[:20])
def test_a_wrong_batch_is_refused(tables, batch, error, message):
    with pytest.raises(error, match=message):
        tables.pool(batch)


def test_a_wrong_collection_is_refused():
    table = st.EmbeddingTable(2)
    for arguments, error, message in [
        (([table],), TypeError, "must be a dict"),
        (({"a": 2},), TypeError, "table 'a' must be a SparseTable"),
        (({"a": st.SparseTable(2, dtype="int8")},), TypeError, "'a' holds int8"),
        (({"a": table, "b": table},), ValueError, "'a' and 'b' are one table"),
        (({"a": table}, {"f": "b"}), ValueError, "'f' names the table 'b'"),
        (({"a": table}, {"f": 3}), TypeError, "feature 'f' must be a Feature"),
    ]:
        with pytest.raises(error, match=message):
            st.TableCollection(*arguments)
    with pytest.raises(ValueError, match="mode must be one of"):
        st.Feature("a", mode="min")
    with pytest.raises(ValueError, match=r"feature 'f' of the table 'a'.*not with 'max'"):
        st.TableCollection({"a": table}, {"f": st.Feature("a", "max")}).pool(
            {"f": ([1], [0, 1], [1])}
        )


WORDS = [["a", "é"], [], ["12", "a", "b"]]


@pytest.mark.parametrize(
    "column",
    [
        WORDS,
        pd.Series(WORDS),
        pd.Series(["a é", "", "12 a b"]).str.split(),
        pd.Series(WORDS, dtype=pd.ArrowDtype(pa.list_(pa.string()))),
        pa.table({"x": WORDS}).to_pandas()["x"],
        pl.Series(WORDS),
        pa.array([["z"], *WORDS])[1:],
        pa.chunked_array([WORDS[:1], WORDS[1:]], pa.large_list(pa.large_string())),
    ],
    ids=lambda column: type(column).__name__,
)
def test_a_column_of_lists_is_hashed_into_a_lod_tensor(column):
    hashed = st.hash_keys(column, salt="s")
    assert hashed.lod == [[0, 2, 2, 5]]
    assert_array_equal(hashed.data, st.hash_keys(["a", "é", 12, "a", "b"], salt="s"))


@pytest.mark.parametrize("kind", [pd.Series, pl.Series, pa.array])
def test_a_null_list_is_refused_or_stands_for_one_key(kind):
    column = kind([None, ["a", None], None, []])
    with pytest.raises(TypeError, match="has a null"):
        st.hash_keys(column)
    hashed = st.hash_keys(column, null="?")
    assert hashed.lod == [[0, 1, 3, 4, 4]]
    assert_array_equal(hashed.data, st.hash_keys(["?", "a", "?", "?"]))


def test_the_kind_of_a_columns_result_does_not_depend_on_its_lengths():
    assert st.hash_keys(pd.Series([["a"], ["b"]])).lod == [[0, 1, 2]]
    assert st.hash_keys(pa.array([[], []], pa.list_(pa.string()))).lod == [[0, 0, 0]]
    assert st.hash_keys([["a"], ["b"]]).shape == (2, 1)
    with pytest.raises(TypeError, match="only by itself"):
        st.hash_keys(pd.DataFrame({"x": WORDS}))


def test_a_frame_with_two_columns_of_one_name_is_refused_if_that_is_a_feature():
    tables = st.TableCollection({"a": st.EmbeddingTable(2)})
    with pytest.raises(ValueError, match="the feature 'a' twice"):
        tables.pool(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    pooled = tables.pool(pd.DataFrame([[1, 2, 3]], columns=["b", "a", "b"]))
    assert np.array_equal(pooled, tables["a"].lookup([2]))
