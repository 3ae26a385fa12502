"""An EmbeddingTable's settings, reads and writes, where they differ on shards."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sparsetable._checks import whole_number
from sparsetable._settings import Settings, check_kind
from sparsetable._store.base import MAX_COUNT, MAX_ROWS, Array, Chunk, Gradient, Rule, Store
from sparsetable.distributed._arguments import as_max_rows
from sparsetable.distributed._part import joined_evictions, keeps_state
from sparsetable.distributed._routing import Routing
from sparsetable.distributed._session import Session
from sparsetable.distributed._store import RoutedStore, SharedLock
from sparsetable.embedding import EmbeddingTable
from sparsetable.init import Initializer
from sparsetable.keys import as_keys
from sparsetable.optim import Optimizer
from sparsetable.selected_rows import SelectedRows

_Result = TypeVar("_Result")


class Handle(EmbeddingTable):
    """A table whose rows are at the other end of a session."""

    _store: RoutedStore

    def _route(self, session: Session, routing: Routing) -> None:
        self._session, lock = session, SharedLock(session)
        self._store = RoutedStore(session, routing, lock, "rows")
        self._waiting = RoutedStore(session, routing, lock, "waiting")

    def _stores(self) -> dict[str, Store]:
        return {"rows": self._store, "waiting": self._waiting}

    def _settings(self) -> Settings:
        return {**self._session.settings(), "missing": self.missing}

    @property
    def shards(self) -> int:
        """How many shards there are."""
        return self._store.routing.shards

    # ---- Settings. The shards have them, and the session a copy of those that seldom change.

    @property
    def init(self) -> Initializer:
        """Where first values come from."""
        return self._session.mirror.init

    @property
    def evict(self) -> str:
        """Which rows go first in each shard: "lru" or "lfu"."""
        return self._session.mirror.evict

    @property
    def _optimizer(self) -> Optimizer | None:  # type: ignore[override]
        return self._session.mirror.optimizer

    @property
    def optimizer(self) -> Optimizer | None:
        """Its kind is the table's. Its rates are this handle's, and go with each update."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None:
            check_kind("optimizer", optimizer, Optimizer)
        with self._store.lock.writing:
            if keeps_state(self, optimizer):
                self._session.mirror.optimizer = optimizer
            else:
                self._session.assign("optimizer", optimizer)

    @property
    def admit_after(self) -> int:
        """How often a key must occur in updates, from any trainer, to get a row."""
        return int(self._session.settings()["admit_after"])

    @admit_after.setter
    def admit_after(self, count: int) -> None:
        count = whole_number("admit_after", count, 1, MAX_COUNT)
        self._reporting(lambda: self._session.assign("admit_after", count))

    @property
    def max_rows(self) -> int | None:
        """Each shard has an equal part of it, and evicts by itself."""
        return as_max_rows(self._session.settings()["max_rows"], self.shards)

    @max_rows.setter
    def max_rows(self, rows: int | None) -> None:
        rows = as_max_rows(rows, self.shards)
        self._reporting(lambda: self._session.assign("max_rows", rows))

    # ---- Reading

    def state(self, keys: Any) -> dict[str, Array]:
        """The optimizer's state for these keys, by name. Other handles' writes wait meanwhile."""
        with self._store.lock.frozen:  # which brings news of an optimizer assigned elsewhere
            return super().state(keys)

    def stats(self) -> dict[str, int]:
        """A local table's figures, summed over the shards."""
        with self._store.lock.reading:
            each = self._session.read_all("stats")
        return {name: sum(stats[name] for stats in each) for name in each[0]}

    def keys(self) -> Array:
        """Every key, shard by shard."""
        with self._store.lock.frozen:
            return super().keys()

    def values(self) -> Array:
        """Every row as it is stored, in the order of `keys()`."""
        with self._store.lock.frozen:
            return super().values()

    def to_selected_rows(self, height: int | None = None) -> SelectedRows:
        """A copy of the keys and their rows, all of one step."""
        with self._store.lock.frozen:
            return super().to_selected_rows(height)

    def _chunks(self, names: tuple[str, ...], size: int) -> Iterator[Chunk]:
        return self._store.export(names, size)

    # ---- Writing. Each shard admits and evicts by itself.

    def _reporting(self, write: Callable[[], _Result]) -> _Result:
        session, evictions = self._session, []
        try:
            with self._store.lock.writing:
                session.report = self._on_evict is not None
                result = write()
                evictions, session.evictions = session.evictions, []
        finally:  # a signal that waited for the write raises here, and the rows must not be lost
            self._report(joined_evictions(evictions))
        return result

    def _rule(self) -> Rule:
        return self._session.mirror._rule()

    def _apply(self, gradient: Gradient) -> None:
        def step() -> None:
            if self._optimizer is None:
                self._session.refresh()  # another handle may have assigned one
            self._store.apply(self._without_padding(gradient), self._rule())

        self._reporting(step)

    def _write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        return self._reporting(lambda: self._store.write(keys, rows, counts))

    def _add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        self._reporting(lambda: self._store.add(keys, rows, counts))

    def _touch(self, keys: Array, counts: Array | None = None) -> None:
        self._reporting(lambda: self._store.touch(keys, counts))

    def _erase(self, keys: Array) -> int:
        return self._store.erase_and_count(keys)

    def insert(self, keys: Any) -> None:
        """Make rows for the absent keys now, at their first values."""
        self._write(as_keys(keys).reshape(-1), None)

    def expire(self, older_than: int) -> int:
        """Erase the rows last written more than `older_than` steps ago; return how many."""
        older_than = whole_number("older_than", older_than)
        return sum(self._reporting(lambda: self._session.write_all("expire", older_than)))

    def reserve(self, n: int) -> None:
        """Make room for `n` rows in all, an equal part on each shard."""
        n = whole_number("capacity", n, 0, self.shards * MAX_ROWS)
        with self._store.lock.writing:
            self._store.reserve(n)

    def clear(self) -> None:
        """Remove every row, for every handle, and give back its memory."""
        with self._store.lock.writing, self._store.lock.frozen:
            super().clear()
