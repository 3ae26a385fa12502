import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as some

import sparsetable as st


def taken(keys):
    table = st.SparseTable(1)
    table.set(keys, 0)
    return table.keys()[table.index(keys)].tolist()


@pytest.mark.parametrize(
    "keys",
    [
        (3, 1, 2),
        [np.int8(3), np.uint64(1), torch.tensor(2)],
        *(
            np.array([3, 1, 2], dtype)
            for dtype in ["i1", "u1", "i2", ">u2", "u4", ">i8", ">u8", "O"]
        ),
        np.array([2, 0, 1, 0, 3])[::-2],
        np.frombuffer(b"\0" + np.array([3, 1, 2]).tobytes(), np.int64, offset=1),
        np.ma.array([3, 1, 2]),
        *(pd.Series([3, 1, 2], dtype=d) for d in ["int32", "Int64", "category", "int64[pyarrow]"]),
        pd.Index([3, 1, 2]),
        pa.array([3, 1, 2]),
        pa.chunked_array([[3], [1, 2]]),
        pl.Series([3, 1, 2], dtype=pl.UInt32),
        torch.tensor([3, 1, 2], dtype=torch.int32),
    ],
    ids=lambda keys: f"{type(keys).__name__}-{getattr(keys, 'dtype', '')}",
)
def test_every_accepted_form_gives_the_same_keys(keys):
    assert taken(keys) == [3, 1, 2]
    assert st.hash_keys(keys).tolist() == st.hash_keys([3, 1, 2]).tolist()


def test_unsigned_keys_are_taken_by_their_bits():
    assert taken(2**64 - 1) == taken(np.uint64(2**64 - 1)) == -1
    assert taken([-5, 2**63 + 1]) == [-5, 1 - 2**63]
    assert taken([[-5], np.array([2**63 + 1], np.uint64)]) == [[-5], [1 - 2**63]]
    assert taken(range(2**63 - 1, 2**63 + 1)) == [2**63 - 1, -(2**63)]
    columns = {"a": np.array([-5]), "b": np.array([2**63 + 1], np.uint64)}
    for frame in pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns):
        assert taken(frame) == [[-5, 1 - 2**63]]


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (1.0, TypeError, "float.*dtype=.int64"),
        (np.array([1.0, 2.0]), TypeError, "float64"),
        (torch.tensor([1.0]), TypeError, "float32"),
        ([1, 2.5], TypeError, "2.5"),
        (True, TypeError, "bool"),
        ([1, True], TypeError, "bool"),
        (np.array([True]), TypeError, "bool.*mask"),
        ("12", TypeError, "hash_keys"),
        (b"12", TypeError, "hash_keys"),
        (np.array(["a"]), TypeError, "hash_keys"),
        (pd.Series(["a"]), TypeError, "hash_keys"),
        (None, TypeError, "null"),
        ([1, None], TypeError, "null"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "null"),
        (pd.Series([1, None], dtype="Int64"), TypeError, "null"),
        (pd.Series([1, None]), TypeError, "null"),
        (pa.array([1, None]), TypeError, "null"),
        (pa.chunked_array([pa.array([1, None, 3]).dictionary_encode()]), TypeError, "null"),
        (pl.Series([1, None]), TypeError, "null"),
        (np.array([1], "datetime64[ns]"), TypeError, "datetime"),
        (np.array([1], "timedelta64[ns]"), TypeError, "timedelta"),
        (slice(3), TypeError, "slice"),
        (2**64, OverflowError, "64 bits"),
        ([0, -(2**63) - 1], OverflowError, "64 bits"),
        ([[1, 2], [3]], ValueError, "rectangular"),
    ],
)
def test_other_things_are_refused_with_the_cause(keys, error, message):
    table = st.SparseTable(1)
    for call in table.has_key, table.__contains__, lambda keys: table.set(keys, 0):
        with pytest.raises(error, match=message):
            call(keys)
    assert len(table) == 0


@given(some.text() | some.from_regex(r"\A[-+ ]?[0-9]{1,22}\.?\Z"))
def test_text_is_xxh3_unless_it_is_an_integer(text):
    try:
        is_integer = str(int(text)) == text and -(2**63) <= int(text) < 2**64
    except ValueError:
        is_integer = False
    digest = xxhash.xxh3_64_intdigest(text.encode())
    assert (int(st.hash_keys(text)) % 2**64 != digest) == is_integer
    assert st.hash_keys(text, salt="s") == st.hash_keys(text.encode(), salt="s")


@pytest.mark.parametrize("salt", ["", "user", "item"])
def test_text_of_every_length_hashes_as_xxhash_does(salt):
    rng, seed = np.random.default_rng(0), xxhash.xxh3_64_intdigest(salt.encode()) if salt else 0
    texts = [rng.bytes(length) for length in range(300) for _ in range(20)]
    texts = [text for text in texts if not text.removeprefix(b"-").isdigit()]
    expected = [xxhash.xxh3_64_intdigest(text, seed) for text in texts]
    assert st.hash_keys(texts, salt=salt).view(np.uint64).tolist() == expected


@pytest.mark.parametrize(
    "value", [0, 7, -7, 2**63 - 1, 2**63, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, 10**30]
)
@pytest.mark.parametrize("salt", ["", "user"])
def test_an_integer_and_its_text_give_one_key(value, salt):
    forms = (
        [value],
        [str(value)],
        np.array([value]),
        np.array([str(value)]),
        pd.Series([str(value)]),
    )
    assert len({st.hash_keys(form, salt=salt).item() for form in forms}) == 1


def test_integers_never_collide_and_salts_keep_features_apart():
    ids = np.arange(200_000)
    assert len(np.unique([st.hash_keys(ids, salt=salt) for salt in ("", "a", "b")])) == 3 * len(ids)


@pytest.mark.parametrize(
    "column",
    [
        pa.chunked_array([pa.array(["5", None, "7"]).dictionary_encode()]),
        pd.array([5, None, 7], dtype="Int64"),
        pd.Categorical([5, None, 7]),
        pl.Series(["5", None, "7"], dtype=pl.Categorical),
    ],
    ids=type,
)
def test_a_null_in_any_column_gets_the_stand_in(column):
    assert st.hash_keys(column, null="?").tolist() == st.hash_keys([5, "?", 7]).tolist()


@pytest.mark.parametrize(
    "column",
    [
        lambda texts: pa.array(["skipped", *texts])[1:],
        lambda texts: pa.chunked_array([texts[:2], [], texts[2:]], pa.large_string()),
        lambda texts: pa.array(texts, pa.string_view()),
        lambda texts: pd.Series(texts, dtype="string[pyarrow]"),
        lambda texts: pd.Series(texts, dtype=object),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: pl.Series(texts, dtype=pl.String),
        lambda texts: pl.Series(texts, dtype=pl.Object),
    ],
)
@pytest.mark.parametrize("texts", [[], ["", ""], ["a", "", "-7", "Łódź", "a", "long" * 99]])
def test_a_column_of_text_hashes_as_a_list_does(column, texts):
    assert st.hash_keys(column(texts), salt="s").tolist() == st.hash_keys(texts, salt="s").tolist()


def test_a_category_that_no_value_has_is_not_hashed():
    column = pd.Categorical(["a"] * 3, categories=["a", 1.5])
    assert st.hash_keys(column).tolist() == st.hash_keys(["a"] * 3).tolist()


def test_each_column_has_its_own_salt_and_dtype():
    columns = {"id": [2**62 + 1, None], "city": ["Łódź", None], "n": [1, 2]}
    expected = [
        [st.hash_keys("?" if v[row] is None else v[row], salt=name) for name, v in columns.items()]
        for row in range(2)
    ]
    pandas = pd.DataFrame({name: pd.array(values) for name, values in columns.items()})
    for frame in (
        pandas,
        pl.DataFrame(columns),
        pa.table(columns),
        [*zip(*columns.values(), strict=True)],
    ):
        assert st.hash_keys(frame, salt=pandas.columns, null="?").tolist() == expected
        with pytest.raises(TypeError, match="null="):
            st.hash_keys(frame)
        with pytest.raises(ValueError, match=r"2 entries.*3 columns"):
            st.hash_keys(frame, salt=["a", "b"], null="?")


@pytest.mark.parametrize("values", [1.5, [True], np.array([1.0]), np.array([1], "datetime64[ns]")])
def test_hash_keys_refuses_what_has_no_one_spelling(values):
    with pytest.raises(TypeError, match="strings, bytes or integers"):
        st.hash_keys(values)


@pytest.mark.parametrize("buffer", [bytearray, memoryview, lambda text: memoryview(text * 2)[:3]])
def test_a_buffer_of_bytes_has_the_key_of_its_bytes(buffer):
    forms = [
        lambda text: text(b"abc"),
        lambda text: [text(b"abc"), text(b"123")],
        lambda text: ["x", 5, text(b"abc")],
        lambda text: (text(b"abc"), "x"),
        lambda text: [[text(b"abc"), text(b"def")], ["x", text(b"ghi")]],
        lambda text: pd.Series([text(b"abc"), text(b"def")]),
    ]
    for form in forms:
        assert st.hash_keys(form(buffer)).tolist() == st.hash_keys(form(bytes)).tolist()
    for salt in forms[:2]:
        salted = st.hash_keys([[1, 2]], salt=salt(buffer))
        assert salted.tolist() == st.hash_keys([[1, 2]], salt=salt(bytes)).tolist()
    for form in forms[:2]:
        with pytest.raises(TypeError, match="hash_keys"):
            taken(form(buffer))


def test_a_memoryview_of_integers_is_still_an_array():
    keys = np.array([3, 1, 2])
    assert st.hash_keys(memoryview(keys)).tolist() == st.hash_keys(keys).tolist()
    assert taken(memoryview(keys)) == [3, 1, 2]
