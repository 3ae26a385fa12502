import json
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import sparsetable as st
from tests.helpers import DTYPES, outside_data

UNKNOWN_TO_PADDLE = ["uint16", "uint32", "uint64"]
VALUE = np.arange(6, dtype=np.float32).reshape(2, 3)


def file_bytes(description=b"\x08\x05\x10\x02\x10\x03", count=2, height=10):
    """Rows 7 and 4, put together by hand from the format's description."""
    head = struct.pack("<IQqqqIi", 0, count, 7, 4, height, 0, len(description))
    return head + description + VALUE.tobytes()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read_bytes(data):
        path.write_bytes(data)
        return st.io.read_paddle(path)

    path = tmp_path_factory.mktemp("paddle") / "given.selectedrows"
    return read_bytes


@pytest.mark.parametrize(
    "name",
    [
        "duplicates_float32",
        "unsorted_float64",
        "rank3_int64",
        "wide_float16",
        "spare_capacity_float32",
    ],
)
def test_paddles_own_files_read_right_and_write_back(tmp_path, name):
    path = outside_data(f"paddle/{name}.selectedrows")
    expected = json.loads(outside_data("paddle/expected.json").read_text())[name]
    st.io.write_paddle(st.io.read_paddle(path), tmp_path / "again")
    for x in map(st.io.read_paddle, (path, tmp_path / "again")):
        assert (x.rows.tolist(), x.height) == (expected["rows"], expected["height"])
        assert (x.dtype, x.value.tolist()) == (expected["dtype"], expected["value"][: len(x)])
    if len(expected["rows"]) == expected["shape"][0]:
        assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_sizes_may_be_packed(read, tmp_path):
    st.io.write_paddle(read(file_bytes(b"\x08\x05\x12\x02\x02\x03")), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == file_bytes()


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d not in UNKNOWN_TO_PADDLE])
@pytest.mark.parametrize("rows", [[], [-5, 2**62, -5]])
def test_every_dtype_of_paddles_comes_back(tmp_path, dtype, rows):
    value = np.arange(len(rows) * 400).reshape(len(rows), 400).astype(dtype)[:, ::2]
    st.io.write_paddle(st.SelectedRows(rows, value), tmp_path / "x")
    x = st.io.read_paddle(tmp_path / "x")
    assert (x.rows.tolist(), x.height) == (rows, None)
    np.testing.assert_array_equal(x.value, value, strict=True)


def test_another_dtype_is_refused_before_the_file_is_touched(tmp_path):
    with pytest.raises(TypeError, match="uint32"):
        st.io.write_paddle(st.SelectedRows([1], np.ones(1, np.uint32)), tmp_path / "x")
    assert not (tmp_path / "x").exists()


def test_every_cut_names_the_file(read):
    for length in range(len(file_bytes())):
        with pytest.raises(ValueError, match=r"given\.selectedrows.*are left"):
            read(file_bytes()[:length])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (file_bytes(count=2**40), "rows should take"),
        (file_bytes(b"\x08\x05\x10\x02\x10\xff\xff\xff\xff\x7f"), "takes 274,877,906,936 bytes"),
        (file_bytes(b"\x08\x05\x10\x01\x10\x06"), r"2 rows.*\(1, 6\)"),
        (file_bytes(b"\x08\x05\x10" + b"\xff" * 9 + b"\x01"), "negative"),
        (file_bytes(b"\x08\x07\x10\x02\x10\x03"), "dtype 7"),
        (file_bytes(height=5), "7 is outside"),
        (file_bytes() + b"\0", "25 are left"),
        (b"\x80\x04" + file_bytes(), "version"),
    ],
)
def test_a_lie_is_named(read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data)


@settings(max_examples=1000)
@given(some.lists(some.tuples(some.integers(0, 55), some.integers(0, 3), some.binary(max_size=9))))
def test_any_damage_gives_rows_or_a_value_error_in_little_memory(read, edits):
    data = bytearray(file_bytes())
    for at, length, replacement in edits:
        data[at : at + length] = replacement
    tracemalloc.start()
    try:
        x = read(data)
        assert x.value.tobytes() in data
    except ValueError as error:
        assert "given.selectedrows" in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**20
