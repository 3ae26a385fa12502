"""Work that is started before its result is wanted, as by `prefetch`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def _fulfil(future: Future[Any], work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


def at_once(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """A future that is done, for work that has nothing to wait for."""
    return _fulfil(Future(), work, *arguments)


class Background(Future[Any]):
    """`work` runs in a thread of its own. `finish` runs in the caller's, and so on its stream."""

    def __init__(self, work: Callable[[], Any], finish: Callable[[Any], Any]) -> None:
        super().__init__()
        self._finish, self._finished = finish, None
        self.set_running_or_notify_cancel()
        try:
            threading.Thread(target=_fulfil, args=(self, work), daemon=True).start()
        except RuntimeError:  # the interpreter is ending, or has no more threads
            _fulfil(self, work)

    def result(self, timeout: float | None = None) -> Any:
        if self._finished is None:
            self._finished = self._finish(super().result(timeout))
        return self._finished
