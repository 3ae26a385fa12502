"""The backend whose rows are divided among ranks, each of which has a local one for its keys.

A call that names keys is made by all ranks together, each with its own. What describes the rows
without naming them, such as `len` and `export`, is about this rank's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, pairwise
from typing import Any, NamedTuple, NoReturn, Self
from zlib import crc32

import numpy as np

from sparsetable._backend.config import TableConfig
from sparsetable._backend.fetched import Fetched, Spare, needs_found
from sparsetable._backend.interface import Outcome, Stats, empty_error
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.ranks import Call, Messages, Ranks
from sparsetable._backend.routing import Routing
from sparsetable._backend.snapshot import Section, Snapshot
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Gradient, absent_error, join_chunks, matrix
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.futures import at_once
from sparsetable.optim import Optimizer

_INIT, _FOUND = 1, 2  # what a read wants: first values for absent keys; to know which those are


@dataclass(frozen=True)
class _Withheld(Snapshot):
    """Only a copy on the same ranks may read the rows, since they are not the whole table."""

    own: Snapshot | None = None

    def held(self) -> Snapshot:
        return self.own or self


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "this table is divided among the ranks, and each has only some of its rows. Call "
        "sparsetable.torch.save on every rank; sparsetable.torch.load then fills a model on any "
        "number of ranks, or in one process."
    )


class _NoSections(Mapping[str, Section]):
    """It refuses even on a rank that has no rows, which would pass for an empty table."""

    __getitem__ = __iter__ = __len__ = _refuse


class CollectiveBackend:
    """One rank's end of a table. Each rank admits and evicts by itself."""

    is_shared = is_mapped = False

    def __init__(self, local: LocalBackend, ranks: Ranks, subject: int) -> None:
        """`local` is empty, and this is to be filled by `restore`."""
        self.local, self.ranks, self.subject = local, ranks, subject
        self.routing, self.device, self.config = Routing(ranks.size), local.device, local.config
        self._spare, self._copies = Spare(), count()

    def latest_config(self) -> TableConfig:
        return self.config

    # ---- This rank's rows

    @property
    def version(self) -> object:
        return self.local.version

    @property
    def step(self) -> int:
        return self.local.step

    def __len__(self) -> int:
        return len(self.local)

    def stats(self) -> Stats:
        return self.local.stats()

    def find(self, keys: Array, out: Array | None = None) -> Array:
        return self.local.find(keys, out)

    def export(self, names: Sequence[str]) -> Chunk:
        return self.local.export(names)

    def scan(self, names: Sequence[str], size: int) -> Iterator[Chunk]:
        return self.local.scan(names, size)

    def reserve(self, rows: int) -> None:
        self.local.reserve(self.routing.portion(rows, self.ranks.rank))

    def shrink(self) -> None:
        self.local.shrink()

    def clear(self) -> None:
        self.local.clear()

    # ---- Reading

    def _fetch(self, keys: Array, missing: str, found: Array | None = None) -> Fetched:
        with self.device.active():
            keys = CPU.asarray(keys).reshape(-1)
        return fetch([self], keys, [0, len(keys)], [missing], found)[0][0]

    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Array:
        fetched = self._fetch(keys, missing, found)
        return self._on_host(lambda *a: fetched.read(keys.shape, missing, *a), out, found)

    def pool(
        self,
        keys: Array,
        offsets: Array,
        mode: str,
        weights: Array | None,
        missing: str,
        winners: Array | None = None,
    ) -> Array:
        fetched = self._fetch(keys, missing)
        offsets, weights = _to(CPU, offsets, weights)
        with self._spare.borrowed(fetched.layout) as rows:
            bags = fetched.number(rows, missing), offsets, mode, weights, "zeros"
            return self._on_host(lambda winners: rows.pool(*bags, winners), winners)

    def prefetch(self, keys: Array, missing: str) -> Future[Array]:
        """An exchange in the background would not be in the same order on every rank."""
        return at_once(self.read, keys, missing)

    def _on_host(self, compute: Callable[..., Array], *outputs: Array | None) -> Array:
        """The result of `compute`, which may also write to `outputs`, on the table's device."""
        if self.device is CPU:
            return compute(*outputs)
        with self.device.active():
            copies = _to(CPU, *outputs)
            result = compute(*copies)
            for output, copy in zip(outputs, copies, strict=True):
                if output is not None:
                    output[...] = self.device.asarray(copy)
            return outputs[0] if result is copies[0] else self.device.asarray(result)

    def _ask(
        self, call: Call, subject: int, act: Callable[..., Chunk], keys: Array, *more: Any
    ) -> Chunk:
        """Have each key's owner `act` on it, and on its entries of `more`, for all ranks at once.

        `act` may give columns with an entry for each of its keys. Those come back in batch order.
        """
        ranks, columns = self.ranks, _to(CPU, keys, *more)
        positions = self.routing.positions(columns[0])
        parts = [[None if a is None else a[at] for a in columns] for at in positions]
        asked = ranks.swap_objects(call, subject, lambda: parts)

        def answer() -> list[Chunk]:
            joined = [None if a[0] is None else np.concatenate(a) for a in zip(*asked, strict=True)]
            ends = np.cumsum([len(each[0]) for each in asked])[:-1]
            result = act(*_to(self.device, *joined))
            split = {name: np.split(CPU.asarray(rows), ends) for name, rows in result.items()}
            return [{name: split[name][rank] for name in split} for rank in range(ranks.size)]

        with self.device.active():
            answers = join_chunks(ranks.swap_objects(Call.ANSWER, subject, answer)) or {}
            order = np.argsort(np.concatenate(positions))
            return {name: self.device.asarray(rows[order]) for name, rows in answers.items()}

    def has(self, keys: Array) -> Array:
        found = self._ask(
            Call.READ, self.subject, lambda own: {"found": self.local.has(own)}, keys.reshape(-1)
        )
        return found["found"].reshape(keys.shape)

    def contains(self, key: int) -> bool:
        return bool(self.has(np.array([key], np.int64))[0])

    def gather(self, keys: Array, names: Sequence[str] | None = None) -> Chunk:
        return self._ask(Call.READ, self.subject, lambda own: self.local.gather(own, names), keys)

    def sample(self, count: int, random: np.random.Generator) -> Array:
        """From all ranks' rows."""
        ranks, subject = self.ranks, hash((self.subject, crc32(b"sample")))
        ends = np.cumsum(ranks.gather(Call.READ, subject, lambda: len(self)))

        def choose() -> Array:
            if count and not ends[-1]:
                raise empty_error()
            return ends.searchsorted(random.integers(max(ends[-1], 1), size=count), "right")

        owners = ranks.agree(Call.READ, subject, choose)
        shares = np.bincount(owners, minlength=ranks.size).tolist(), random.spawn(ranks.size)
        asked = ranks.swap_objects(Call.READ, subject, lambda: list(zip(*shares, strict=True)))
        drawn = ranks.swap(
            Call.ANSWER, subject, lambda: [_to(CPU, self.local.sample(*each)) for each in asked]
        )
        keys = np.empty(count, np.int64)
        keys[owners.argsort(kind="stable")] = np.concatenate([each for (each,) in drawn])
        with self.device.active():
            return self.device.asarray(keys)

    # ---- Writing. The ranks' batches count as one, in order of rank.

    def _write(self, method: str, keys: Array, *more: Any) -> tuple[Outcome, Chunk]:
        """This rank's outcome, and what its own keys gave."""
        outcomes: list[Outcome] = []

        def act(*columns: Any) -> Chunk:
            outcomes.append(outcome := getattr(self.local, method)(*columns))
            return {"is_new": outcome.result} if method == "write" else {}

        kind = crc32(repr([method, *(each is None for each in more)]).encode())
        results = self._ask(Call.WRITE, hash((self.subject, kind)), act, keys, *more)
        return outcomes[0], results

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Outcome:
        outcome, results = self._write("write", keys, rows, counts)
        return Outcome(results["is_new"], outcome.evicted)

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> Outcome:
        return self._write("add", keys, rows, counts)[0]

    def touch(self, keys: Array, counts: Array | None = None) -> Outcome:
        return self._write("touch", keys, counts)[0]

    def erase(self, keys: Array, must_exist: bool = False) -> Outcome:
        if must_exist:
            own = keys[~self.has(keys)].tolist()
            if absent := list(chain(*self.ranks.gather(Call.WRITE, self.subject, lambda: own))):
                raise absent_error(absent)
        return self._total(self._write("erase", keys)[0])

    def expire(self, older_than: int) -> Outcome:
        self.ranks.agree(Call.WRITE, self.subject, lambda: None)
        return self._total(self.local.expire(older_than))

    def _total(self, own: Outcome) -> Outcome:
        counts = self.ranks.gather(Call.WRITE, self.subject, lambda: own.result)
        return Outcome(sum(counts), own.evicted)

    def prepare(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Any:
        def compose() -> Messages:
            with self.device.active():
                return self.by_owner(self.device.reduce_by_key(gradient))

        (own,) = joined_terms([self], self.ranks.swap(Call.UPDATE, self.subject, compose))
        prepare = partial(self.local.prepare, own, optimizer)
        return self.ranks.agree(Call.CHECK, self.subject, prepare)

    def by_owner(self, gradient: Gradient, divisor: int = 1) -> list[tuple[Array, ...]]:
        """For each rank, `columns_of` its keys' terms. Each term must have a row and a count."""
        keys, counts, rows = columns_of(gradient)
        columns = kernels.terms_by_owner(keys, counts, rows, self.ranks.size, divisor)
        return list(zip(*columns, strict=True))

    def commit(self, step: Any) -> Outcome:
        return self.local.commit(step)

    def update(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Outcome:
        return self.commit(self.prepare(gradient, optimizer))

    # ---- Settings and whole tables, which need no word with the other ranks

    def _own(self, settings: dict[str, Any]) -> dict[str, Any]:
        if "max_rows" not in settings:
            return settings
        return settings | {"max_rows": self.routing.limit(settings["max_rows"], self.ranks.rank)}

    def configure(self, **settings: Any) -> Outcome:
        max_rows = replace(self.config, **settings).max_rows
        outcome = self.local.configure(**self._own(settings))
        self.config = replace(self.local.config, max_rows=max_rows)
        return outcome

    @property
    def frozen(self) -> AbstractContextManager[None, None]:
        return self.local.frozen

    def snapshot(self, since: str | None = None, state: bool = True) -> Snapshot:
        own = self.local.snapshot(since, state)
        return _Withheld(self.config, own.counters, _NoSections(), own.is_delta, own=own)

    def restore(self, *snapshots: Snapshot, **settings: Any) -> Outcome:
        """Keep this rank's keys, of snapshots that have at least those."""
        last = snapshots[-1]
        if isinstance(last, _Withheld) and last.own is not None:
            own = [last.own]
        else:
            own = self.routing.shard_of(snapshots, self.ranks.rank)
        outcome = self.local.restore(*own, **self._own(settings))
        max_rows = settings.get("max_rows", last.config.max_rows)
        self.config = replace(self.local.config, max_rows=max_rows)
        return outcome

    def stage(self, *snapshots: Snapshot) -> Snapshot:
        own = self.local.stage(*self.routing.shard_of(snapshots, self.ranks.rank))
        return _Withheld(snapshots[-1].config, own.counters, _NoSections(), own=own)

    def sibling(self, device: str) -> Self:
        subject = hash((self.subject, next(self._copies)))
        return type(self)(self.local.sibling(device), self.ranks, subject)

    def mark(self, name: str, state: bool = True, instead_of: str | None = None) -> None:
        self.local.mark(name, state, instead_of)

    def unmark(self, name: str) -> None:
        self.local.unmark(name)


def _to(device: Any, *arrays: Array | None) -> list[Array]:
    return [None if array is None else device.asarray(array) for array in arrays]


def subject_of(backends: Sequence[CollectiveBackend]) -> int:
    return hash(tuple(backend.subject for backend in backends))  # equal in every process


class _Batch(NamedTuple):
    keys: Array
    places: Array

    def spread(self, parts: Sequence[Array], out: Array) -> Array:
        rows = np.concatenate(parts)
        CPU.copy_rows(matrix(rows), self.places, matrix(out), gather=True)
        return out


def fetch(
    backends: Sequence[CollectiveBackend],
    keys: Array,
    starts: Sequence[int],
    missing: Sequence[str],
    found: Array | None = None,
) -> tuple[list[Fetched], Array]:
    """The rows of some tables on the same ranks, in one exchange; and all their batches' places.

    Table i has keys[starts[i]:starts[i + 1]], which are on the host.
    """
    size, places = backends[0].ranks.size, kernels.empty(keys.shape, np.int64)
    batches = [_Batch(keys[start:stop], places[start:stop]) for start, stop in pairwise(starts)]
    answers = request_rows(
        backends,
        missing,
        lambda: [kernels.number_by_owner(k, size, at) for k, at in batches],
        found,
    )
    columns, told = zip(*answers, strict=True), [needs_found(rule, found) for rule in missing]
    return [
        Fetched(batch, backend.config.layout, next(columns), next(columns) if is_told else None)
        for backend, batch, is_told in zip(backends, batches, told, strict=True)
    ], places


def request_rows(
    backends: Sequence[CollectiveBackend],
    missing: Sequence[str],
    divide: Callable[[], Sequence[Sequence[Array]]],
    found: Array | None = None,
) -> Messages:
    """Each rank's rows of each table, and after those that `needs_found`, which keys it has.

    `divide` gives each table's distinct keys, rank by rank.
    """
    ranks, subject = backends[0].ranks, subject_of(backends)
    wants = [_INIT * (rule == "init") + _FOUND * needs_found(rule, found) for rule in missing]

    def ask() -> Messages:
        return [(np.array(wants, np.uint8), *own) for own in zip(*divide(), strict=True)]

    asked = ranks.swap(Call.READ, subject, ask)
    return ranks.swap(Call.ANSWER, subject, lambda: [_answer(backends, *each) for each in asked])


def _answer(backends: Sequence[CollectiveBackend], wants: Array, *keys: Array) -> list[Array]:
    answer = []
    for backend, want, own in zip(backends, wants.tolist(), keys, strict=True):
        missing, device = "init" if want & _INIT else "zeros", backend.device
        if device is CPU and not want & _FOUND:
            answer.append(matrix(backend.local.read(own, missing)))
            continue
        with device.active():
            found = device.xp.empty(len(own), bool)
            answer += _to(
                CPU, matrix(backend.local.read(device.asarray(own), missing, None, found))
            )
            answer += _to(CPU, found) if want & _FOUND else ()
    return answer


def columns_of(gradient: Gradient) -> Sequence[Array]:
    """A gradient as a part of a message."""
    columns = gradient.keys, gradient.counts, gradient.rows
    return columns if type(gradient.rows) is np.ndarray else _to(CPU, *columns)


def joined_terms(backends: Sequence[CollectiveBackend], messages: Messages) -> list[Gradient]:
    """All ranks' terms in order of rank, from messages that have `columns_of` each table's."""
    gradients, columns = [], map(np.concatenate, zip(*messages, strict=True))
    for backend, keys, counts, rows in zip(backends, columns, columns, columns, strict=True):
        if (device := backend.device) is not CPU:
            with device.active():
                keys, counts, rows = _to(device, keys, counts, rows)
        gradients.append(Gradient(keys, rows, None, None, counts))
    return gradients
