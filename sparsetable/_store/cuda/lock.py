"""A store's lock, which also orders the work that its holders leave on different streams."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy

from sparsetable._store.base import Device
from sparsetable._store.lock import Lock
from sparsetable._store.signals import nested

_MANY_READS = 16


class StreamLock:
    """A read waits for the last write, and a write for all that came before: on the GPU only."""

    def __init__(self, device: Device) -> None:
        self.host = Lock()  # enough for what the GPU has no part in
        self._device = device
        self._write: list[Any] = []  # an event, once there has been one
        self._reads: dict[tuple[int, int], Any] = {}  # since then: each stream's last

    @property
    def reading(self) -> AbstractContextManager[None, None]:
        return nested(self.host.reading, self._ordered(is_write=False))

    @property
    def frozen(self) -> AbstractContextManager[None, None]:
        return nested(self.host.frozen, self._ordered(is_write=False))

    @property
    def writing(self) -> AbstractContextManager[None, None]:
        return nested(self.host.writing, self._ordered(is_write=True))

    @contextmanager
    def _ordered(self, is_write: bool) -> Iterator[None]:
        with self._device.active():
            stream = cupy.cuda.get_current_stream()
            if stream.is_capturing():
                raise RuntimeError(
                    "a table's calls cannot be captured in a CUDA graph, since its memory moves as "
                    "it grows; capture only the layers after it"
                )
            for event in self._events() if is_write else self._write:
                stream.wait_event(event)
            try:
                yield
            finally:
                event = stream.record(cupy.cuda.Event(disable_timing=True))
                if is_write:
                    self._write, self._reads = [event], {}
                else:
                    self._note_read(stream, event)

    def _events(self) -> list[Any]:
        return [*self._write, *self._reads.values()]

    def _note_read(self, stream: Any, event: Any) -> None:
        # One address stands for every thread's own default stream.
        self._reads[stream.ptr, threading.get_ident()] = event
        if len(self._reads) > _MANY_READS:
            for place, earlier in list(self._reads.items()):
                if earlier.done and self._reads.get(place) is earlier:
                    self._reads.pop(place, None)

    def drain(self) -> None:
        """Wait until the GPU has done all that was asked under this lock."""
        for event in self._events():
            event.synchronize()
