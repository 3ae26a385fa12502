"""The store whose rows are on shards. Each distinct key of a batch travels once."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from sparsetable._settings import describe
from sparsetable._store.base import (
    Array,
    Chunk,
    Column,
    Gradient,
    Layout,
    Rule,
    Store,
    absent_error,
)
from sparsetable._store.cpu.device import CPU
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.local import LocalStore
from sparsetable._store.lock import Lock
from sparsetable._store.overflow import overflow_error
from sparsetable.distributed import _kernels
from sparsetable.distributed._calls import Round, handle_signals
from sparsetable.distributed._messages import Size
from sparsetable.distributed._routing import Batch, Routing
from sparsetable.distributed._session import Session, checked

_EXPORT_BYTES = 32 << 20  # of values, in one reply
_RECENT_KEYS = 1 << 20
_SPARE_BYTES = 64 << 20
_PADDING = -1  # among the numbers of a batch's rows


class SharedLock:
    """A handle's lock. `frozen` keeps the other handles' writers out too."""

    def __init__(self, session: Session) -> None:
        self._session, self._own = session, Lock()
        self.reading, self.writing = self._own.reading, self._own.writing

    @property
    @contextmanager
    def frozen(self) -> Iterator[None]:
        with self._own.frozen, self._session.hold():
            yield


class RoutedStore(Store):
    """`part` names the store on each shard that this one stands for: "rows" or "waiting"."""

    device = CPU
    lock: SharedLock  # type: ignore[assignment]

    def __init__(self, session: Session, routing: Routing, lock: SharedLock, part: str) -> None:
        self.session, self.routing, self.part = session, routing, part
        self._recent: deque[Batch] = deque(maxlen=2)  # with prefetch, the next lookup comes first
        self._spare: deque[LocalStore] = deque(maxlen=1)
        self.lock = lock

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        return self.session.mirror._stores()[self.part].layout

    @property
    def columns(self) -> dict[str, Column]:  # type: ignore[override]
        return self.session.mirror._stores()[self.part].columns

    def _sizes(self) -> list[Size]:
        return self.session.read_all("size", self.part)

    @property
    def step(self) -> int:  # type: ignore[override]
        return min(size.step for size in self._sizes())

    @property
    def capacity(self) -> int:  # type: ignore[override]
        return sum(size.capacity for size in self._sizes())

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(size.nbytes for size in self._sizes())

    def __len__(self) -> int:
        return sum(size.rows for size in self._sizes())

    # ---- Reading

    def _batch(self, keys: Array) -> Batch:
        """An update mostly has the keys of a recent lookup, whose division is then used again."""
        keys = keys.reshape(-1)
        for batch in tuple(self._recent):
            if np.array_equal(batch.keys[:8], keys[:8]) and np.array_equal(batch.keys, keys):
                return batch
        batch = Batch(keys, self.routing)
        if len(keys) <= _RECENT_KEYS:
            self._recent.append(batch)
        return batch

    def _checked_batch(self, keys: Array) -> Batch:
        self.routing.check(keys, self.layout.padding_key)
        return self._batch(keys)

    def _ask(self, batch: Batch, method: str, *arguments: object) -> Round:
        """Start a read on the shards that have any of the keys."""
        parts = enumerate(batch.split())
        return self.session.read(method, {i: (k, *arguments) for i, (k,) in parts if len(k)})

    def _ask_for_rows(self, batch: Batch, missing: str, tell_found: bool) -> Round:
        return self._ask(batch, "read", "init" if missing == "init" else "zeros", tell_found)

    def _assemble(self, batch: Batch, calls: Round, out: Chunk) -> Chunk:
        """Fill columns, which have an entry for each key, from the shards' answers."""
        answers = dict(zip(calls.shards, checked(calls), strict=True))
        for name, column in out.items():
            batch.spread([answers.get(i, {}).get(name) for i in self.session.shards], column)
        return out

    def find(self, keys: Array) -> Array:
        raise TypeError(
            "a ShardedTable has no index, since its rows have no one order; use has_key"
        )

    def has(self, keys: Array) -> Array:
        batch, out = self._batch(keys), {"found": np.empty(keys.size, bool)}
        with self.lock.reading:
            self._assemble(batch, self._ask(batch, "has", self.part), out)
        return out["found"].reshape(keys.shape)

    def gather(self, keys: Array, names: Sequence[str]) -> Chunk:
        batch, columns = self._batch(keys), {name: self.columns[name] for name in names}
        out = {name: np.empty((len(keys), *c.shape), c.dtype) for name, c in columns.items()}
        return self._assemble(batch, self._ask(batch, "gather", self.part, names), out)

    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Array:
        self.routing.check(keys, self.layout.padding_key)
        with self.lock.reading:
            return self._read(keys, missing, out, found)

    def prefetch(self, keys: Array, missing: str) -> Future[Array]:
        self.routing.check(keys, self.layout.padding_key)
        with self.lock.reading:
            return self.session.in_background(partial(self._read, keys.copy(), missing, None, None))

    def _read(self, keys: Array, missing: str, out: Array | None, found: Array | None) -> Array:
        layout, batch = self.layout, self._batch(keys)
        tell_found = missing in ("keep", "error") or found is not None
        calls = self._ask_for_rows(batch, missing, tell_found)
        rows = out
        if rows is None or missing == "keep":
            rows = _kernels.empty(keys.shape + layout.shape, layout.read_dtype)
        flat, present = rows.reshape(keys.size, layout.width), np.empty(keys.size, bool)
        self._assemble(batch, calls, {"rows": flat, **({"found": present} if tell_found else {})})
        if not tell_found:
            return rows
        if found is not None:
            found[...] = present.reshape(found.shape)
        if layout.padding_key is not None:
            present |= batch.keys == layout.padding_key
        if missing == "error" and not present.all():
            raise absent_error(batch.keys[~present].tolist())
        if missing == "keep" and out is not None:
            np.copyto(out.reshape(flat.shape), flat, where=present[:, None])
            return out
        return rows

    def pool(
        self,
        keys: Array,
        offsets: Array,
        mode: str,
        weights: Array | None,
        missing: str,
        winners: Array | None = None,
    ) -> Array:
        # Sums by shard would round differently, so the batch's rows are pooled here, in its order.
        batch, padding_key = self._checked_batch(keys), self.layout.padding_key
        with self.lock.reading:
            answers = checked(self._ask_for_rows(batch, missing, missing == "error"))
        places = batch.places.astype(np.int64)
        if padding_key is not None:
            places[batch.keys == padding_key] = _PADDING
        if missing == "error" and answers:
            found = np.concatenate([answer["found"] for answer in answers])
            if (absent := ~found[places] & (places != _PADDING)).any():
                raise absent_error(batch.keys[absent].tolist())
        with self._numbered([answer["rows"] for answer in answers]) as rows:
            return rows.pool(places, offsets, mode, weights, "zeros", winners)

    @contextmanager
    def _numbered(self, parts: Sequence[Array]) -> Iterator[Store]:
        """A local store in which key i has row i of `parts`. A new one costs more than pooling."""
        try:
            store = self._spare.pop()
        except IndexError:
            layout = replace(self.layout, dtype=self.layout.read_dtype, counted=False)
            store = CPU.new_store(replace(layout, padding_key=_PADDING))
        if count := sum(map(len, parts)):
            store.write(np.arange(len(store), count), None)
            np.concatenate(parts, out=store.column("values")[:count])
        yield store
        if store.nbytes <= _SPARE_BYTES:
            self._spare.append(store)

    def export(self, names: Sequence[str], size: int, start: int = 0) -> Iterator[Chunk]:
        """Shard by shard, the rows that there are at first. This needs no lock."""
        size = min(size, 1 + _EXPORT_BYTES // (8 + self.layout.width * self.layout.dtype.itemsize))
        for shard, (rows, _, _, removals, _) in enumerate(self._sizes()):
            for at in range(start, rows, size):
                handle_signals()
                request = self.part, names, at, min(size, rows - at), removals
                (chunk,) = checked(self.session.read("export", {shard: request}))
                if chunk is None:
                    raise RuntimeError(
                        "rows were removed during iteration; iterate over table.keys() instead"
                    )
                yield {name: column.copy() for name, column in chunk.items()}  # Ray's are read-only
            start = max(start - rows, 0)

    # ---- Writing

    def _write_rows(
        self, method: str, batch: Batch, rows: Array | None, counts: Array | None
    ) -> list[Array]:
        """Rows so large that they would undo another handle's proof are written under a hold."""
        ceiling, largest = self.session.terms.ceiling, 0 if rows is None else kernels.largest(rows)
        is_harmless = ceiling is not None and largest <= ceiling.values
        return self.session.write(method, batch.split(rows, batch.counts(counts)), not is_harmless)

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        batch, is_new = self._checked_batch(keys), np.zeros(len(keys), bool)
        rows = None if rows is None else CPU.copy_rows(rows, batch.last, None, gather=True)
        is_new[batch.first] = np.concatenate(self._write_rows("write", batch, rows, counts))
        return is_new

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        batch = self._checked_batch(keys)
        self._write_rows("add", batch, batch.sums(Gradient(keys, rows))[0], counts)

    def touch(self, keys: Array, counts: Array | None) -> None:
        batch = self._batch(keys)
        self.session.write("touch", batch.split(batch.counts(counts)))

    def erase(self, keys: Array) -> Array:
        raise TypeError("shards do not send back the keys that went; use erase_and_count")

    def erase_and_count(self, keys: Array) -> int:
        return sum(self.session.write("erase", self._batch(keys).split()))

    def _divided(self, gradient: Gradient) -> tuple[list[Gradient], float]:
        """Each shard's distinct keys with their sums and counts, and a bound on all the sums."""
        batch = self._checked_batch(gradient.keys)
        sums, largest = batch.sums(gradient)
        if not math.isfinite(largest):
            raise overflow_error(batch.keys[batch.first[~np.isfinite(sums).all(axis=1)].min()])
        parts = batch.split(sums, batch.counts(gradient.counts))
        return [Gradient(k, rows, counts=n, largest=largest) for k, rows, n in parts], largest

    def check(self, gradient: Gradient, rule: Rule) -> None:
        self.routing.check(gradient.keys, None)
        weight = 1.0 if gradient.weights is None else kernels.largest(gradient.weights[None])
        bound = weight * kernels.largest(gradient.rows) * len(gradient.keys)
        if self.session.surely_fits(rule, bound):
            return
        parts, largest = self._divided(gradient)
        if not self.session.surely_fits(rule, largest):
            optimizer = describe(self.session.mirror.optimizer)
            checked(self.session.read("check", {i: (g, optimizer) for i, g in enumerate(parts)}))

    def apply(self, gradient: Gradient, rule: Rule) -> None:
        parts, largest = self._divided(gradient)
        self.session.step(parts, self.session.surely_fits(rule, largest))

    # ---- Whole stores

    def _on_each(self, method: str, arguments: Sequence[Sequence[object]]) -> None:
        self.session.write("on_store", [(self.part, method, *a) for a in arguments], held=True)

    def restore(self, chunk: Chunk) -> None:
        self.routing.check(chunk["keys"], None)
        owners = self.routing.owners(chunk["keys"])
        masks = (owners == shard for shard in self.session.shards)
        self._on_each("restore", [[{name: a[at] for name, a in chunk.items()}] for at in masks])

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        raise TypeError("shards make their own state, when the table is given an optimizer")

    def reserve(self, rows: int) -> None:
        self.session.write_all("reserve", self.part, rows)

    def shrink(self) -> None:
        self._on_each("shrink", [()] * self.routing.shards)

    def clear(self) -> None:
        self._on_each("clear", [()] * self.routing.shards)
