"""A local table's stores, taken together: what a snapshot reads, and what a restore replaces."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sparsetable._backend.changes import ChangeLog
from sparsetable._backend.config import WAITING, Counters, TableConfig, as_tiers
from sparsetable._backend.policy import Edit
from sparsetable._backend.snapshot import RepeatedKeyError, Section, Snapshot, chunk_rows
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Device, PackedIndex, Store, TableChangedError
from sparsetable._store.spill.store import SpilledStore

_IDENTITIES = itertools.count(secrets.randbits(62))  # random, to differ between processes


class Stores:
    """The "rows" and, if the table learns, the keys that are "waiting". They share one lock."""

    def __init__(self, config: TableConfig, device: Device) -> None:
        config.require_runs_on(device)
        self.rows = _new_rows(config, device)
        self.logs = {"rows": ChangeLog(self.rows)}
        self._verifiers: dict[str, Callable[[str], None]] = {}  # of stores that are mapped
        self._identity = next(_IDENTITIES)
        if config.layout.learns:
            self.logs["waiting"] = ChangeLog(device.new_store(WAITING))
            self.logs["waiting"].store.share_lock(self.rows.lock)
            with device.active():
                self.rows.set_states(config.state_columns, keep=False)

    @property
    def version(self) -> tuple[int, int]:
        return self._identity, sum(log.store.version for log in self.logs.values())

    def named(self, state: bool) -> dict[str, ChangeLog]:
        """Those that are saved with `state`, or without."""
        return self.logs if state else {"rows": self.logs["rows"]}

    def set_counters(self, counters: Counters) -> None:
        for log in self.logs.values():
            log.store.step = counters.step
            log.store.cancel_plans()
        self.rows.created = counters.admitted

    # ---- Reading

    def section(self, name: str, since: str | None = None) -> Section:
        """Read it while the table is frozen. It raises if this thread writes meanwhile."""
        store, version = self.logs[name].store, self.version
        rows, verify = len(store), self._verifiers.get(name, lambda column: None)

        def spans(names: Sequence[str]) -> Iterator[Chunk]:
            for column in names:
                verify(column)  # or its damage would be passed on under a fresh checksum
            yield from store.stream(names, chunk_rows(store.columns[column] for column in names))

        def index() -> PackedIndex | None:
            verify("index")
            return store.export_index()

        def chunks(names: Sequence[str]) -> Iterator[Chunk]:
            stream = spans(names) if delta is None else delta.chunks(names)
            while self.version == version:
                if (chunk := next(stream, None)) is None:
                    return
                yield chunk
            raise TableChangedError

        delta = None if since is None else self.logs[name].since(since)
        if delta is None:
            return Section(store.columns, rows, chunks, index=index)
        return replace(delta, chunks=chunks)

    # ---- Writing

    def fill(self, snapshots: Sequence[Snapshot]) -> None:
        """Fill new stores, which no other thread has. After an error they are of no use."""
        self.set_counters(snapshots[-1].counters)  # rows without usage get this step's
        for name, section in snapshots[0].sections.items():
            if section.mapped is None and not self.logs[name].store.load(section):
                raise RepeatedKeyError(name)
            if section.mapped is not None:
                columns, index, self._verifiers[name] = section.mapped
                self.logs[name].store.borrow(columns, index)
        for name, section in _sections(snapshots[1:]):
            _apply(section, self.logs[name].store)

    def plan_deltas(self, effects: dict[str, tuple[Chunk, Array]]) -> list[Edit]:
        edits = []
        for name, (rows, erased) in effects.items():
            edits.append(edit := Edit(self.logs[name], self.logs[name].store.plan_put(rows)))
            edit.plan_erase(erased)
        return edits

    def net_effect(self, deltas: Sequence[Snapshot]) -> dict[str, tuple[Chunk, Array]]:
        """For each store, the rows that the deltas leave written, and the keys left erased."""
        effects, device = {}, self.rows.device
        for name in {name for name, _ in _sections(deltas)}:
            sections = [section for store, section in _sections(deltas) if store == name]
            layout, names = self.logs[name].store.layout, sections[0].names
            written = device.new_store(layout)
            written.set_states(
                {n: sections[0].columns[n] for n in names if n not in layout.columns}, False
            )
            erased = device.xp.concatenate([_apply(section, written) for section in sections])
            rows = {column: written.column(column) for column in names}
            effects[name] = rows, erased[~written.has(erased)]
        return effects


def _new_rows(config: TableConfig, device: Device) -> Store:
    if config.cache_rows is None:
        return device.new_store(config.layout)
    as_tiers(config.cache_rows, config.spill, on_cpu=device is CPU)
    return SpilledStore(config.layout, device, config.cache_rows, config.spill)


def _sections(snapshots: Sequence[Snapshot]) -> Iterator[tuple[str, Section]]:
    return (item for snapshot in snapshots for item in snapshot.sections.items())


def _apply(delta: Section, store: Store) -> Array:
    """Change a store that no other thread has. Returns the keys that the delta erases."""
    asarray = store.device.asarray
    if len(erased := asarray(delta.erased())):
        store.run(store.plan_erase(erased))
    for chunk in delta.chunks(delta.names):
        store.put({name: asarray(rows) for name, rows in chunk.items()})
    return erased
