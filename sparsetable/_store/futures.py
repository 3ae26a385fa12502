"""Work that is started before its result is wanted, as by `prefetch`."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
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


def _in_own_thread(job: Callable[[], object]) -> None:
    threading.Thread(target=job, daemon=True).start()


def try_to_start(threads: Iterable[threading.Thread]) -> None:
    """The caller does the work of those that do not start."""
    with suppress(RuntimeError):  # the interpreter is ending, or has no more threads
        for thread in () if sys.is_finalizing() else threads:
            thread.start()


def side_by_side(own: Callable[[], object], others: Iterable[Callable[[], object]]) -> None:
    """Run `own` here and each other job in a thread, if one can be started, and wait for all."""
    threads = [threading.Thread(target=job) for job in others]
    try:
        try_to_start(threads)
        own()
    finally:
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


class Background(Future[Any]):
    """`work` runs in another thread. `finish` runs in the caller's, and so on its stream.

    A forked child lacks that thread, so it does the work again when it first asks about it.
    """

    def __init__(
        self,
        work: Callable[[], Any],
        finish: Callable[[Any], Any] = lambda result: result,
        submit: Callable[[Callable[[], object]], object] = _in_own_thread,
    ) -> None:
        self._finish, self._finished = finish, None
        self._start(work, submit)

    def _start(
        self, work: Callable[[], Any], submit: Callable[[Callable[[], object]], object]
    ) -> None:
        super().__init__()  # in a child too, where a lost thread may hold the future's lock
        self._unfinished = {os.getpid(): work}
        self.set_running_or_notify_cancel()
        try:
            submit(partial(self._run, work))
        except RuntimeError:  # the interpreter is ending, or has no more threads
            self._run(work)

    def _run(self, work: Callable[[], Any]) -> None:
        _fulfil(self, work)
        self._unfinished.clear()

    def _resume_after_fork(self) -> None:
        for process in self._unfinished.keys() - {os.getpid()}:
            if work := self._unfinished.pop(process, None):
                self._start(work, _in_own_thread)

    def done(self) -> bool:
        self._resume_after_fork()
        return super().done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._resume_after_fork()
        return super().exception(timeout)

    def result(self, timeout: float | None = None) -> Any:
        if self._finished is None:
            self._resume_after_fork()
            self._finished = self._finish(super().result(timeout))
        return self._finished
