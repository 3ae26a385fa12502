"""One shard's rows: a plain table, with its portion of the limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsetable import _checkpoint
from sparsetable._bounds import Evicted
from sparsetable._checkpoint import CheckpointError, Order, tables
from sparsetable._settings import Settings, describe, rebuild
from sparsetable._store.base import Array, Chunk, Gradient
from sparsetable._store.cpu.store import CpuStore
from sparsetable.distributed._messages import Magnitudes, Reply, Size
from sparsetable.distributed._routing import Routing
from sparsetable.embedding import EmbeddingTable
from sparsetable.optim import Optimizer


def empty_table(settings: Settings) -> EmbeddingTable:
    table = object.__new__(EmbeddingTable)
    table._configure(settings, "cpu")
    return table


def keeps_state(table: EmbeddingTable, optimizer: Optimizer | None) -> bool:
    """Whether `optimizer` would go on from the state of the table's."""
    present, layout = table.optimizer, table._store.layout
    if optimizer is None or present is None or type(optimizer) is not type(present):
        return False
    return optimizer._states(layout) == present._states(layout)


def joined_evictions(evictions: Sequence[Evicted]) -> Evicted | None:
    return Evicted(*map(np.concatenate, zip(*evictions, strict=True))) if evictions else None


def whole_settings(parts: Sequence[Settings]) -> Settings:
    """The settings of a table, from those of its shards."""
    counters = [part["counters"] for part in parts]
    return {
        **parts[0],
        "max_rows": parts[0]["max_rows"] and sum(part["max_rows"] for part in parts),
        "counters": {name: sum(each[name] for each in counters) for name in counters[0]},
        "shard_counters": counters,
    }


class Part:
    """Its methods are what a handle can ask of a shard. The handle has checked their arguments."""

    def __init__(
        self, settings: Settings, routing: Routing, number: int, metadata: Any, origins: set[str]
    ) -> None:
        self.routing, self.number = routing, number
        # LFU ages each shard by its own count of writes, so the same shards go on from their own.
        if len(settings.get("shard_counters", ())) == routing.shards:
            counters = settings["shard_counters"][number]
        else:
            counters = {name: self._portion(n) for name, n in settings["counters"].items()}
        max_rows = self._portion(settings["max_rows"])
        self.table = empty_table({**settings, "max_rows": max_rows, "counters": counters})
        self.table.metadata, self.table._history.lineage.origins = metadata, origins

    def _portion(self, rows: int | None) -> int | None:
        return rows and self.routing.portion(rows, self.number)

    # ---- Reading

    def magnitudes(self) -> Magnitudes:
        store = self.table._store
        assert isinstance(store, CpuStore)
        return Magnitudes(store._value_bound, store._state_bound)

    def settings(self) -> Settings:
        return self.table._settings()

    def stats(self) -> dict[str, int]:
        return self.table.stats()

    def size(self, part: str) -> Size:
        store = self.table._stores()[part]
        return Size(len(store), store.nbytes, store.capacity, store.removals, store.step)

    def has(self, keys: Array, part: str) -> Chunk:
        return {"found": self.table._stores()[part].has(keys)}

    def read(self, keys: Array, missing: str, tell_found: bool) -> Chunk:
        found = np.empty(len(keys), bool) if tell_found else None
        return {"rows": self.table._store.read(keys, missing, None, found), "found": found}

    def gather(self, keys: Array, part: str, names: Sequence[str]) -> Chunk:
        return self.table._stores()[part].gather(keys, names)

    def export(
        self, part: str, names: Sequence[str], start: int, size: int, removals: int
    ) -> Chunk | None:
        """None if rows have changed places since `removals`."""
        store = self.table._stores()[part]
        if store.removals != removals:
            return None
        return {name: a.copy() for name, a in next(store.export(names, size, start)).items()}

    def check(self, gradient: Gradient, optimizer: Settings | None) -> None:
        table = self.table
        with table._store.lock.reading:
            rule, rates = table._rule(), self._new_rates(optimizer)
            if rates is not None:
                rule = rates._rule(table.step + 1 - table._optimizer_from)
            table._store.check(gradient, rule)

    def _new_rates(self, optimizer: Settings | None) -> Optimizer | None:
        """A handle's optimizer, if it differs from the table's but in no more than its rates."""
        if optimizer is None or optimizer == describe(self.table.optimizer):
            return None
        given: Optimizer = rebuild(optimizer)
        return given if keeps_state(self.table, given) else None

    # ---- Checkpoints

    def metadata(self) -> Any:
        return self.table.metadata

    def origins(self) -> set[str]:
        return tables.inherited(self.table).lineage.origins

    def fingerprint(self) -> object:
        return tables._fingerprint(self.table)

    def can_follow(self, order: Order) -> bool:
        return _checkpoint.can_follow(self.table, order)

    def save(self, order: Order) -> _checkpoint.Part:
        if not order.folder.is_dir():
            raise CheckpointError(
                f"shard {self.number} does not see {order.folder}, so nothing was saved. "
                "Save to a file system that all the machines share."
            )
        notes = {"routing": self.routing.description(), "counters": self.settings()["counters"]}
        is_whole = self.routing.shards == 1
        return _checkpoint.write_part(self.table, order, self.number, notes=notes, index=is_whole)

    def saved(self, order: Order, metadata: Any) -> None:
        _checkpoint.settle(self.table, order)
        self.table.metadata = metadata

    # ---- Writing

    def run(self, method: str, arguments: Sequence[Any], report: bool) -> Reply:
        """Do one of the writes below."""
        evictions: list[Evicted] = []
        self.table.on_evict = (lambda *rows: evictions.append(Evicted(*rows))) if report else None
        result = getattr(self, method)(*arguments)
        return Reply(result, joined_evictions(evictions), self.table.step, self.magnitudes())

    def apply(self, gradient: Gradient, optimizer: Settings | None) -> None:
        if (rates := self._new_rates(optimizer)) is not None:
            self.table.optimizer = rates
        self.table._apply(gradient)

    def catch_up(self, step: int) -> None:
        for store in self.table._stores().values():
            store.step = max(store.step, step)

    def write(self, keys: Array, rows: Array | None, counts: Array) -> Array:
        return self.table._write(keys, rows, counts)

    def add(self, keys: Array, rows: Array, counts: Array) -> None:
        self.table._add(keys, rows, counts)

    def touch(self, keys: Array, counts: Array) -> None:
        self.table._touch(keys, counts)

    def erase(self, keys: Array) -> int:
        return self.table.erase(keys)

    def reserve(self, part: str, rows: int) -> None:
        self.on_store(part, "reserve", self._portion(rows))

    def expire(self, older_than: int) -> int:
        return self.table.expire(older_than)

    def assign(self, name: str, value: Any) -> None:
        setattr(self.table, name, self._portion(value) if name == "max_rows" else value)

    def on_store(self, part: str, method: str, *arguments: Any) -> None:
        with self.table._store.lock.writing:
            getattr(self.table._stores()[part], method)(*arguments)
