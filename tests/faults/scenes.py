"""Every call that changes a table, and what must hold however it was stopped."""

import os
import shutil
from dataclasses import replace
from operator import delitem
from unittest.mock import patch

import numpy as np

import sparsetable as st
from sparsetable._backend.local import LocalBackend
from sparsetable._store import CPU
from tests.checkpoints.common import everything, listed, names
from tests.test_concurrency import enters

# What each starts from, which is a method of Stage, and its call of (stage, table).
SCENES = {
    "set": ("plain", lambda s, t: t.set(s.keys, s.rows)),
    "add": ("plain", lambda s, t: t.add(s.keys, s.rows)),
    "del": ("plain", lambda s, t: delitem(t, s.keys[:3])),
    "update": ("unbounded", lambda s, t: t.update(s.keys, s.rows)),
    "bounded update": ("bounded", lambda s, t: t.update(s.keys, s.rows)),
    "bounded set": ("bounded", lambda s, t: t.set(s.keys, s.rows)),
    "bounded add": ("bounded", lambda s, t: t.add(s.keys, s.rows)),
    "update_pooled": ("bounded", lambda s, t: t.update_pooled(s.keys[:, None], s.rows)),
    "insert": ("bounded", lambda s, t: t.insert(s.keys)),
    "touch": ("bounded", lambda s, t: t.touch(s.keys)),
    "expire": ("bounded", lambda s, t: t.expire(0)),
    "max_rows": ("bounded", lambda s, t: setattr(t, "max_rows", s.size // 4)),
    "admit_after": ("bounded", lambda s, t: setattr(t, "admit_after", 1)),
    "optimizer": ("bounded", lambda s, t: setattr(t, "optimizer", st.optim.Adagrad())),
    "reserve": ("bounded", lambda s, t: t.reserve(10 * s.size)),
    "shrink": ("bounded", lambda s, t: t.shrink()),
    "restore": ("bounded", lambda s, t: t._backend.restore(s.spare._backend.snapshot())),
    "spilled update": ("spilled", lambda s, t: t.update(s.keys, s.rows)),
    "SelectedRows.set": ("selected", lambda s, t: t.set(s.keys, s.rows)),
    "erase": ("loaded", lambda s, t: t.erase(s.keys)),
    "clear": ("loaded", lambda s, t: t.clear()),
    "save": ("changed", lambda s, t: t.save(s.folder, incremental=True, metadata="new")),
    "refresh": ("behind", lambda s, t: t.refresh()),
    "refresh in full": ("far_behind", lambda s, t: t.refresh()),
}


class Stage:
    """Sets a scene again and again, with tables of about `size` rows.

    A call has more keys than `max_rows`, and halves the counts, unless it is `modest`.
    """

    def __init__(self, root, size, name, modest=False):
        self.root, self.folder, self.size = root, root / "table", size
        self.start, self.call = SCENES[name]
        self.keys = np.arange(size // 2, 3 * size) % (5 * size // 2)
        self.keys = np.concatenate([self.keys, self.keys[size:]])  # held, waiting, new, repeated
        self.keys = self.keys[::4].copy() if modest else self.keys
        self.rows = np.ones((len(self.keys), 4), np.float32)
        settings = {"admit_after": 2, "max_rows": size, "evict": "lfu", "padding_key": size - 1}
        self.model = st.EmbeddingTable(4, optimizer=st.optim.Adam(), seed=0, **settings)
        # The next write halves the counts.
        for keys in np.arange(7 * size) % size, np.arange(size, 2 * size), np.arange(size):
            self.model.update(keys[: len(keys) - size // 8], np.ones((len(keys) - size // 8, 4)))
        self._write_history()
        self.reset()
        self.before = self.state()
        self.play()
        self.after = self.state()

    def _write_history(self):
        table = self.model.copy()
        for name in "first", "delta", "full":
            table.save(self.folder, incremental=name == "delta", metadata=name)
            shutil.copytree(self.folder, self.root / name)
            table.erase(table.keys()[:3])
            table.update(self.keys[::3], self.rows[::3])

    # ---- Starts

    def plain(self):
        table = st.SparseTable(4)
        table[np.arange(self.size)] = 2
        return table

    def selected(self):
        return st.SelectedRows(np.arange(self.size) // 2, np.ones((self.size, 4), np.float32))

    def bounded(self):
        self.spare = st.EmbeddingTable(4, seed=1)
        return self.model.copy()

    def unbounded(self):
        table = self.model.copy()
        table.max_rows, table.admit_after = None, 1
        return table

    def spilled(self):
        config = replace(self.model._backend.config, cache_rows=2, spill=self.root / "spill")
        backend = LocalBackend(config, CPU)
        backend.restore(self.model._backend.snapshot())
        table = st.EmbeddingTable.from_backend(backend)
        table.update(self.keys[:1] - 1, self.rows[:1])  # so that a changed row has to leave
        return table

    def _publish(self, name):
        shutil.rmtree(self.folder)
        shutil.copytree(self.root / name, self.folder, copy_function=os.link)

    def loaded(self, then=None):
        self._publish("first")
        table = st.load(self.folder)
        if then:
            self._publish(then)
        return table

    def changed(self):
        table = self.loaded()
        table.erase(self.keys[:3])
        table.set(self.keys[-3:], 5)
        return table

    def behind(self):
        return self.loaded(then="delta")

    def far_behind(self):
        return self.loaded(then="full")

    # ---- Playing

    def reset(self):
        self.table = getattr(self, self.start)()
        # A callback that keeps its arguments and runs no Python, in which a fault could land.
        self.evicted = Exception()
        self.table.on_evict = self.evicted.__init__

    def play(self):
        self.call(self, self.table)

    def state(self):
        table = self.table
        if self.start == "selected":
            return table.rows.tolist(), table.value.tolist(), table.index(self.keys).tolist()
        evicted = self.evicted.args and dict(zip(*(a.tolist() for a in self.evicted.args)))  # noqa: B905
        saved = st.io.info(self.folder)["metadata"] if self.start == "changed" else None
        return everything(table), table.metadata, evicted, saved

    def check(self):
        """Returns whether the call took place. Either way, the table must be fit to go on."""
        table = self.table
        assert enters(table._backend.lock.writing).wait(30), "the table is still locked"
        state = self.state()
        assert state in (self.before, self.after), "the call is half done"
        if state != self.after:
            self.play()
            assert self.state() == self.after, "the call cannot be repeated"
        keys = table.rows if self.start == "selected" else table.keys()
        assert np.array_equal(table.index(keys), np.arange(len(table)))
        if self.start in ("behind", "far_behind"):
            assert not table.refresh()
        elif self.start in ("loaded", "changed"):
            table.save(self.folder, incremental=True)
            assert names(self.folder) == listed(self.folder)
            assert everything(st.load(self.folder)) == everything(table)
        return state == self.after


def without_fsync():
    return patch("os.fsync", lambda descriptor: None)
