"""Threads that read and write files beside the caller, who does the work if none can start.

An executor would not do: it takes no work once the main thread has returned, or in `atexit`.
"""

import threading
from collections.abc import Callable
from queue import Queue

from sparsetable._store.futures import side_by_side, try_to_start


class Behind:
    """Makes calls in order while the caller goes on. Up to `most` wait behind the one that runs.

    If `most` is 0, the caller makes them itself.
    """

    def __init__(self, most: int) -> None:
        self._calls = Queue[Callable[[], None] | None](most)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._errors = list[BaseException]()
        try_to_start([self._thread] if most else ())

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                if not self._errors:
                    call()
            except BaseException as error:
                self._errors.append(error)

    def submit(self, call: Callable[[], None]) -> None:
        """It may raise what an earlier call did."""
        if self._thread.is_alive():
            self._calls.put(call)
            self.check()
        else:
            call()

    def join(self) -> None:
        if self._thread.is_alive():
            self._calls.put(None)
            self._thread.join()

    def check(self) -> None:
        if self._errors:
            raise self._errors[0]


def pipeline(
    count: int, first: Callable[[int], None], second: Callable[[int], None], threads: int
) -> None:
    """first(i), then second(i), for each i. Threads do the first at once, the second in turn."""
    numbers, errors = iter(range(count)), list[BaseException]()
    done = [threading.Event() for _ in range(count)] if threads > 1 else []

    def work() -> None:
        try:
            for number in numbers:
                first(number)
                while done and number and not errors and not done[number - 1].wait(0.05):
                    pass
                if errors:
                    return
                second(number)
                if done:
                    done[number].set()
        except BaseException as error:
            errors.append(error)

    side_by_side(work, [work] * (threads - 1))
    if errors:
        raise errors.pop(0)
