"""The backend whose rows are on shards. Each distinct key of a batch travels once."""

from __future__ import annotations

import math
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from sparsetable._backend.config import LIMITS, Counters, TableConfig
from sparsetable._backend.fetched import Fetched, Spare, needs_found
from sparsetable._backend.interface import Outcome, Stats, empty_error
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.routing import RoutedBatch, Routing, as_max_rows
from sparsetable._backend.snapshot import RepeatedKeyError, Section, Snapshot, chunk_rows
from sparsetable._checks import whole_number
from sparsetable._shards.calls import Round
from sparsetable._shards.messages import Size
from sparsetable._shards.rows import ShardRows
from sparsetable._shards.session import Session, checked
from sparsetable._shards.transport import Transport
from sparsetable._store import CPU
from sparsetable._store.base import (
    MAX_ROWS,
    Array,
    Chunk,
    Gradient,
    TableChangedError,
    absent_error,
)
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.lock import Lock
from sparsetable._store.overflow import overflow_error
from sparsetable._store.signals import handle_signals, nested
from sparsetable.optim import Optimizer

_RECENT_KEYS = 1 << 20
_OWN_SETTINGS = ("missing", "returns_evicted")  # which each handle has for itself


class Step(NamedTuple):
    parts: list[Gradient]  # each shard's distinct keys, with their sums and counts
    largest: float  # a bound on the sums
    optimizer: Optimizer | None


class ShardedBackend:
    """One handle on the shards. Each of them admits and evicts by itself."""

    device, is_shared, is_mapped = CPU, True, False

    def __init__(
        self, transport: Transport, trainer: int | None, timeout: float, owns: bool
    ) -> None:
        sections = transport.spec.height_sections
        self.routing = Routing(
            len(transport.spec.table_names), None if sections is None else tuple(sections)
        )
        self.session, self.lock, self._owns = Session(transport, trainer, timeout), Lock(), owns
        self._recent = deque[RoutedBatch](maxlen=2)  # two, since a prefetch precedes the update
        self._spare = Spare(pools_alone=True)

    @classmethod
    @contextmanager
    def starting(
        cls, transport: Transport, config: TableConfig, trainer: int, timeout: float
    ) -> Iterator[Self]:
        """On new, empty shards, which others can find once the block has filled them."""
        backend = cls(transport, trainer, timeout, owns=not transport.spec.detached)
        try:
            backend.session.start()
            with backend.session.opening():
                backend._reopen(Snapshot(config, Counters(), {}))
            yield backend
            backend.session.transport.publish()
        except BaseException:
            backend.close(destroy=True)
            raise

    def close(self, destroy: bool | None) -> None:
        with self.lock.writing:
            self.session.close(self._owns if destroy is None else destroy)

    # ---- Settings

    @property
    def config(self) -> TableConfig:
        return self.session.config

    def latest_config(self) -> TableConfig:
        return self.session.settings().config

    def configure(self, **settings: Any) -> Outcome:
        with self.lock.writing:
            config = replace(self.config, **settings)
            as_max_rows(config.max_rows, self.routing.shards)
            own = {name: getattr(config, name) for name in settings if name in _OWN_SETTINGS}
            optimizer = settings.get("optimizer")
            if optimizer is not None and optimizer.keeps_state_of(self.config.optimizer):
                own["optimizer"] = optimizer  # the rates go with each step
            shared = {name: getattr(config, name) for name in settings if name not in own}
            if shared:
                self.session.configure(shared)
            self.session.config = replace(self.config, **own)
            return self.session.outcome() if settings.keys() & LIMITS else Outcome()

    @property
    def version(self) -> object:
        return self.session.read_all("fingerprint")

    def _sizes(self, store: str = "rows") -> list[Size]:
        return self.session.read_all("size", store)

    @property
    def step(self) -> int:
        return min(size.step for size in self._sizes())

    def __len__(self) -> int:
        return sum(size.rows for size in self._sizes())

    def stats(self) -> Stats:
        with self.lock.reading:
            return Stats(*map(sum, zip(*self.session.read_all("stats"), strict=True)))

    # ---- Reading

    def _batch(self, keys: Array) -> RoutedBatch:
        """An update mostly has the keys of a recent lookup, whose division is then used again."""
        keys = keys.reshape(-1)
        for batch in tuple(self._recent):
            if np.array_equal(batch.keys[:8], keys[:8]) and np.array_equal(batch.keys, keys):
                return batch
        batch = RoutedBatch(keys, self.routing)
        if len(keys) <= _RECENT_KEYS:
            self._recent.append(batch)
        return batch

    def _checked_batch(self, keys: Array) -> RoutedBatch:
        self.routing.check(keys, self.config.layout.padding_key)
        return self._batch(keys)

    def _ask(self, batch: RoutedBatch, method: str, *arguments: object) -> Round:
        """Start a read on the shards that have any of the keys."""
        parts = enumerate(batch.split())
        return self.session.read(method, {i: (k, *arguments) for i, (k,) in parts if len(k)})

    def _fetch(self, keys: Array, missing: str, found: Array | None = None) -> Fetched:
        batch, tell_found = self._batch(keys), needs_found(missing, found)
        calls = self._ask(batch, "read", "init" if missing == "init" else "zeros", tell_found)
        answers = dict(zip(calls.shards, checked(calls), strict=True))
        rows, flags = (
            [answers.get(i, {}).get(name) for i in self.session.shards]
            for name in ("rows", "found")
        )
        return Fetched(batch, self.config.layout, rows, flags if tell_found else None)

    def _assemble(self, batch: RoutedBatch, calls: Round, out: Chunk) -> Chunk:
        """Fill columns, which have an entry for each key, from the shards' answers."""
        answers = dict(zip(calls.shards, checked(calls), strict=True))
        for name, column in out.items():
            batch.spread([answers.get(i, {}).get(name) for i in self.session.shards], column)
        return out

    def find(self, keys: Array, out: Array | None = None) -> Array:
        raise TypeError(
            "a ShardedTable has no index, since its rows have no one order; use has_key"
        )

    def has(self, keys: Array) -> Array:
        batch, out = self._batch(keys), {"found": np.empty(keys.size, bool)}
        with self.lock.reading:
            self._assemble(batch, self._ask(batch, "has"), out)
        return out["found"].reshape(keys.shape)

    def contains(self, key: int) -> bool:
        return bool(self.has(np.array([key], np.int64))[0])

    def gather(self, keys: Array, names: Sequence[str] | None = None) -> Chunk:
        # A lease brings news of an optimizer that another handle has assigned.
        with self.frozen if names is None else self.lock.reading:
            names = list(self.config.state_columns) if names is None else names
            batch, columns = self._batch(keys), self.config.stores["rows"]
            out = {n: np.empty((len(keys), *columns[n].shape), columns[n].dtype) for n in names}
            return self._assemble(batch, self._ask(batch, "gather", names), out)

    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Array:
        self.routing.check(keys, self.config.layout.padding_key)
        with self.lock.reading:
            return self._read(keys, missing, out, found)

    def prefetch(self, keys: Array, missing: str) -> Future[Array]:
        self.routing.check(keys, self.config.layout.padding_key)
        with self.lock.reading:
            return self.session.in_background(partial(self._read, keys.copy(), missing, None, None))

    def _read(self, keys: Array, missing: str, out: Array | None, found: Array | None) -> Array:
        return self._fetch(keys, missing, found).read(keys.shape, missing, out, found)

    def pool(
        self,
        keys: Array,
        offsets: Array,
        mode: str,
        weights: Array | None,
        missing: str,
        winners: Array | None = None,
    ) -> Array:
        self.routing.check(keys, self.config.layout.padding_key)
        with self.lock.reading:
            fetched = self._fetch(keys, missing)
        with self._spare.borrowed(fetched.layout) as rows:
            places = fetched.number(rows, missing)
            return rows.pool(places, offsets, mode, weights, "zeros", winners)

    def export(self, names: Sequence[str]) -> Chunk:
        with self.frozen:
            return self._section("rows").arrays(names, CPU)

    def scan(self, names: Sequence[str], size: int, store: str = "rows") -> Iterator[Chunk]:
        """Shard by shard."""
        size = min(size, chunk_rows(self.config.stores[store][name] for name in names))
        for shard, (rows, removals, _) in enumerate(self._sizes(store)):
            for at in range(0, rows, size):
                handle_signals()
                request = store, names, at, min(at + size, rows), removals
                (chunk,) = checked(self.session.read("copy_span", {shard: request}))
                yield {name: column.copy() for name, column in chunk.items()}  # Ray's are read-only

    def sample(self, count: int, random: np.random.Generator) -> Array:
        ends, keys = np.cumsum([size.rows for size in self._sizes()]), np.empty(count, np.int64)
        if count and not ends[-1]:
            raise empty_error()
        owners = ends.searchsorted(random.integers(ends[-1], size=count), "right")
        shares = zip(np.bincount(owners).tolist(), random.spawn(len(ends)), strict=False)
        requests = {shard: share for shard, share in enumerate(shares) if share[0]}
        calls = self.session.read("sample", requests)
        for shard, drawn in zip(calls.shards, checked(calls), strict=True):
            keys[owners == shard] = drawn
        return keys

    # ---- Writing

    def _write_rows(
        self, method: str, batch: RoutedBatch, rows: Array | None, counts: Array | None
    ) -> Outcome:
        """Rows so large that they would undo another handle's proof are written under a lease."""
        with self.lock.writing:
            ceiling = self.session.assumptions.ceiling
            largest = 0 if rows is None else kernels.largest(rows)
            is_harmless = ceiling is not None and largest <= ceiling.values
            parts = batch.split(rows, batch.counts(counts))
            return self.session.outcome(self.session.write(method, parts, not is_harmless))

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Outcome:
        batch, is_new = self._checked_batch(keys), np.zeros(len(keys), bool)
        rows = None if rows is None else CPU.copy_rows(rows, batch.last, None, gather=True)
        results, evicted = self._write_rows("write", batch, rows, counts)
        is_new[batch.first] = np.concatenate(results)
        return Outcome(is_new, evicted)

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> Outcome:
        batch = self._checked_batch(keys)
        outcome = self._write_rows("add", batch, batch.sums(Gradient(keys, rows))[0], counts)
        return Outcome(None, outcome.evicted)

    def touch(self, keys: Array, counts: Array | None = None) -> Outcome:
        batch = self._batch(keys)
        with self.lock.writing:
            self.session.write("touch", batch.split(batch.counts(counts)))
            return self.session.outcome()

    def erase(self, keys: Array, must_exist: bool = False) -> Outcome:
        with self.lock.writing:
            if must_exist and not (found := self.has(keys)).all():
                raise absent_error(keys[~found].tolist())
            return Outcome(sum(self.session.write("erase", self._batch(keys).split())))

    def expire(self, older_than: int) -> Outcome:
        with self.lock.writing:
            return self.session.outcome(sum(self.session.write_all("expire", older_than)))

    def _on_all(self, method: str, *arguments: Any) -> None:
        with self.lock.writing:
            self.session.write_all(method, *arguments)

    def reserve(self, rows: int) -> None:
        if whole_number("capacity", rows, 0, self.routing.shards * MAX_ROWS):
            self._on_all("reserve", rows)

    def shrink(self) -> None:
        self._on_all("shrink")

    def clear(self) -> None:
        self._on_all("clear")

    # ---- Steps

    def _divide(self, gradient: Gradient, optimizer: Optimizer | None) -> Step:
        if self.config.optimizer is None:
            with self.frozen:  # which brings news of one that another handle has assigned
                pass
        batch = self._checked_batch(gradient.keys)
        sums, largest = batch.sums(gradient)
        if not math.isfinite(largest):
            raise overflow_error(batch.keys[batch.first[~np.isfinite(sums).all(axis=1)].min()])
        parts = batch.split(sums, batch.counts(gradient.counts))
        gradients = [
            Gradient(k, rows, None, None, n, largest, is_summed=True) for k, rows, n in parts
        ]
        return Step(gradients, largest, optimizer)

    def prepare(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Step:
        """The shards' memory is not held for it, so `commit` may raise PartialWriteError."""
        step = self._divide(gradient, optimizer)
        if not self.session.surely_fits(optimizer, step.largest):
            rates = optimizer or self.config.optimizer
            checked(self.session.read("check", {i: (g, rates) for i, g in enumerate(step.parts)}))
        return step

    def commit(self, step: Step) -> Outcome:
        with self.lock.writing:
            proven = self.session.surely_fits(step.optimizer, step.largest)
            self.session.step(step.parts, step.optimizer, proven)
            return self.session.outcome()

    def update(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Outcome:
        """The shards check an unproven step themselves, with the other trainers' parts of it."""
        return self.commit(self._divide(gradient, optimizer))

    # ---- Whole tables

    @property
    def frozen(self) -> AbstractContextManager[None, None]:
        """It keeps the other handles' writers out too."""
        return nested(self.lock.frozen, self.session.lease())

    def _section(self, store: str) -> Section:
        writes, rows = self.session.writes, sum(size.rows for size in self._sizes(store))

        def chunks(names: Sequence[str]) -> Iterator[Chunk]:
            for chunk in self.scan(names, MAX_ROWS, store):
                if self.session.writes != writes:
                    break
                yield chunk
            if self.session.writes != writes:  # a signal handler has written, under this lease
                raise TableChangedError

        return Section(self.config.stores[store], rows, chunks)

    def snapshot(self, since: str | None = None, state: bool = True) -> Snapshot:
        """Never a delta: shards write their own."""
        stores = self.config.stores if state else ["rows"]
        return replace(self.session.settings(), sections={s: self._section(s) for s in stores})

    def mark(self, name: str, state: bool = True, instead_of: str | None = None) -> None:
        pass

    def unmark(self, name: str) -> None:
        pass

    def require_room_for(self, config: TableConfig) -> None:
        as_max_rows(config.max_rows, self.routing.shards)
        config.require_unquantized()
        if (config.shape, config.dtype) != (self.config.shape, self.config.dtype):
            raise ValueError(
                f"the stored rows are {config.dim} of {config.dtype}, and this table's are "
                f"{self.config.dim} of {self.config.dtype}; use ShardedTable.load for a new table"
            )

    def _reopen(self, snapshot: Snapshot) -> None:
        """Become an empty table with the snapshot's settings and counters, on the same shards."""
        make = partial(
            ShardRows,
            replace(snapshot, sections={}),
            self.session.transport.spec.tiers,
            self.routing,
        )
        makers = [partial(make, shard) for shard in self.session.shards]
        self.session.open(makers, snapshot.config.missing)

    def restore(self, *snapshots: Snapshot, **settings: Any) -> Outcome:
        """If it stops halfway, the rows are dropped: there is no room for two tables."""
        (snapshot, *deltas), outcome = snapshots, Outcome()
        if snapshot.is_delta:
            raise TypeError("shards take deltas only from a checkpoint's folder")
        if deltas or settings:
            local = LocalBackend(snapshots[-1].config.succeeding(self.config), CPU)
            outcome, snapshot = local.restore(*snapshots, **settings), local.snapshot()
        self.require_room_for(snapshot.config)
        if self.routing.height_sections is not None:
            for chunk in snapshot.sections["rows"].chunks(["keys"]):
                self.routing.check(CPU.asarray(chunk["keys"]), None)
        with self.lock.writing, self.session.opening():
            self._reopen(snapshot)
            for store, section in snapshot.sections.items():
                for chunk in section.chunks(section.names):
                    self._put(store, {name: CPU.asarray(rows) for name, rows in chunk.items()})
                if self._section(store).rows != section.rows:
                    raise RepeatedKeyError(store)
            if "optimizer" in settings:  # the caller's own object, which it may go on changing
                self.session.config = replace(self.config, optimizer=settings["optimizer"])
        return outcome

    def _put(self, store: str, chunk: Chunk) -> None:
        self.routing.check(chunk["keys"], None)
        positions = self.routing.positions(chunk["keys"])
        parts = [(store, {name: rows[at] for name, rows in chunk.items()}) for at in positions]
        self.session.write("put", parts, leased=True)

    def sibling(self, device: str) -> Self:
        """On new shards, with a name of its own and one trainer."""
        require_cpu(device)
        transport, name = self.session.transport, f"table-{secrets.token_hex(4)}"
        spec = replace(
            transport.spec,
            id=secrets.token_hex(8),
            name=name,
            table_names=[f"{name}/{shard}" for shard in self.session.shards],
            epmap=None,
            trainers=None,
            detached=False,
        )
        with self.starting(transport.sibling(spec), self.config, 0, self.session.timeout) as twin:
            twin.configure(returns_evicted=self.config.returns_evicted)
        return twin


def require_cpu(device: Any) -> None:
    if str(device) != "cpu":
        raise ValueError(
            f"a ShardedTable is on the CPU, got device={str(device)!r}. Move the rows that it "
            "returns, or save it and open that with sparsetable.load(path, device=...)."
        )
