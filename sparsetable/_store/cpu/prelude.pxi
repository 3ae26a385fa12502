# Everything that the kernels take from outside this folder's .pxi files.

cimport cython
cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from cpython.ref cimport Py_INCREF
from libc.float cimport DBL_MAX, FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, fabs, isfinite, nextafterf, sqrt
from libc.stdint cimport (
    INT16_MAX, INT32_MAX, INT64_MAX, UINT64_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t,
    uint16_t, uint32_t, uint64_t,
)
from libc.string cimport memcpy, memset

from sparsetable._store.cpu.buffer cimport HUGE_PAGE, Buffer, borrow, new_buffer
from sparsetable._store.cpu.intrinsics cimport (
    FLOAT16_LANES, VECTOR, add_16_bytes, add_32_bytes, add_vector, count_bits, decode_8, decode_16,
    divide_high, end_streams, float_at, keep_magnitudes, keep_order, lowest_bit, match_five,
    multiply_high, narrow_vector, prefetch, prefetch_far, prefetch_to_write, stream_line,
    sum_of_squares, widen_vector,
)
from sparsetable._store.cpu.recycle cimport Block, take_block
from sparsetable._store.cpu.threads cimport Task, release_gil, restore_gil, run, threads_for
from sparsetable._store.formulas cimport (
    adagrad_rate, adam, decayed, dither_bfloat16, dither_float16, first_value, float_of,
    from_bfloat16, from_float16, ftrl, mix, momentum, noise, normal_radius, normal_sine, open_unit,
    random_word, sgd, stream, to_bfloat16, to_float16, unmix,
)
from sparsetable._store.lock cimport Lock, acquire_all, release_all

import math
import secrets

import numpy as np

from sparsetable._store import base
from sparsetable._store.base import MAX_BATCH, MAX_ROWS, Gradient, absent_error

cnp.import_array()

cdef object new_tuple = tuple.__new__  # a NamedTuple's own constructor is Python
cdef object frombuffer = np.frombuffer


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, cnp.npy_intp* strides,
        void* data, int flags, void* parent,
    )


cdef extern from "<sys/random.h>" nogil:
    int getentropy(void* to, size_t size)
