"""A backend over two local ones, to show that the interface is all that a new backend needs."""

from dataclasses import replace

import numpy as np

import sparsetable as st
from sparsetable._backend.interface import Outcome, Stats, empty_error, removed_error
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.routing import Routing
from sparsetable._backend.snapshot import Snapshot
from sparsetable._store import CPU
from sparsetable._store.base import absent_error, join_chunks
from sparsetable._store.futures import at_once
from sparsetable._store.lock import Lock

ROUTING = Routing(2)


def portion(rows, half):
    return rows and ROUTING.portion(rows, half)


def joined(outcomes, result=None):
    return Outcome(result, join_chunks(outcome.evicted for outcome in outcomes))


def pick(at, *arrays):
    return [None if array is None else array[at] for array in arrays]


class Halves:
    """Each key is in one of two tables, by its hash. Like shards, each evicts by itself."""

    device, is_shared, is_mapped = CPU, False, False

    def __init__(self, config):
        self.config, self.lock = config, Lock()
        configs = [replace(config, max_rows=portion(config.max_rows, i)) for i in range(2)]
        self.halves = [LocalBackend(each, CPU) for each in configs]

    def split(self, keys):
        """Each half, with the positions of its keys."""
        owners = ROUTING.owners(keys.reshape(-1))
        return [(half, np.flatnonzero(owners == i)) for i, half in enumerate(self.halves)]

    def latest_config(self):
        return self.config

    @property
    def version(self):
        return [half.version for half in self.halves]

    @property
    def step(self):
        return self.halves[0].step

    @property
    def frozen(self):
        return self.lock.frozen

    # ---- Reading

    def __len__(self):
        return self.stats().rows

    def stats(self):
        with self.lock.reading:
            return Stats(*map(sum, zip(*(half.stats() for half in self.halves), strict=True)))

    def contains(self, key):
        return bool(self.has(np.array(key)))

    def has(self, keys):
        return self.find(keys) >= 0

    def find(self, keys, out=None):
        slots, start = np.empty(keys.size, np.int64) if out is None else out.reshape(-1), 0
        with self.lock.reading:
            for half, at in self.split(keys):
                own = half.find(keys.reshape(-1)[at])
                slots[at], start = np.where(own < 0, -1, start + own), start + len(half)
        return slots.reshape(keys.shape)

    def read(self, keys, missing, out=None, found=None):
        layout, flat = self.config.layout, keys.reshape(-1)
        out = np.empty(keys.shape + layout.shape, layout.read_dtype) if out is None else out
        rows = out.reshape(keys.size, *layout.shape)
        with self.lock.reading:
            present = self.has(flat)
            if missing == "error" and (absent := ~present & (flat != layout.padding_key)).any():
                raise absent_error(flat[absent].tolist())
            for half, at in self.split(keys):
                rows[at] = half.read(flat[at], missing, rows[at])
        if found is not None:
            found[...] = present.reshape(keys.shape)
        return out

    def pool(self, keys, offsets, mode, weights, missing, winners=None):
        layout = self.config.layout
        own = LocalBackend(replace(self.config, dtype=layout.read_dtype, max_rows=None), CPU)
        kept = keys[keys != layout.padding_key]
        own.write(kept, self.read(kept, missing).reshape(len(kept), layout.width))
        return own.pool(keys, offsets, mode, weights, missing, winners)

    def prefetch(self, keys, missing):
        return at_once(self.read, keys, missing)

    def gather(self, keys, names=None):
        with self.lock.reading:
            parts = self.split(keys)
            chunks = [half.gather(keys[at], names) for half, at in parts]
        order = np.argsort(np.concatenate([at for _, at in parts]))
        return {name: rows[order] for name, rows in (join_chunks(chunks) or {}).items()}

    def export(self, names):
        with self.lock.reading:
            return join_chunks(half.export(names) for half in self.halves)

    def scan(self, names, size):
        def removals():
            return [half.removals("rows") for half in self.halves]

        before, rows = removals(), self.export(names)
        for at in range(0, len(rows[names[0]]), size):
            if removals() != before:
                raise removed_error()
            yield {name: column[at : at + size] for name, column in rows.items()}

    def sample(self, count, random):
        if count and not len(self):
            raise empty_error()
        is_first = random.integers(len(self), size=count) < len(self.halves[0])
        keys = np.empty(count, np.int64)
        for half, at in zip(self.halves, (is_first, ~is_first), strict=True):
            keys[at] = half.sample(at.sum(), random)
        return keys

    # ---- Writing

    def on_each(self, method, keys, *columns):
        with self.lock.writing:
            return [getattr(h, method)(*pick(at, keys, *columns)) for h, at in self.split(keys)]

    def write(self, keys, rows, counts=None):
        outcomes, is_new = self.on_each("write", keys, rows, counts), np.empty(len(keys), bool)
        for (_, at), outcome in zip(self.split(keys), outcomes, strict=True):
            is_new[at] = outcome.result
        return joined(outcomes, is_new)

    def add(self, keys, rows, counts=None):
        return joined(self.on_each("add", keys, rows, counts))

    def touch(self, keys, counts=None):
        return joined(self.on_each("touch", keys, counts))

    def erase(self, keys, must_exist=False):
        with self.lock.writing:
            if must_exist and not (found := self.has(keys)).all():
                raise absent_error(keys[~found].tolist())
            return Outcome(sum(outcome.result for outcome in self.on_each("erase", keys)))

    def on_both(self, call):
        with self.lock.writing:
            return [call(half, i) for i, half in enumerate(self.halves)]

    def expire(self, older_than):
        outcomes = self.on_both(lambda half, _: half.expire(older_than))
        return joined(outcomes, sum(outcome.result for outcome in outcomes))

    def prepare(self, gradient, optimizer=None):
        with self.lock.writing:
            parts = self.split(gradient.keys)
            return [half.prepare(gradient.take(at), optimizer) for half, at in parts]

    def commit(self, step):
        return joined(self.on_both(lambda half, i: half.commit(step[i])))

    def update(self, gradient, optimizer=None):
        with self.lock.writing:
            return self.commit(self.prepare(gradient, optimizer))

    def configure(self, **settings):
        def configure(half, i):
            limit = {"max_rows": portion(config.max_rows, i)} if "max_rows" in settings else {}
            return half.configure(**settings | limit)

        with self.lock.writing:
            config = replace(self.config, **settings)
            outcomes, self.config = self.on_both(configure), config
        return joined(outcomes)

    def reserve(self, rows):
        self.on_both(lambda half, i: half.reserve(portion(rows, i)))

    def shrink(self):
        self.on_both(lambda half, _: half.shrink())

    def clear(self):
        self.on_both(lambda half, _: half.clear())

    # ---- Whole tables

    def snapshot(self, since=None, state=True):
        parts = [half.snapshot(since, state) for half in self.halves]
        if parts[0].is_delta != parts[1].is_delta:
            return self.snapshot(None, state)
        return Snapshot.concatenate(parts)

    def restore(self, *snapshots, **settings):
        if snapshots[0].is_delta:
            snapshots = self.snapshot(), *snapshots
        whole = LocalBackend(snapshots[-1].config, CPU)  # since a file is read only once
        whole.restore(*snapshots)
        fresh, snapshot = Halves(whole.config.succeeding(self.config)), whole.snapshot()
        for i, half in enumerate(fresh.halves):
            tallies = {name: portion(n, i) for name, n in snapshot.counters.tallies().items()}
            own = snapshot.where(lambda keys, i=i: ROUTING.owners(keys) == i)
            half.restore(
                replace(own, config=half.config, counters=own.counters._replace(**tallies))
            )
        outcome = fresh.configure(**{"optimizer": fresh.config.optimizer, **settings})
        with self.lock.writing:
            self.halves, self.config = fresh.halves, fresh.config
        return outcome

    def sibling(self, device):
        return Halves(self.config.succeeding(self.config))

    def mark(self, name, state=True, instead_of=None):
        for half in self.halves:
            half.mark(name, state, instead_of)

    def unmark(self, name):
        for half in self.halves:
            half.unmark(name)


def in_halves(kind):
    """Makes a table of this class, and no subclass of it, over two backends."""

    def make(*dim, capacity=0, **settings):
        model = kind(*dim, **settings)
        table = kind.from_backend(Halves(model._backend.config))
        if kind is st.EmbeddingTable:
            table.on_evict = model.on_evict
        table.reserve(capacity)
        return table

    return make
