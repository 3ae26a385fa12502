"""One shard's rows: a local backend, with its portion of the limits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsetable._backend.interface import Outcome
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.routing import Routing
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.history import fingerprint
from sparsetable._checkpoint.manifest import Part
from sparsetable._checkpoint.parts import write_own
from sparsetable._checkpoint.saving import Lineage, Order
from sparsetable._shards.messages import Magnitudes, Reply, Size
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Gradient
from sparsetable.optim import Optimizer


class ShardRows:
    """A handle can call its methods and its backend's, and has checked their arguments."""

    def __init__(
        self, table: Snapshot, tiers: dict[str, Any], routing: Routing, number: int
    ) -> None:
        """An empty shard of `table`, with its part of the table's `cache_rows`."""
        self.routing, self.number = routing, number
        empty, cached = routing.empty_shard(table, number), tiers["cache_rows"]
        tiers = tiers | {"cache_rows": cached and max(routing.portion(cached, number), 1)}
        self.backend = LocalBackend(replace(empty.config, **tiers), CPU)
        self.backend.counters = empty.counters
        self._lineage, self._metadata = Lineage(), None

    def call(self, method: str, arguments: Sequence[Any]) -> Any:
        """One of the methods below, or else the backend's."""
        return (getattr(self, method, None) or getattr(self.backend, method))(*arguments)

    # ---- Reading

    def magnitudes(self) -> Magnitudes:
        return Magnitudes(self.backend.store.value_bound, self.backend.store.state_bound)

    def settings(self) -> Snapshot:
        """A snapshot without its rows."""
        return Snapshot(self.backend.config, self.backend.counters, {})

    def size(self, store: str) -> Size:
        backend = self.backend
        return Size(len(backend.stores.logs[store].store), backend.removals(store), backend.step)

    def has(self, keys: Array) -> Chunk:
        return {"found": self.backend.has(keys)}

    def read(self, keys: Array, missing: str, tell_found: bool) -> Chunk:
        found = np.empty(len(keys), bool) if tell_found else None
        return {"rows": self.backend.read(keys, missing, None, found), "found": found}

    def check(self, gradient: Gradient, optimizer: Optimizer | None) -> None:
        self.backend.prepare(gradient, self._new_rates(optimizer))

    def _new_rates(self, optimizer: Optimizer | None) -> Optimizer | None:
        """A handle's optimizer, if it differs from the table's but in no more than its rates."""
        own = self.backend.config.optimizer
        differs = optimizer is not None and optimizer != own and optimizer.keeps_state_of(own)
        return optimizer if differs else None

    # ---- Checkpoints

    def metadata(self) -> Any:
        return self._metadata

    def checkpoint_ids(self) -> set[str]:
        return self._lineage.ids

    def inherit(self, ids: set[str], metadata: Any) -> None:
        self._lineage.origins, self._metadata = ids, metadata

    def fingerprint(self) -> object:
        return fingerprint(self.backend)

    def has_delta(self, order: Order) -> bool:
        return self.backend.knows(order.since, order.state)

    def save(self, order: Order) -> Part:
        with self.backend.frozen:  # the lease lets reads in, and they would move spilled rows
            snapshot = self.backend.snapshot(order.since, order.state)
            part = write_own(snapshot, order, self.routing, self.number)
            self.backend.mark(order.id, order.state, order.replaces)
        return part

    def saved(self, order: Order, metadata: Any) -> None:
        self._lineage.saved[order.folder.resolved()], self._metadata = order.id, metadata
        if order.replaces is not None:
            self.backend.unmark(order.replaces)

    # ---- Writing

    def run(self, method: str, arguments: Sequence[Any], returns_evicted: bool) -> Reply:
        """`call` a write."""
        backend = self.backend
        if backend.config.returns_evicted != returns_evicted:
            backend.configure(returns_evicted=returns_evicted)
        return Reply(self.call(method, arguments) or Outcome(), backend.step, self.magnitudes())

    def update(self, gradient: Gradient, optimizer: Optimizer | None) -> Outcome:
        if (rates := self._new_rates(optimizer)) is not None:
            self.backend.configure(optimizer=rates)
        return self.backend.update(gradient)

    def catch_up(self, step: int) -> None:
        if self.backend.step < step:
            self.backend.counters = self.backend.counters._replace(step=step)

    def reserve(self, rows: int) -> None:
        self.backend.reserve(self.routing.portion(rows, self.number))

    def configure(self, settings: dict[str, Any]) -> Outcome:
        if "max_rows" in settings:
            settings = settings | {
                "max_rows": self.routing.limit(settings["max_rows"], self.number)
            }
        return self.backend.configure(**settings)

    def put(self, store: str, chunk: Chunk) -> None:
        """Take rows that are being restored. They were counted where they came from."""
        with self.backend.lock.writing:
            counters = self.backend.counters
            self.backend.stores.logs[store].store.put(chunk)
            self.backend.counters = counters
