"""The GPUs that tests run on: a real one where there is one, and otherwise an emulated one."""

import copy
import sys
from functools import cache, partial
from importlib import import_module

import numpy as np
import pytest

import sparsetable as st

GPUS = ["cuda", "emulated"]


@cache
def has_gpu():
    try:
        return import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def open_gpu(kind):
    """The device's name and its array library, or a skip."""
    cupy = pytest.importorskip("cupy")
    if has_gpu() != (kind == "cuda"):
        pytest.skip("needs an NVIDIA GPU" if kind == "cuda" else "a real GPU takes its place")
    # The last device, so that a call which forgets to switch to its own fails.
    xp = cupy if kind == "cuda" else _emulate()
    return f"cuda:{xp.cuda.runtime.getDeviceCount() - 1}", xp


@cache
def _emulate():
    fake, real = import_module("tests.gpu.fake_cupy"), sys.modules["cupy"]
    for name in [name for name in sys.modules if name.startswith("sparsetable._store.cuda")]:
        del sys.modules[name]  # show_config imports them, with the real CuPy
    sys.modules["cupy"] = fake
    try:
        import_module("sparsetable._store.cuda.device")
        import_module("sparsetable._store.cuda.context")._driver = lambda: fake.DRIVER
    finally:
        sys.modules["cupy"] = real
    return fake


def to_host(value):
    if type(value).__module__ == "cupy":
        return value.get()
    if isinstance(value, dict):
        return {name: to_host(part) for name, part in value.items()}
    return type(value)(map(to_host, value)) if type(value) in (tuple, list) else value


class SeenFromTheHost:
    """A table on a GPU whose results, and whose `out`, are NumPy's: so one test fits any device."""

    def __init__(self, table):
        vars(self)["table"] = table

    __class__ = property(lambda self: type(self.table))

    def __getattr__(self, name):
        value = getattr(self.table, name)
        return partial(self._call, value) if hasattr(value, "__self__") else value

    def __setattr__(self, name, value):
        setattr(self.table, name, value)

    def __reduce_ex__(self, protocol):
        return SeenFromTheHost, (self.table,)

    def __copy__(self):
        return SeenFromTheHost(copy.copy(self.table))

    def get_into(self, keys, out):
        return self._call(self.table.get_into, keys, out=out)

    def iter_batches(self, size):
        return map(to_host, self.table.iter_batches(size))

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)

    def _call(self, method, *args, **kwargs):
        if not isinstance(out := kwargs.get("out"), np.ndarray):
            result = method(*args, **kwargs)
            return SeenFromTheHost(result) if type(result) is type(self.table) else to_host(result)
        if not out.flags.writeable:
            pytest.skip("CuPy has no read-only arrays")
        device = self.table._backend.device
        with device.active():
            there = device.xp.asarray(out)
        try:
            result = method(*args, **{**kwargs, "out": there})
        finally:
            out[...] = there.get()
        return out if result is there else to_host(result)


for _name in "len", "iter", "contains", "getitem", "setitem", "delitem", "repr", "getstate":
    setattr(
        SeenFromTheHost,
        f"__{_name}__",
        lambda self, *args, name=f"__{_name}__": to_host(getattr(self.table, name)(*args)),
    )


def pair(gpu, dim, **settings):
    """The same table on the CPU and on a GPU."""
    there = st.EmbeddingTable(dim, device=gpu.name, seed=7, **settings)
    return st.EmbeddingTable(dim, seed=7, **settings), SeenFromTheHost(there)


def maker(kind, where):
    """Makes tables of this kind on "cpu" or one of GPUS."""
    if where == "cpu":
        return kind
    device, _ = open_gpu(where)
    return lambda *dim, **settings: SeenFromTheHost(kind(*dim, **{"device": device, **settings}))
