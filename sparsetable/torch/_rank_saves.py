"""Saving tables that are divided among ranks.

Rank 0 runs the save as one process would, and the others do to their rows what it does to its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from sparsetable._backend.collective import CollectiveBackend, subject_of
from sparsetable._backend.config import Counters
from sparsetable._backend.interface import Backend, frozen_together
from sparsetable._backend.ranks import Call
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.history import History, Written
from sparsetable._checkpoint.manifest import as_metadata
from sparsetable._checkpoint.parts import write_own
from sparsetable._checkpoint.saving import Order
from sparsetable._checkpoint.writing import stored_settings


class Together:
    """One save of some tables that are on the same ranks."""

    def __init__(self, tables: Sequence[CollectiveBackend]) -> None:
        self._tables, self._ranks, self._subject = tables, tables[0].ranks, subject_of(tables)

    def run(self, save: Callable[[list[Any]], None]) -> None:
        """Have rank 0 call `save` with a `Led` for each table. If it raises, all ranks do."""
        if self._ranks.rank == 0:
            led = [Led(self, number, table) for number, table in enumerate(self._tables)]
            self._ranks.gather(Call.SAVE, self._subject, lambda: save(led))
            return
        with frozen_together(self._tables):
            while request := self._ranks.gather(Call.SAVE, self._subject, lambda: None)[0]:
                self._do(*request)

    def on_all(self, *request: Any) -> list[Any]:
        """Each rank's result of an action on one of its tables."""
        self._ranks.gather(Call.SAVE, self._subject, lambda: request)
        results = self._do(*request)
        for failure in (each for each in results if isinstance(each, Exception)):
            raise failure
        return results

    def _do(self, number: int, action: Callable[..., Any], *arguments: Any) -> list[Any]:
        def attempt() -> Any:
            try:
                return action(self._tables[number], *arguments)
            except Exception as error:  # for rank 0 to raise, since it has to tidy up first
                return error

        return self._ranks.gather(Call.SAVE, self._subject, attempt)


class Led:
    """What a save on rank 0 takes for the backend of a table."""

    def __init__(self, save: Together, number: int, table: CollectiveBackend) -> None:
        self._save, self._number, self._table = save, number, table

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def mark(self, *arguments: Any) -> None:
        self._save.on_all(self._number, CollectiveBackend.mark, *arguments)

    def unmark(self, name: str) -> None:
        self._save.on_all(self._number, CollectiveBackend.unmark, name)

    def write_parts(self, since: str | None, order: Order, number: int) -> Written:
        if not all(self._save.on_all(self._number, _has_delta, since, order.state)):
            since = None
        written = self._save.on_all(self._number, _write, replace(order, since=since), number)
        parts, counters = zip(*written, strict=True)
        settings = stored_settings(
            Snapshot(self._table.config, Counters.total(counters), {}), order
        )
        return Written(settings, list(parts), since is not None)


def _has_delta(table: CollectiveBackend, since: str | None, state: bool) -> bool:
    return table.local.knows(since, state)


def _write(table: CollectiveBackend, order: Order, number: int) -> Any:
    snapshot = table.local.snapshot(order.since, order.state)
    return write_own(snapshot, order, table.routing, table.ranks.rank, number), snapshot.counters


class CollectiveHistory(History):
    """Every rank calls the table's `save`, and writes a part."""

    def save(self, backend: Backend, folder: Folder, metadata: Any, **options: Any) -> None:
        metadata, save = as_metadata(self.metadata if metadata is None else metadata), super().save
        together = Together([cast(CollectiveBackend, backend)])
        together.run(lambda led: save(led[0], folder, metadata, **options))
        self.metadata = metadata

    def _write(self, backend: Backend, order: Order) -> Written:
        written = cast(Led, backend).write_parts(order.since, order, 0)
        backend.mark(order.id, order.state, order.replaces)
        return written
