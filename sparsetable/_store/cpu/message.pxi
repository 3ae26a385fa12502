# Arrays as the bytes of one message, and back.
#
# A message has a count, a header for each array, and then their data at multiples of 8 bytes.
#
# Uses: arrays


cdef struct ArrayHeader:
    int64_t type_number, rows, width  # the width is -1 if the array is flat


cdef inline Py_ssize_t round_to_words(Py_ssize_t size) noexcept:
    return (size + 7) // 8 * 8


def message_size(arrays):
    cdef Py_ssize_t size = 8
    cdef cnp.ndarray array
    for array in arrays:
        size += sizeof(ArrayHeader) + round_to_words(cnp.PyArray_NBYTES(array))
    return size


def pack_arrays(arrays, cnp.ndarray out not None):
    """Fill the bytes `out`, with zeros after the message. Arrays have NumPy's own dtypes."""
    if message_size(arrays) > cnp.PyArray_NBYTES(out):
        raise ValueError("the message does not fit")
    cdef ArrayHeader* entry = <ArrayHeader*>(integers_of(out) + 1)
    cdef char* at = <char*>(entry + <Py_ssize_t>len(arrays))
    cdef cnp.ndarray array
    cdef Py_ssize_t axis, size
    integers_of(out)[0] = len(arrays)
    for array in arrays:
        array, size = cnp.PyArray_GETCONTIGUOUS(array), cnp.PyArray_NBYTES(array)
        entry.type_number, entry.rows = cnp.PyArray_TYPE(array), len(array)
        entry.width = 1 if cnp.PyArray_NDIM(array) > 1 else -1
        for axis in range(1, cnp.PyArray_NDIM(array)):
            entry.width *= cnp.PyArray_DIM(array, axis)
        memcpy(at, data_of(array), size)
        memset(at + size, 0, round_to_words(size) - size)
        entry, at = entry + 1, at + round_to_words(size)
    memset(at, 0, cnp.PyArray_BYTES(out) + cnp.PyArray_NBYTES(out) - at)


def unpack_arrays(cnp.ndarray message not None):
    """Views of the arrays that `pack_arrays` wrote, with their rows flat."""
    cdef Py_ssize_t i, count = integers_of(message)[0]
    cdef const ArrayHeader* entry = <ArrayHeader*>(integers_of(message) + 1)
    cdef char* at = <char*>(entry + count)
    cdef cnp.ndarray array
    cdef list arrays = []
    for i in range(count):
        dtype = cnp.PyArray_DescrFromType(entry[i].type_number)
        array = view_of(message, at, entry[i].rows, entry[i].width, dtype)
        arrays.append(array)
        at += round_to_words(cnp.PyArray_NBYTES(array))
    return arrays
