"""The loops over keys and values that visit one Python object at a time."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLongMask
from cpython.memoryview cimport PyMemoryView_Check
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport UINT64_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from sparsetable._store.cpu.intrinsics cimport prefetch
from sparsetable._store.formulas cimport mix

import numpy as np
from xxhash import xxh3_64_intdigest

include "_xxh3.pxi"

cnp.import_array()

cdef int MAX_AXES = 64
cdef object NOT_INTEGERS = (bool, np.timedelta64), xxh3 = xxh3_64_intdigest


def are_keys(keys):
    """Whether `keys` is an array that a kernel can take as it is."""
    return (
        type(keys) is cnp.ndarray
        and cnp.PyArray_TYPE(keys) == cnp.NPY_INT64
        and cnp.PyArray_ISCARRAY_RO(keys)
    )


def are_below(cnp.ndarray keys not None, uint64_t height):
    """Whether such an array has only keys in [0, height)."""
    cdef const uint64_t* key = <uint64_t*>cnp.PyArray_DATA(keys)
    cdef uint64_t signs = 0
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(keys)):
        signs |= key[i] | height - 1 - key[i]
    return not signs >> 63


def copy_offsets(cnp.ndarray given not None, int64_t end, bint has_last):
    """A copy of flat keys, with `end` after them unless `has_last`, and whether it is in order.

    That is, whether it goes from 0 to `end` and never falls.
    """
    cdef cnp.npy_intp i, n = cnp.PyArray_SIZE(given), size = n + (not has_last)
    cdef cnp.ndarray copy = cnp.PyArray_SimpleNew(1, &size, cnp.NPY_INT64)
    cdef uint64_t* offsets = <uint64_t*>cnp.PyArray_DATA(copy)
    cdef uint64_t signs = 0
    memcpy(offsets, cnp.PyArray_DATA(given), 8 * n)
    if not has_last:
        offsets[n] = end
    for i in range(1, size):
        signs |= offsets[i] | offsets[i] - offsets[i - 1]
    return copy, size > 0 and not (signs >> 63 or offsets[0] or offsets[size - 1] != <uint64_t>end)


cdef inline bint fits(integer, uint64_t* bits) except -1:
    """Take a Python int in [-2**63, 2**64) by its bits."""
    cdef int overflow
    bits[0] = PyLong_AsLongLongAndOverflow(integer, &overflow)
    if overflow > 0 and integer <= UINT64_MAX:
        bits[0] = integer
        return True
    return not overflow


cdef object as_int(value):
    """`value` as a Python int, or None if it is no integer."""
    if type(value) is int:
        return value
    if isinstance(value, NOT_INTEGERS):
        return None
    if isinstance(value, (int, np.integer)):
        return int(value)
    if hasattr(value, "__index__") and getattr(value, "ndim", None) == 0:  # an array or tensor
        return as_int(value.item())
    return None


def from_objects(list values, int64_t[::1] keys):
    """Fill `keys`. Returns the position of the first value that is no 64-bit integer, or -1."""
    cdef Py_ssize_t i
    for i in range(keys.shape[0]):
        integer = as_int(values[i]) if i < len(values) else None
        if integer is None or not fits(integer, <uint64_t*>&keys[i]):
            return i
    return -1


cdef inline bint is_byte_buffer(value) except -1:
    if PyMemoryView_Check(value):
        return value.ndim == 1 and value.format in ("B", "c")
    return isinstance(value, bytearray)


def buffers_as_bytes(values):
    """`values`, with bytes for each bytearray or memoryview that NumPy would take for an axis."""
    cdef int depth = 0
    first = values
    while isinstance(first, (list, tuple)) and first and depth < MAX_AXES:
        first, depth = first[0], depth + 1
    # NumPy looks no deeper than the first scalar, so the lists at that depth need no search.
    is_scalar = not (is_byte_buffer(first) or isinstance(first, cnp.ndarray))
    return with_bytes(values, depth - is_scalar)


cdef object with_bytes(values, int depth):
    if depth > 0 and isinstance(values, (list, tuple)):
        return [with_bytes(value, depth - 1) for value in values]
    return bytes(values) if is_byte_buffer(values) else values


cpdef bint is_masked(values, int depth) except -1:
    """Whether an array, or one within `depth` levels of lists, has masked elements."""
    if depth and isinstance(values, (list, tuple)):
        for value in values:
            if type(value) is not float and is_masked(value, depth - 1):
                return True
    is_subclass = isinstance(values, cnp.ndarray) and type(values) is not cnp.ndarray
    return is_subclass and np.ma.is_masked(values)


cdef inline uint64_t hash_integer(uint64_t bits, uint64_t salt) noexcept nogil:
    return mix(bits + salt + 0x9E3779B97F4A7C15ULL)


cdef inline bint is_decimal(const char* text, Py_ssize_t length, uint64_t* bits) noexcept:
    """Whether `text` is exactly what str() gives for an integer in [-2**63, 2**64)."""
    cdef bint negative = length > 1 and text[0] == b"-"
    cdef uint64_t digit, value = 0
    cdef Py_ssize_t i
    if not 0 < length <= 20 or (length > 1 and text[negative] == b"0"):
        return False
    for i in range(negative, length):
        digit = <unsigned char>text[i] - <uint64_t>48
        if digit > 9 or (i == 19 and value > (UINT64_MAX - digit) // 10):
            return False
        value = value * 10 + digit
    bits[0] = -value if negative else value
    return not negative or value <= <uint64_t>1 << 63


@cython.final
cdef class Hasher:
    """Lends xxhash one long text after another as a buffer, which saves making bytes of each."""

    cdef const char* text
    cdef Py_ssize_t length
    cdef uint64_t salt
    cdef object seed

    def __cinit__(self, salt):
        self.salt = self.seed = salt

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.text, self.length, True, flags)

    cdef inline uint64_t hash(self, value) except? 0:
        if isinstance(value, str):
            self.text = PyUnicode_AsUTF8AndSize(value, &self.length)
        else:
            self.text, self.length = PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value)
        return self.hash_text()

    cdef inline uint64_t hash_text(self) except? 0:
        cdef uint64_t bits
        if is_decimal(self.text, self.length, &bits):
            return hash_integer(bits, self.salt)
        if self.length <= LONGEST_SHORT:
            return short_xxh3(<const uint8_t*>self.text, self.length, self.salt)
        return PyLong_AsUnsignedLongLongMask(xxh3(self, self.seed))


def hash_integers(const int64_t[::1] values, uint64_t salt, int64_t[::1] keys):
    cdef Py_ssize_t i
    with nogil:
        for i in range(keys.shape[0]):
            keys[i] = hash_integer(values[i], salt)


def hash_slices(
    const uint8_t[::1] data, const int64_t[::1] offsets, uint64_t salt, int64_t[::1] keys
):
    """keys[i] = the key of data[offsets[i]:offsets[i + 1]]"""
    cdef Py_ssize_t i, start, stop
    cdef Hasher hasher = Hasher(salt)
    cdef const char* base = <const char*>&data[0] if data.shape[0] else <const char*>NULL
    for i in range(min(len(keys), len(offsets) - 1)):
        start, stop = offsets[i], offsets[i + 1]
        if not 0 <= start <= stop <= len(data):
            raise ValueError(f"the column is damaged: text {i} lies outside its buffer")
        hasher.text, hasher.length = base + start, stop - start
        keys[i] = hasher.hash_text()


def hash_objects(cnp.ndarray values, uint64_t salt, int64_t[::1] keys):
    """Fill `keys` from a contiguous object array. Returns the positions that it could not hash."""
    cdef PyObject** objects = <PyObject**>cnp.PyArray_DATA(values)
    cdef Py_ssize_t i, n = keys.shape[0]
    cdef uint64_t bits
    cdef list others = []
    cdef Hasher hasher = Hasher(salt)
    for i in range(n):
        prefetch(objects[min(i + 8, n - 1)])
        value = <object>objects[i]
        if isinstance(value, (str, bytes)):
            keys[i] = hasher.hash(value)
        elif is_byte_buffer(value):
            keys[i] = hasher.hash(bytes(value))
        elif (integer := as_int(value)) is None:
            others.append(i)
        elif fits(integer, &bits):
            keys[i] = hash_integer(bits, salt)
        else:
            keys[i] = hasher.hash(str(integer))
    return others
