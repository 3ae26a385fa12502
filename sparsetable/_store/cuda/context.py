"""What CuPy keeps for each thread, set for one call: its GPU, its allocator and its stream."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import cupy

from sparsetable._store import interop


@contextmanager
def on_gpu(number: int) -> Iterator[None]:
    """Choosing a GPU makes a context of about 500 MiB there, so this returns only to one in use."""
    before = cupy.cuda.runtime.getDevice()
    cupy.cuda.runtime.setDevice(number)
    try:
        yield
    finally:
        if before != number and _has_context(before):
            cupy.cuda.runtime.setDevice(before)


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _has_context(number: int) -> bool:
    """CuPy has no call for this. If the driver does not say, there may be one."""
    device, flags, is_active = ctypes.c_int(number), ctypes.c_uint(), ctypes.c_int(1)
    _driver().cuDeviceGet(ctypes.pointer(device), number)
    _driver().cuDevicePrimaryCtxGetState(device, ctypes.pointer(flags), ctypes.pointer(is_active))
    return bool(is_active.value)


class _Retrying(NamedTuple):
    allocate: Callable[[int], Any]

    def __call__(self, nbytes: int) -> Any:
        try:
            return self.allocate(nbytes)
        except MemoryError:
            if not interop.release_gpu_memory():
                raise
        return self.allocate(nbytes)


def retrying_allocations() -> AbstractContextManager[Any]:
    """The caller's allocator, which tries again once torch has given back what it only caches."""
    if isinstance(allocator := cupy.cuda.get_allocator(), _Retrying):
        return nullcontext()
    return cupy.cuda.using_allocator(_Retrying(allocator))  # type: ignore[no-any-return]


@contextmanager
def on_stream(device: str, stream: Any) -> Iterator[None]:
    """On another library's `stream`; or with None, on CuPy's and in order with torch's."""
    ours = cupy.cuda.get_current_stream()
    theirs = interop.current_stream(device) if stream is None else stream
    theirs = None if theirs is None else cupy.cuda.Stream.from_external(theirs)
    if theirs is None or theirs.ptr == ours.ptr:
        yield
    elif stream is not None:
        try:
            with theirs:
                yield
        finally:
            ours.use()  # `with` goes back to the last `with`, and forgets a `use()` since
    else:  # the caller may mean either, and each library reuses memory in its own order
        ours.wait_event(theirs.record())
        try:
            yield
        finally:
            theirs.wait_event(ours.record())
