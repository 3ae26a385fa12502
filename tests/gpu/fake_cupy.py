"""A stand-in for CuPy, on NumPy, whose RawModule compiles the real kernels for the CPU.

It is at least as strict as CuPy. A name or keyword must exist in the installed CuPy; host arrays
do not mix with its own; work on an array needs that array's device to be current; fresh memory is
garbage. `MACHINE` counts what a real GPU would show only as time or as a lack of memory.
"""

import ctypes
import inspect
import operator
import os
import re
import subprocess
import tempfile
import threading
import weakref
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import cupy as real
import numpy as np

__version__ = real.__version__
_VIEWS = {"view", "reshape", "broadcast_to", "split", "byte_bounds"}
_WAITS = {"get", "item", "tolist", "flatnonzero", "nonzero", "bincount"}


class Machine:
    def __init__(self):
        self.waits = 0  # times that the host waited for the GPU
        self.contexts = {0}  # the devices that have one
        self.buffers = {}

    def note(self, array):
        """Allocate `array`'s memory, if it is new."""
        while isinstance(array.base, np.ndarray):
            array = array.base
        if id(array) not in self.buffers and array.size and array.flags.owndata:
            self.buffers[id(array)] = _current.allocator(array.nbytes)
            weakref.finalize(array, self.buffers.pop, id(array))

    def wait(self, after=None):
        """Until the work in `after` is done, or else the current stream's."""
        self.waits += 1
        for work in list(_current.stream.after if after is None else after):
            work.is_held = False


class MemoryPool:
    def __init__(self):
        self._used = 0

    def malloc(self, nbytes):
        self._used += nbytes
        weakref.finalize(memory := Work(), self._free, nbytes)
        return memory

    def _free(self, nbytes):
        self._used -= nbytes

    def used_bytes(self):
        return self._used

    def free_bytes(self):
        return -self._used

    def free_all_blocks(self):
        pass


class Work:
    is_held = False


MACHINE, _POOL = Machine(), MemoryPool()


# ---- Arrays


def _unwrap(value, devices):
    if isinstance(value, ndarray):
        devices.add(value.device.id)
        return value.host
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with the device's")
    if type(value) in (list, tuple):
        return type(value)(_unwrap(part, devices) for part in value)
    return value


def _wrap(value, device):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value), device)
    if type(value) in (list, tuple):
        return type(value)(_wrap(part, device) for part in value)
    return value


def _call(function, args, kwargs=None, is_view=False):
    devices = set() if is_view else {_current.device}
    args, kwargs = _unwrap(args, devices), kwargs or {}
    kwargs = {name: _unwrap(value, devices) for name, value in kwargs.items()}
    assert len(devices) == 1, f"{function} works on an array whose device is not current"
    with np.errstate(all="ignore"):
        return _wrap(function(*args, **kwargs), devices.pop())


@cache
def _keywords(function):
    try:
        return set(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # compiled: the docstring begins with the signature
        return set(re.findall(r"(\w+)=", function.__doc__.strip().splitlines()[0]))


def _like(original, name, function):
    """`function`, with no keyword that CuPy's `original` lacks."""

    def call(*args, **kwargs):
        assert kwargs.keys() <= _keywords(original), f"CuPy's {name} does not take {list(kwargs)}"
        if name in _WAITS:
            MACHINE.wait()
        is_view = name in _VIEWS and (name != "reshape" or args[0].flags.c_contiguous)
        is_same = name == "astype" and not kwargs.get("copy", True) and args[0].dtype == args[1]
        return _call(function, args, kwargs, is_view or (is_same and "order" not in kwargs))

    return call


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = __hash__ = None

    def __init__(self, host, device):
        MACHINE.note(host)
        self.host, self.device = host, SimpleNamespace(id=device)

    def __getattr__(self, name):
        original = getattr(real.ndarray, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(original):
            return _wrap(getattr(self.host, name), self.device.id)
        return partial(_like(original, name, getattr(np.ndarray, name)), self)

    @property
    def flags(self):
        flags = self.host.flags
        return real._core.flags.Flags(flags.c_contiguous, flags.f_contiguous, flags.owndata)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data)

    def get(self):
        MACHINE.wait()
        return self.host.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack__(self, *, stream=None, **options):
        """The capsule says that it is of the CPU, so that torch can take it."""
        if stream is None:
            raise BufferError("nothing on the host can read this device")
        _STREAMS[0 if stream == 1 else stream].wait_event(_current.stream.record())
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __reduce__(self):
        return asarray, (self.get(),)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __format__(self, spec):
        return format(self.get(), spec)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, ndarray)]
        if any(part.dtype == bool for part in arrays):
            MACHINE.wait()
        index = parts if ... in [p for p in parts if p is ...] else (*parts, ...)  # a 0-d view
        return _call(operator.getitem, (self, index), is_view=not arrays)

    def __setitem__(self, index, value):
        if isinstance(index, ndarray) and index.dtype == bool and isinstance(value, ndarray):
            MACHINE.wait()
        if isinstance(index, ndarray) and index.dtype != bool and isinstance(value, ndarray):
            assert len(np.unique(index.host)) == index.size, "which of these wins is undefined"
        _call(operator.setitem, (self, index, value))


def _operator(name):
    return lambda *args: _call(getattr(np.ndarray, name), args)


for _name in "add sub mul truediv floordiv mod lshift rshift and or xor".split():  # noqa: SIM905
    for _side in "", "r", "i":
        setattr(ndarray, f"__{_side}{_name}__", _operator(f"__{_side}{_name}__"))
for _name in "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert":
    setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))
for _kind in bool, int, float:
    setattr(ndarray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.get()))


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    function = np.lib.array_utils.byte_bounds if name == "byte_bounds" else getattr(np, name)
    return _like(getattr(real, name), name, function)


def empty(shape, dtype):
    host = np.empty(shape, dtype)
    if host.nbytes < 1 << 24:
        host.reshape(-1).view(np.uint8)[:] = 0xA5
    return ndarray(host, _current.device)


def asarray(host, dtype=None, order=None):
    host = np.array(host, dtype, order=order or "K")
    return ndarray(host.astype(host.dtype.newbyteorder("="), copy=False), _current.device)


array = asarray


def append(array, value):
    return _call(np.append, (array, value))


def from_dlpack(foreign):
    capsule = foreign
    if hasattr(foreign, "__dlpack_device__"):
        capsule = foreign.__dlpack__(stream=_current.stream.ptr or 1)
    owner = SimpleNamespace(__dlpack__=lambda **_: capsule)
    borrowed = np.from_dlpack(owner)
    # NumPy takes a capsule without a version as read-only, and CuPy does not.
    layout = {**borrowed.__array_interface__, "data": (borrowed.ctypes.data, False)}
    host = np.asarray(SimpleNamespace(__array_interface__=layout, owner=borrowed))
    return ndarray(host, _current.device)


def get_default_memory_pool():
    return _POOL


@contextmanager
def using_allocator(allocator):
    before, _current.allocator = _current.allocator, allocator
    try:
        yield
    finally:
        _current.allocator = before


# ---- Devices and streams. Work runs at once; a stream knows what work it has waited for.


def set_device(number):
    MACHINE.contexts.add(number)
    _current.device = number


class Device:
    def __init__(self, number):
        self.id = number

    def __enter__(self):
        self._before = _current.device
        set_device(self.id)

    def __exit__(self, *_):
        set_device(self._before)


def _context_state(device, flags, is_active):
    is_active[0] = device.value in MACHINE.contexts


DRIVER = SimpleNamespace(
    cuDeviceGet=lambda device, number: operator.setitem(device, 0, number),
    cuDevicePrimaryCtxGetState=_context_state,
)


class Event:
    def __init__(self, disable_timing=False):
        self.after = set()

    @property
    def done(self):
        return not any(work.is_held for work in self.after)

    def synchronize(self):
        MACHINE.wait(self.after)


_STREAMS = weakref.WeakValueDictionary()


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = id(self) if ptr is None else ptr
        self.after = set()  # the held work that comes before this stream's next
        _STREAMS[self.ptr] = self

    def __enter__(self):
        _current.streams.append(self)
        return self.use()

    def __exit__(self, *_):
        _current.streams.pop()
        _current.streams[-1].use()  # as CuPy does, whatever was current before

    def use(self):
        _current.stream = self
        return self

    @staticmethod
    def from_external(stream):
        return _STREAMS[stream.__cuda_stream__()[1]]

    def hold(self):
        """Add work that is not done until the host waits for it. CuPy has no such method."""
        (work := Work()).is_held = True
        self.after = {work, *(earlier for earlier in self.after if earlier.is_held)}

    def record(self, event=None):
        event = event or Event()
        event.after = self.after
        return event

    def wait_event(self, event):
        self.after = {work for work in self.after | event.after if work.is_held}

    def is_capturing(self):
        return False

    def synchronize(self):
        MACHINE.wait(self.after)


Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=2)


class Current(threading.local):
    def __init__(self):
        self.device, self.allocator = 0, _POOL.malloc
        self.stream, self.streams = Stream.null, [Stream.null]


_current = Current()
cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    MemoryPool=MemoryPool,
    Stream=Stream,
    get_allocator=lambda: _current.allocator,
    get_current_stream=lambda: _current.stream,
    memory=SimpleNamespace(OutOfMemoryError=real.cuda.memory.OutOfMemoryError),
    using_allocator=using_allocator,
    runtime=SimpleNamespace(
        CUDARuntimeError=real.cuda.runtime.CUDARuntimeError,
        getDevice=lambda: _current.device,
        setDevice=set_device,
        pointerGetAttributes=lambda address: SimpleNamespace(type=0),
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda number: {"name": b"emulated"},
    ),
)


# ---- Kernels


class Argument(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char_p), ("size", ctypes.c_size_t))


def _bytes_of(argument):
    """What CuPy would hand the driver."""
    if isinstance(argument, ndarray):
        assert argument.flags.c_contiguous and argument.device.id == _current.device
        argument = argument.data.ptr
    if isinstance(argument, np.ndarray):
        assert argument.size == 1
        return argument.tobytes()
    return np.array(0 if argument is None else argument).tobytes()


@cache
def _library(code):
    names = re.findall(r"^KERNEL (\w+)", code, re.MULTILINE)
    entries = "".join(
        f'extern "C" const char* launch_{name}(unsigned blocks, unsigned threads, '
        "const emulator::Argument* given, size_t count) {\n"
        f"  return emulator::launch({name}, blocks, threads, given, count);\n}}\n"
        for name in names
    )
    checks = "address,undefined" if "asan" in os.environ.get("LD_PRELOAD", "") else "alignment"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    flags += [f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-fno-gnu-unique"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernels.cpp"), Path(folder, f"{hash(code):x}.so")
        source.write_text(f"{Path(__file__).with_name('emulator.h').read_text()}{code}\n{entries}")
        command = [os.environ.get("CXX", "c++"), *flags, source, "-o", library]
        subprocess.run(command, check=True, env={**os.environ, "LD_PRELOAD": ""})
        return ctypes.PyDLL(library)  # which keeps the GIL, so one launch runs at a time


class RawModule:
    def __init__(self, code, options):
        self._library = _library(code)

    def get_function(self, name):
        entry = getattr(self._library, f"launch_{name}")
        entry.restype = ctypes.c_char_p

        def launch(grid, block, arguments):
            given = [Argument(raw, len(raw)) for raw in map(_bytes_of, arguments)]
            fault = entry(
                *grid, *block, (Argument * len(given))(*given), ctypes.c_size_t(len(given))
            )
            assert not fault, f"{name}: {fault.decode()}"

        return launch
