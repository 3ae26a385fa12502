"""The store whose rows are on shards. Each distinct key of a batch travels once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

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
from sparsetable._store.lock import Lock
from sparsetable._store.overflow import overflow_error
from sparsetable.distributed._actors import Round
from sparsetable.distributed._messages import Size
from sparsetable.distributed._routing import Routing, Share
from sparsetable.distributed._session import Session, checked

_EXPORT_BYTES = 32 << 20  # of values, in one reply


class Prefetch:
    """Rows that are on their way. `ShardedTable.prefetch` makes one."""

    def __init__(self, calls: Round, assemble: Callable[[], Array]) -> None:
        self._pending: tuple[Round, Callable[[], Array]] | None = calls, assemble
        self._rows: Array = None

    def done(self) -> bool:
        """Whether the shards have answered, so that `result` would not wait for them."""
        return self._pending is None or self._pending[0].done()

    def result(self) -> Array:
        """The rows, as `lookup` gives them. Raises what `lookup` would."""
        if (pending := self._pending) is not None:
            self._rows, self._pending = pending[1](), None
        return self._rows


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

    def __init__(self, session: Session, routing: Routing, lock: SharedLock, part: str) -> None:
        self.session, self.routing, self.part = session, routing, part
        self.lock = lock  # type: ignore[assignment]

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

    def _ask(
        self, keys: Array, method: str, arguments: Callable[[Array], Sequence[object]]
    ) -> tuple[list[Share], Round]:
        """Start a read on the shards that have any of `keys`."""
        shares = {i: s for i, s in enumerate(self.routing.shares(keys.reshape(-1))) if len(s.keys)}
        calls = self.session.read(method, {i: arguments(s.keys) for i, s in shares.items()})
        return list(shares.values()), calls

    def find(self, keys: Array) -> Array:
        raise TypeError(
            "a ShardedTable has no index, since its rows have no one order; use has_key"
        )

    def has(self, keys: Array) -> Array:
        found = np.empty(keys.size, bool)
        with self.lock.reading:
            shares, calls = self._ask(keys, "has", lambda distinct: (self.part, distinct))
            for share, answer in zip(shares, checked(calls), strict=True):
                share.spread(answer, found)
        return found.reshape(keys.shape)

    def gather(self, keys: Array, names: Sequence[str]) -> Chunk:
        shares, calls = self._ask(keys, "gather", lambda distinct: (self.part, distinct, names))
        columns = {name: self.columns[name] for name in names}
        chunk = {name: np.empty((len(keys), *c.shape), c.dtype) for name, c in columns.items()}
        for share, answer in zip(shares, checked(calls), strict=True):
            for name in names:
                share.spread(answer[name], chunk[name])
        return chunk

    def prefetch(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Prefetch:
        """Start a `read`. The handle's later writes wait for it."""
        layout, tell_found = self.layout, missing in ("keep", "error") or found is not None
        self.routing.check(keys, layout.padding_key)
        request = "init" if missing == "init" else "zeros", tell_found
        with self.lock.reading:
            shares, calls = self._ask(keys, "read", lambda distinct: (distinct, *request))
            self.session.prefetches.add(calls)
        shape, flat_keys = keys.shape + layout.shape, keys.flatten() if tell_found else None

        def assemble() -> Array:
            direct = out is not None and missing != "keep"
            rows: Array = out if direct else np.empty(shape, layout.read_dtype)
            flat, present = rows.reshape(keys.size, layout.width), np.empty(keys.size, bool)
            for share, answer in zip(shares, calls, strict=True):
                ((distinct_rows, distinct_found),) = checked([answer])
                share.spread(distinct_rows, flat)
                if tell_found:
                    share.spread(distinct_found, present)
            if flat_keys is not None:
                if found is not None:
                    found[...] = present.reshape(found.shape)
                if layout.padding_key is not None:
                    present |= flat_keys == layout.padding_key
                if missing == "error" and not present.all():
                    raise absent_error(flat_keys[~present].tolist())
                if missing == "keep" and out is not None:
                    np.copyto(out.reshape(flat.shape), flat, where=present[:, None])
                    return out
            return rows.reshape(shape)

        return Prefetch(calls, assemble)

    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Array:
        with self.lock.reading:
            return self.prefetch(keys, missing, out, found).result()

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
        layout, distinct = self.layout, CPU.distinct(keys)[0]
        if layout.padding_key is not None:
            distinct = distinct[distinct != layout.padding_key]
        batch = CPU.new_store(replace(layout, dtype=layout.read_dtype, counted=False))
        batch.write(distinct, self.read(distinct, missing).reshape(len(distinct), layout.width))
        return batch.pool(keys, offsets, mode, weights, "zeros", winners)

    def export(self, names: Sequence[str], size: int, start: int = 0) -> Iterator[Chunk]:
        """Shard by shard, the rows that there are at first. This needs no lock."""
        size = min(size, 1 + _EXPORT_BYTES // (8 + self.layout.width * self.layout.dtype.itemsize))
        for shard, (rows, _, _, removals, _) in enumerate(self._sizes()):
            for at in range(start, rows, size):
                request = self.part, names, at, min(size, rows - at), removals
                (chunk,) = checked(self.session.read("export", {shard: request}))
                if chunk is None:
                    raise RuntimeError(
                        "rows were removed during iteration; iterate over table.keys() instead"
                    )
                yield {name: column.copy() for name, column in chunk.items()}  # Ray's are read-only
            start = max(start - rows, 0)

    # ---- Writing

    def _shares_to_write(self, keys: Array, counts: Array | None) -> list[Share]:
        self.routing.check(keys, self.layout.padding_key)
        return self.routing.shares(keys, counts)

    def _sums(self, terms: Gradient) -> list[Gradient]:
        """For each shard, its distinct keys with their sums and counts."""
        self.routing.check(terms.keys, self.layout.padding_key)
        return [CPU.reduce_by_key(terms.take(at)) for at in self.routing.positions(terms.keys)]

    def _write_rows(self, method: str, arguments: list[tuple[Array, Array, Array]]) -> list[Array]:
        """Rows so large that they would undo another handle's proof are written under a hold."""
        ceiling = self.session.terms.ceiling
        largest = max(0.0 if rows is None else kernels.largest(rows) for _, rows, _ in arguments)
        if ceiling is not None and largest <= ceiling.values:
            return self.session.write(method, arguments)
        with self.session.hold():
            return self.session.write(method, arguments)

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        shares, is_new = self._shares_to_write(keys, counts), np.zeros(len(keys), bool)
        arguments = [
            (s.keys, None if rows is None else CPU.copy_rows(rows, s.last(), None, True), s.counts)
            for s in shares
        ]
        for share, answer in zip(shares, self._write_rows("write", arguments), strict=True):
            is_new[share.first()] = answer
        return is_new

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        sums = self._sums(Gradient(keys, rows, counts=counts))
        self._write_rows("add", [(each.keys, each.rows, each.counts) for each in sums])

    def touch(self, keys: Array, counts: Array | None) -> None:
        self.session.write("touch", [(s.keys, s.counts) for s in self.routing.shares(keys, counts)])

    def erase(self, keys: Array) -> Array:
        arguments = [(share.keys,) for share in self.routing.shares(keys)]
        return np.concatenate(self.session.write("erase", arguments))

    def _finite_sums(self, gradient: Gradient) -> tuple[list[Gradient], float]:
        """`_sums`, and their largest magnitude."""
        sums, largest = self._sums(gradient), 0.0
        for each in sums:
            each.largest = kernels.largest(each.rows)
            if not math.isfinite(each.largest):
                raise overflow_error(each.keys[np.isfinite(each.rows).all(axis=1).argmin()])
            largest = max(largest, each.largest)
        return sums, largest

    def check(self, gradient: Gradient, rule: Rule) -> None:
        self.routing.check(gradient.keys, None)
        weight = 1.0 if gradient.weights is None else kernels.largest(gradient.weights[None])
        bound = weight * kernels.largest(gradient.rows) * len(gradient.keys)
        if self.session.surely_fits(rule, bound):
            return
        sums, largest = self._finite_sums(gradient)
        if not self.session.surely_fits(rule, largest):
            optimizer = describe(self.session.mirror.optimizer)
            checked(self.session.read("check", {i: (g, optimizer) for i, g in enumerate(sums)}))

    def apply(self, gradient: Gradient, rule: Rule) -> None:
        sums, largest = self._finite_sums(gradient)
        self.session.step(sums, self.session.surely_fits(rule, largest))

    # ---- Whole stores

    def _on_each(self, method: str, arguments: Sequence[Sequence[object]]) -> None:
        with self.session.hold():
            self.session.write("on_store", [(self.part, method, *rest) for rest in arguments])

    def restore(self, chunk: Chunk) -> None:
        self.routing.check(chunk["keys"], None)
        shares = self.routing.positions(chunk["keys"])
        self._on_each("restore", [[{name: a[at] for name, a in chunk.items()}] for at in shares])

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        raise TypeError("shards make their own state, when the table is given an optimizer")

    def reserve(self, rows: int) -> None:
        self._on_each("reserve", [[self.routing.portion(rows, i)] for i in self.session.shards])

    def shrink(self) -> None:
        self._on_each("shrink", [()] * self.routing.shards)

    def clear(self) -> None:
        self._on_each("clear", [()] * self.routing.shards)
