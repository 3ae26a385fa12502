"""Seeing waits, the order of streams and memory, in the same way on a card and on the emulator."""

import sys
from functools import cache

import numpy as np

from tests.gpu.devices import has_gpu

_HOLD_CYCLES = 500_000_000  # about a quarter of a second


@cache
def _spin(xp):
    code = """extern "C" __global__ void spin(long long cycles) {
      for (long long start = clock64(); clock64() - start < cycles;);
    }"""
    return xp.RawKernel(code, "spin")


def hold(gpu, stream):
    """Keep a stream busy for far longer than the host needs for any call that does not wait."""
    if not has_gpu():
        return stream.hold()
    _spin(gpu.xp)((1,), (1,), (np.int64(_HOLD_CYCLES),), stream=stream)


def is_held(stream):
    return not stream.record().done


def count_waits(gpu, call):
    """How often the host waits for the GPU. Call once beforehand, so that nothing is compiled.

    The stream is held, and held again whenever the host is found to have outlasted that.
    """
    with gpu.xp.cuda.Device(gpu.number):
        stream, events = gpu.xp.cuda.get_current_stream(), []

        def watch(*_):
            if not events or events[-1].done:
                hold(gpu, stream)
                events.append(stream.record())

        watch()
        sys.setprofile(watch)
        try:
            call()
        finally:
            sys.setprofile(None)
        watch()
        stream.synchronize()
    return len(events) - 1


class Allocator:
    """A pool of its own, which notes its peak and fails once `left` allocations are made."""

    def __init__(self, gpu, left=float("inf")):
        self.pool, self.left, self.peak = gpu.xp.cuda.MemoryPool(), left, 0
        self._error = gpu.xp.cuda.memory.OutOfMemoryError

    def __call__(self, nbytes):
        if self.left < 1:
            raise self._error(nbytes, self.pool.used_bytes())
        self.left -= 1
        memory = self.pool.malloc(nbytes)
        self.peak = max(self.peak, self.pool.used_bytes())
        return memory


@cache
def _tensor_on(number):
    import torch

    class OnGpu(torch.Tensor):
        """A tensor of the CPU that says it is on the emulated GPU."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        def __dlpack_device__(self):
            return 2, number

        def __dlpack__(self, *, stream=None, **options):
            if stream == 2:  # as torch does on a GPU
                raise BufferError("per-thread default stream is not supported.")
            return super().__dlpack__(**options)

    return OnGpu


def tensor_on(gpu, tensor):
    return tensor.to(gpu.name) if has_gpu() else tensor.as_subclass(_tensor_on(gpu.number))
